"""Data disks: create one, attach it to TPUs, and mount it on their workers."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Sequence
from importlib import resources

from ferry_cloud.tpu import names
from ferry_cloud.tpu.interface import Attachment, Disk, RemoteError, Spec, Tpu
from ferry_cloud.tpu.zone import Zone
from ferry_core import accelerators
from ferry_core.errors import UserError

MOUNT_SECONDS = 900.0


def attachment(given: str) -> Attachment:
    """The disk in `NAME`, `NAME:ro` or `NAME:rw`."""
    name, _, mode = given.partition(":")
    if mode not in ("", "ro", "rw"):
        raise UserError(f"{given!r} is not a disk", hint="write NAME, or NAME:ro for read-only")
    return Attachment(names.checked(name, "disk"), mode == "ro")


def create(zone: Zone, disk: Disk) -> None:
    found = next((each for each in zone.cloud.disks() if each.name == disk.name), None)
    if found is None:
        zone.cloud.create_disk(disk)
    elif found != disk:
        raise UserError(f"the disk {disk.name} exists, as {found.size_gb} GB of {found.type}")
    zone.say(f"{disk.name}: {'already there' if found else 'created'} ({disk.size_gb} GB of {disk.type})")


def check_attachable(zone: Zone, spec: Spec, tpu_count: int) -> None:
    """Refuse disks that so many TPUs of `spec` cannot have, before any is paid for."""
    if not spec.disks:
        return
    accelerator = accelerators.parse(spec.accelerator_type)
    machines = tpu_count * accelerator.workers
    types = {disk.name: disk.type for disk in zone.cloud.disks()}
    takes = accelerator.generation.disk_types
    for disk in spec.disks:
        if machines > 1 and not disk.read_only:
            raise UserError(
                f"only one VM can write to the disk {disk.name}, and this is {machines}",
                hint=f"share it as {disk.name}:ro, and keep the run folder in a bucket",
            )
        if disk.name not in types and not zone.dry_run:
            raise UserError(
                f"there is no disk {disk.name} in {zone.cloud.zone}, and a TPU can use no other zone's",
                hint="see `ferry tpu disk create --help`",
            )
        if takes[0].startswith("hyperdisk") and types.get(disk.name, takes[0]) not in takes:
            raise UserError(
                f"{disk.name} is {types[disk.name]}; a {accelerator.name} takes {' or '.join(takes)}"
            )


def attach(zone: Zone, tpus: Sequence[Tpu], disk: Attachment) -> None:
    for tpu in tpus:
        check_attachable(zone, dataclasses.replace(tpu.spec, disks=(disk,)), len(tpus))
        if any(other.name == disk.name and other != disk for other in tpu.spec.disks):
            raise UserError(f"{tpu.name} has the disk {disk.name} in the other mode")

    def attach_one(tpu: Tpu) -> None:
        if disk not in tpu.spec.disks:
            zone.cloud.attach_disk(tpu.name, disk)
            tpu = dataclasses.replace(tpu, spec=dataclasses.replace(tpu.spec, disks=(*tpu.spec.disks, disk)))
        with zone.records.editing(tpu.name) as record:
            record.spec = dataclasses.replace(record.spec or tpu.spec, disks=tpu.spec.disks)
        mount(zone, tpu, [disk])

    zone.each(attach_one, tpus, "attaching")


def mount(zone: Zone, tpu: Tpu, disks: Sequence[Attachment]) -> None:
    """Mount some of a TPU's disks on every worker. Only a blank disk is formatted."""
    script = resources.files(__package__).joinpath("mount.sh").read_text(encoding="utf-8")
    for disk in disks:
        # Google numbers the devices in the order of attachment, after the boot disk's 0.
        device = f"/dev/disk/by-id/google-persistent-disk-{tpu.spec.disks.index(disk) + 1}"
        arguments = [device, disk.mount_point, "ro" if disk.read_only else "rw"]
        locked = ["sudo", "flock", "/var/lock/ferry-mount", "bash", "-c", script, "mount.sh", *arguments]
        try:
            zone.cloud.shell(tpu.name, None, f'{shlex.join(locked)} "$(id -un)"', timeout=MOUNT_SECONDS)
        except RemoteError as error:
            raise type(error)(f"{tpu.name} is running, but {disk.name} is not mounted: {error}") from None
        zone.say(f"{tpu.name}: {disk.name} is mounted at {disk.mount_point}")
