"""Bring named TPUs into being, or out of it, from whatever state they are in."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from contextlib import suppress

from ferry_cloud.tpu import disks, interface
from ferry_cloud.tpu.interface import Request, Spec, Tpu
from ferry_cloud.tpu.zone import Zone, stand_in
from ferry_core.errors import JobFailed, UserError

POLL_SECONDS = 15.0
FIRST_BACK_OFF, LONGEST_BACK_OFF = 30.0, 600.0
DELETE_SECONDS = 1800.0


def create(zone: Zone, names: Sequence[str], spec: Spec, wait_minutes: float) -> list[Tpu]:
    """Make every name a ready TPU of `spec`. Nothing is created if any name is taken by something else."""
    disks.check_attachable(zone, spec, len(names))
    for name in names:
        _refuse_other(name, *_look(zone, name), spec)
    deadline = zone.clock.now() + wait_minutes * 60

    def create_one(name: str) -> Tpu:
        tpu = ensure(zone, name, spec, lambda: zone.clock.now() < deadline)
        with zone.records.editing(name) as record:
            record.spec = spec
        disks.mount(zone, tpu, spec.disks)
        return tpu

    return zone.each(create_one, names, "creating")


def ensure(zone: Zone, name: str, spec: Spec, patient: Callable[[], bool], since: float | None = None) -> Tpu:
    """A ready TPU of `spec`. Waits and retries for as long as `patient` says."""
    back_off, asked, told = FIRST_BACK_OFF, False, ""
    while True:
        try:
            tpu, request = _look(zone, name, since)
            _refuse_other(name, tpu, request, spec)
            if (tpu and tpu.dead) or (request and request.dead):
                zone.say(f"{name}: clearing what is left of it ({_state(tpu, request)})")
                _remove(zone, name, request)
                if asked:  # what we asked for died before it was ready
                    asked = False
                    raise (request and request.failure) or interface.NoCapacity("it was taken back")
                tpu = request = None
            if tpu and tpu.ready:
                zone.say(f"{name}: ready" if asked or told else f"{name}: already there")
                return tpu
            if tpu is None and request is None:
                zone.say(f"{name}: creating a {spec.accelerator_type} ({spec.capacity})")
                zone.cloud.create(name, spec)
                status, pause, asked = "not yet listed", POLL_SECONDS if asked else 0.0, True
            else:
                status, pause = _state(tpu, request), POLL_SECONDS
        except interface.NoQuota as error:
            raise _explain_quota(zone, name, spec, error) from None
        except interface.AlreadyExists:
            status, pause = "its name is still taken", POLL_SECONDS
        except (interface.NoCapacity, interface.Busy) as error:
            pause = back_off * random.uniform(0.8, 1.0)  # so that a fleet does not retry in step
            cause = f"no capacity in {zone.cloud.zone}" if isinstance(error, interface.NoCapacity) else error
            status, back_off = f"{cause}; next try in {pause:.0f} s", min(2 * back_off, LONGEST_BACK_OFF)
        except interface.CloudError as error:
            raise JobFailed(f"{name}: {error}") from None
        if zone.dry_run:
            return stand_in(name, spec)
        if pause and not patient():
            left = "; a request stays queued, and costs money once granted, until `ferry tpu delete`"
            raise JobFailed(f"{name}: gave up waiting ({status.partition(';')[0]}){left * spec.queued}")
        if pause and status != told:
            zone.say(f"{name}: {(told := status)}")
        since = zone.clock.now()
        zone.clock.sleep(pause)


def existing(zone: Zone, names: Sequence[str]) -> dict[str, str]:
    """The state of each name that `delete` would act on. Refuses if deleting would reach further."""
    found = {}
    for name in names:
        tpu, request = _look(zone, name)
        if request and (others := [other for other in request.tpus if other not in names]):
            raise UserError(
                f"{name} belongs to the queued resource {request.name}, and so does {', '.join(others)}",
                hint="name them all, since they can only be deleted together",
            )
        if tpu or request:
            found[name] = _state(tpu, request)
    return found


def delete(zone: Zone, name: str, since: float | None = None) -> None:
    """Delete a TPU with its queued resource. Its disks stay."""
    deadline = zone.clock.now() + DELETE_SECONDS
    while True:
        try:
            tpu, request = _look(zone, name, since)
            if tpu or request or zone.dry_run:
                _remove(zone, name, request)
            zone.say(f"{name}: deleted" if tpu or request else f"{name}: already gone")
            return
        except interface.CloudError as error:
            # The API refuses while a TPU is between two states, and what it says then varies.
            passing = isinstance(error, interface.Busy) or _changing(zone, name)
            if not passing or zone.clock.now() > deadline:
                raise JobFailed(f"{name} is NOT deleted and may still cost money: {error}") from None
        since = zone.clock.now()
        zone.clock.sleep(POLL_SECONDS)


def differences(have: Spec, want: Spec) -> list[str]:
    """How a TPU falls short of what was asked for."""
    found = []
    for field in ("accelerator_type", "version", "network", "subnetwork", "service_account"):
        has, wants = ((getattr(spec, field) or "").rpartition("/")[2] for spec in (have, want))
        if wants and has != wants:
            found.append(f"its {field} is {has or 'unset'}, not {wants}")
    if have.interruptible != want.interruptible:
        found.append(f"it is {have.capacity}, not {want.capacity}")
    if want.internal_ips and not have.internal_ips:
        found.append("it has external addresses")
    return found + [f"it lacks the disk {disk.name}" for disk in want.disks if disk not in have.disks]


def _look(zone: Zone, name: str, since: float | None = None) -> tuple[Tpu | None, Request | None]:
    tpu = zone.find(name, since)
    return tpu, next((request for request in zone.requests.get(since) if name in request.tpus), None)


def _state(tpu: Tpu | None, request: Request | None) -> str:
    parts = (
        [f"{tpu.state}, {tpu.health}" if tpu.state == "READY" and not tpu.ready else tpu.state] if tpu else []
    )
    return ", ".join(parts + ([f"request {request.state}"] if request else []))


def _changing(zone: Zone, name: str) -> bool:
    with suppress(interface.CloudError):
        return any(each and each.state.endswith("ING") for each in _look(zone, name, zone.clock.now()))
    return False


def _refuse_other(name: str, tpu: Tpu | None, request: Request | None, spec: Spec) -> None:
    if request and len(request.tpus) > 1 and not (tpu and tpu.ready):
        raise UserError(
            f"{name} is one slice of the queued resource {request.name}, which ferry cannot renew"
        )
    holder = request or tpu
    if holder is None or any(each and (each.dead or each.state == "DELETING") for each in (tpu, request)):
        return
    if found := differences(tpu.spec if tpu else holder.spec, spec):
        raise UserError(f"{name} exists, but {' and '.join(found)}", hint="delete it or choose another name")
    if tpu and tpu.state == "STOPPED":
        raise UserError(
            f"{name} is stopped", hint=f"run `gcloud compute tpus tpu-vm start {name}`, or delete it"
        )


def _remove(zone: Zone, name: str, request: Request | None) -> None:
    with suppress(interface.NotFound):
        if request:
            zone.cloud.delete_request(request.name)
        else:
            zone.cloud.delete(name)


def _explain_quota(zone: Zone, name: str, spec: Spec, error: Exception) -> JobFailed:
    lines = [
        f"{name}: project {zone.cloud.project} lacks the quota for this {spec.accelerator_type} "
        f"({spec.capacity}) in {zone.cloud.zone}, and waiting will not help. Google says: {error}",
        "  Quota is granted per zone and TPU generation, and separately for spot and on-demand TPUs. Check "
        "--zone and --spot against your grant, or ask for more under IAM & Admin > Quotas in the console.",
    ]
    if dead := [tpu for each in zone.requests.get() if each.dead for tpu in each.tpus if tpu != name]:
        lines.append(f"  Dead queued resources hold quota too: `ferry tpu delete {' '.join(dead)}` frees it.")
    return JobFailed("\n".join(lines))
