"""A bucket in the TPUs' own region, which they may read and write."""

from __future__ import annotations

from collections.abc import Sequence

from ferry_core.errors import UserError
from ferry_launch.cloud import regions
from ferry_launch.cloud.interface import AlreadyExists
from ferry_launch.cloud.site import Site


def create(site: Site, bucket: str, service_accounts: Sequence[str], allow_cross_region: bool) -> None:
    """Create the bucket unless it exists, and let the accounts use it. None means the project's default."""
    location = site.cloud.bucket_location(bucket)
    if location is None:
        try:
            site.cloud.create_bucket(bucket, site.region)
        except AlreadyExists:
            raise UserError(
                f"gs://{bucket} is taken", hint="all of Google Cloud shares bucket names"
            ) from None
    else:
        regions.check_bucket(site, bucket, location, allow_cross_region)
    site.say(f"gs://{bucket}: {'already there' if location else 'created'} in {location or site.region}")
    for account in service_accounts or [site.cloud.default_service_account()]:
        site.cloud.grant_bucket(bucket, account)
        site.say(f"gs://{bucket}: {account} may read and write")
