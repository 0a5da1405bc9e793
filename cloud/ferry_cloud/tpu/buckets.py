"""A bucket in the TPUs' own region, which they may read and write."""

from __future__ import annotations

from collections.abc import Sequence

from ferry_cloud.tpu import regions
from ferry_cloud.tpu.interface import AlreadyExists
from ferry_cloud.tpu.zone import Zone
from ferry_core.errors import UserError


def create(zone: Zone, bucket: str, service_accounts: Sequence[str], allow_cross_region: bool) -> None:
    """Create the bucket unless it exists, and let the accounts use it. None means the project's default."""
    location = zone.cloud.bucket_location(bucket)
    if location is None:
        try:
            zone.cloud.create_bucket(bucket, zone.region)
        except AlreadyExists:
            raise UserError(
                f"gs://{bucket} is taken", hint="all of Google Cloud shares bucket names"
            ) from None
    else:
        regions.check_bucket(zone, bucket, location, allow_cross_region)
    zone.say(f"gs://{bucket}: {'already there' if location else 'created'} in {location or zone.region}")
    for account in service_accounts or [zone.cloud.default_service_account()]:
        zone.cloud.grant_bucket(bucket, account)
        zone.say(f"gs://{bucket}: {account} may read and write")
