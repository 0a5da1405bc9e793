"""A bucket in the TPUs' own region, which they may read and write."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ferry_cloud.tpu import regions
from ferry_cloud.tpu.interface import AlreadyExists
from ferry_cloud.tpu.zone import Zone
from ferry_core.errors import UserError


def create(zone: Zone, bucket: str, service_accounts: Sequence[str], allow_cross_region: bool) -> None:
    """Create the bucket unless it exists, and let the accounts use it. None means the project's default."""
    url = f"gs://{bucket}"
    location = zone.retrying(lambda: _unless_there(zone, bucket))
    if location is None:
        zone.say(f"{url}: created in {zone.region}, with soft delete off: what is deleted is gone at once")
    else:
        regions.check_bucket(zone, bucket, location, allow_cross_region)
        zone.say(f"{url}: already there in {location}")
        if seconds := zone.retrying(lambda: zone.cloud.soft_delete_seconds(bucket)):
            zone.warn(
                f"{url} has soft delete, so each pruned checkpoint is billed for {seconds / 86400:g} more days; "
                f"`gcloud storage buckets update {url} --clear-soft-delete` turns that off"
            )
    for account in service_accounts or [zone.retrying(zone.cloud.default_service_account)]:
        zone.retrying(functools.partial(zone.cloud.grant_bucket, bucket, account))
        zone.say(f"{url}: {account} may read and write")


def _unless_there(zone: Zone, bucket: str) -> str | None:
    """Create the bucket, or return the location of the one that exists."""
    location = zone.cloud.bucket_location(bucket)
    if location is None:
        try:
            zone.cloud.create_bucket(bucket, zone.region)
        except AlreadyExists:
            raise UserError(
                f"gs://{bucket} is taken", hint="all of Google Cloud shares bucket names"
            ) from None
    return location
