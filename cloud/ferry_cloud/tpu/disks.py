"""Data disks: create one, attach it to TPUs, and mount it on their workers."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Sequence
from importlib import resources

from ferry_cloud.tpu import names
from ferry_cloud.tpu.interface import Attachment, Busy, Disk, RemoteError, Spec, Tpu
from ferry_cloud.tpu.zone import Zone
from ferry_core import accelerators
from ferry_core.errors import UserError

MOUNT_SECONDS = 900.0
SHARED = "READ_ONLY_MANY"  # the access mode in which several VMs can have a Hyperdisk
MOST_READERS = 10


def attachment(given: str) -> Attachment:
    """The disk in `NAME`, `NAME:ro` or `NAME:rw`."""
    name, _, mode = given.partition(":")
    if mode not in ("", "ro", "rw"):
        raise UserError(f"{given!r} is not a disk", hint="write NAME, or NAME:ro for read-only")
    return Attachment(names.checked(name, "disk"), mode == "ro")


def create(zone: Zone, disk: Disk) -> None:
    def unless_there() -> Disk | None:
        found = next((each for each in zone.cloud.disks() if each.name == disk.name), None)
        if found is None:
            zone.cloud.create_disk(disk)
        return found

    found = zone.retrying(unless_there)
    if found and found != disk:
        raise UserError(f"the disk {disk.name} exists, as {found.size_gb} GB of {found.type}")
    zone.say(f"{disk.name}: {'already there' if found else 'created'} ({disk.size_gb} GB of {disk.type})")


def check_attachable(zone: Zone, spec: Spec, tpus: Sequence[str]) -> None:
    """Refuse disks that these TPUs of `spec` cannot have, before any is paid for."""
    if not spec.disks:
        return
    accelerator = accelerators.parse(spec.accelerator_type)
    existing = {disk.name: disk for disk in zone.retrying(zone.cloud.disks)}
    others = [tpu for tpu in zone.tpus.get() if tpu.name not in tpus and not tpu.dead]
    takes = accelerator.generation.disk_types
    for wanted in spec.disks:
        machines = len(tpus) * accelerator.workers
        machines += sum(
            len(tpu.workers) for tpu in others for has in tpu.spec.disks if has.name == wanted.name
        )
        if machines > 1 and not wanted.read_only:
            raise UserError(
                f"only one VM can write to the disk {wanted.name}, and this is {machines}",
                hint=f"share it as {wanted.name}:ro, and keep the run folder in a bucket",
            )
        disk = existing.get(wanted.name)
        if disk is None and zone.dry_run:
            continue
        if disk is None:
            raise UserError(
                f"there is no disk {wanted.name} in {zone.cloud.zone}, and a TPU can use no other zone's",
                hint="see `ferry tpu disk create --help`",
            )
        if takes[0].startswith("hyperdisk") and disk.type not in takes:
            raise UserError(f"{disk.name} is {disk.type}; a {accelerator.name} takes {' or '.join(takes)}")
        _check_mode(zone, disk, wanted.read_only, machines)


def _check_mode(zone: Zone, disk: Disk, read_only: bool, machines: int) -> None:
    if disk.access_mode == SHARED and not read_only:
        raise UserError(f"the disk {disk.name} is {SHARED}", hint=f"give it as {disk.name}:ro")
    if not disk.type.startswith("hyperdisk"):
        if machines > MOST_READERS:
            zone.warn(
                f"a Persistent Disk may serve no more than {MOST_READERS} VMs, and {disk.name} would serve "
                f"{machines}; if Google refuses, keep the data in a bucket"
            )
    elif machines > 1 and disk.access_mode != SHARED:
        update = f"gcloud compute disks update {disk.name} --access-mode={SHARED} --zone={zone.cloud.zone}"
        hint = f"detach it from the VM that filled it, and run `{update} --project={zone.cloud.project}`"
        if disk.type != "hyperdisk-ml":
            hint = f"{disk.type} may lack that mode, so use a bucket or a disk of --type=hyperdisk-ml; then {hint}"
        raise UserError(f"the Hyperdisk {disk.name} must be {SHARED} to serve {machines} VMs", hint=hint)


def attach(zone: Zone, tpus: Sequence[Tpu], disk: Attachment) -> None:
    for spec in {Spec(tpu.spec.accelerator_type, "", disks=(disk,)) for tpu in tpus}:
        check_attachable(zone, spec, [tpu.name for tpu in tpus])
    for tpu in tpus:
        if any(other.name == disk.name and other != disk for other in tpu.spec.disks):
            raise UserError(f"{tpu.name} has the disk {disk.name} in the other mode")

    def attach_one(tpu: Tpu) -> None:
        if disk not in tpu.spec.disks:
            zone.retrying(lambda: _plug(zone, tpu.name, disk))
            tpu = dataclasses.replace(tpu, spec=dataclasses.replace(tpu.spec, disks=(*tpu.spec.disks, disk)))
        with zone.records.editing(tpu.name) as record:
            record.spec = dataclasses.replace(record.spec or tpu.spec, disks=tpu.spec.disks)
        zone.retrying(lambda: mount(zone, tpu, [disk]))

    zone.each(attach_one, tpus, "attaching")


def _plug(zone: Zone, name: str, disk: Attachment) -> None:
    if not ((tpu := zone.find(name)) and disk in tpu.spec.disks):
        try:
            zone.cloud.attach_disk(name, disk)
        except Busy:
            zone.find(name, zone.clock.now())  # it may have worked, which the next try must see
            raise


def mount(zone: Zone, tpu: Tpu, disks: Sequence[Attachment]) -> None:
    """Mount some of a TPU's disks on every worker. Only a blank disk is formatted."""
    script = resources.files(__package__).joinpath("mount.sh").read_text(encoding="utf-8")
    for disk in disks:
        # Google numbers the devices in the order of attachment, after the boot disk's 0.
        device = f"/dev/disk/by-id/google-persistent-disk-{tpu.spec.disks.index(disk) + 1}"
        arguments = [device, disk.mount_point, "ro" if disk.read_only else "rw"]
        locked = ["sudo", "flock", "/var/lock/ferry-mount", "bash", "-c", script, "mount.sh", *arguments]
        try:
            zone.cloud.shell(tpu.name, None, f'{shlex.join(locked)} "$(id -u)"', timeout=MOUNT_SECONDS)
        except RemoteError as error:
            raise type(error)(f"{tpu.name} is running, but {disk.name} is not mounted: {error}") from None
        zone.say(f"{tpu.name}: {disk.name} is mounted at {disk.mount_point}")
