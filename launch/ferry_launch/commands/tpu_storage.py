"""`ferry tpu disk create|attach` and `ferry tpu bucket create`."""

from __future__ import annotations

from dataclasses import dataclass

from ferry_cloud.tpu import names
from ferry_core import accelerators
from ferry_core.errors import UserError
from ferry_core.options import REQUIRED, group, option
from ferry_launch.command import command
from ferry_launch.commands.tpu import Where, connected, cross_region, tpu_names


@dataclass(frozen=True)
class DiskCreate:
    disk: str = option(REQUIRED, "The disk's name.", positional=True)
    size_gb: int = option(200, "Its size.", minimum=10, maximum=65536)
    accelerator_type: str = option(
        "v4-8", "The type of TPU that it is for. A v6e needs another kind of disk."
    )
    type: str | None = option(None, "The kind of disk. By default, the balanced one that such a TPU takes.")
    where: Where = group(Where)


@command("tpu disk create", DiskCreate, example="ferry tpu disk create data --size_gb=500")
def disk_create(given: DiskCreate) -> None:
    """Create a data disk, which outlives any TPU."""
    from ferry_cloud.tpu import disks
    from ferry_cloud.tpu.interface import Disk

    kind = given.type or accelerators.parse(given.accelerator_type).generation.disk_types[0]
    disk = Disk(names.checked(given.disk, "disk"), kind, given.size_gb)
    with connected(given.where) as zone:
        disks.create(zone, disk)


@dataclass(frozen=True)
class DiskAttach:
    disk: str = option(REQUIRED, "The disk: NAME, or NAME:ro to share it read-only.", positional=True)
    names: tuple[str, ...] = tpu_names()
    where: Where = group(Where)


@command("tpu disk attach", DiskAttach, example="ferry tpu disk attach data box")
def disk_attach(given: DiskAttach) -> None:
    """Attach a data disk, and mount it at /mnt/disks/NAME now and at every boot.

    A disk is formatted only if it is blank.
    """
    from ferry_cloud.tpu import disks

    disk, wanted = disks.attachment(given.disk), names.fleet(given.names)
    with connected(given.where) as zone:
        disks.attach(zone, [zone.ready(name) for name in wanted], disk)


@dataclass(frozen=True)
class BucketCreate:
    bucket: str = option(REQUIRED, "The bucket's name, with or without gs://.", positional=True)
    service_account: tuple[str, ...] = option(
        (), "Who may use it. By default, the account that TPUs have unless created with another."
    )
    allow_cross_region: bool = cross_region()
    where: Where = group(Where)


@command(
    "tpu bucket create", BucketCreate, example="ferry tpu bucket create gs://my-runs --zone=us-central2-b"
)
def bucket_create(given: BucketCreate) -> None:
    """Create a bucket in the zone's region, and let the TPUs read and write it.

    On a bucket that exists, this only checks the region and grants access.
    """
    from ferry_cloud.tpu import buckets

    bucket = names.bucket(given.bucket)
    if given.bucket.removeprefix("gs://").rstrip("/") != bucket:
        raise UserError("this is a path in a bucket", given.bucket, hint=f"give gs://{bucket}")
    with connected(given.where) as zone:
        buckets.create(zone, bucket, given.service_account, given.allow_cross_region)
