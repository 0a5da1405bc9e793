"""Bring named TPUs into being, or out of it, from whatever state they are in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ferry_cloud.tpu import disks, interface
from ferry_cloud.tpu.interface import Request, Spec, Tpu
from ferry_cloud.tpu.zone import Zone, stand_in
from ferry_core import accelerators, faults
from ferry_core.errors import JobFailed, UserError

POLL_SECONDS = 15.0
FIRST_BACK_OFF, LONGEST_BACK_OFF = 30.0, 600.0
DELETE_SECONDS = 1800.0


def create(zone: Zone, names: Sequence[str], spec: Spec, wait_minutes: float) -> list[Tpu]:
    """Make every name a ready TPU of `spec`. Nothing is created if any name is taken by something else."""
    disks.check_attachable(zone, spec, names)
    for name in names:
        _refuse_other(name, *_look(zone, name), spec)
    deadline = zone.clock.now() + wait_minutes * 60

    def create_one(name: str) -> Tpu:
        tpu = ensure(zone, name, spec, lambda: zone.clock.now() < deadline, len(names))
        with zone.records.editing(name) as record:
            record.spec = spec
        zone.retrying(lambda: disks.mount(zone, tpu, spec.disks))  # a new VM takes a while to accept ssh
        return tpu

    return zone.each(create_one, names, "creating")


def ensure(zone: Zone, name: str, spec: Spec, patient: Callable[[], bool], fleet_size: int = 1) -> Tpu:
    """A ready TPU of `spec`. Waits and retries for as long as `patient` says."""
    backoff, asked, told, since = faults.Backoff(FIRST_BACK_OFF, LONGEST_BACK_OFF), False, "", None
    while True:
        may_come = spec.queued
        try:
            tpu, request = _look(zone, name, since)
            _refuse_other(name, tpu, request, spec)
            if (tpu and tpu.dead) or (request and request.dead):
                was_asked_for, asked = asked, False
                clear(zone, name, spec, tpu, request, was_asked_for, fleet_size)
                tpu = request = None
            if tpu and tpu.ready:
                zone.say(f"{name}: ready" if asked or told else f"{name}: already there")
                return tpu
            if tpu is None and request is None:
                ask_for(zone, name, spec, fleet_size)
                status, pause, asked = f"{name}: not yet listed", POLL_SECONDS if asked else 0.0, True
            else:
                status, pause, may_come = f"{name}: {state(tpu, request)}", POLL_SECONDS, True
        except interface.AlreadyExists:
            status, pause = f"{name}: its name is still taken", POLL_SECONDS
        except faults.TransientError as error:
            status, pause = str(error), backoff.pause()
            may_come |= isinstance(error, interface.Busy)
        if zone.dry_run:
            return stand_in(name, spec)
        if pause and not patient():
            how = "a request stays queued" if spec.queued else "the TPU may still come up"
            left = f"; {how}, and then costs money until `ferry tpu delete {name}`"
            raise JobFailed(f"gave up waiting for {status}{left * may_come}")
        if pause and status != told:
            zone.say(told := status)
        since = zone.clock.now()
        zone.clock.sleep(pause)


def ask_for(zone: Zone, name: str, spec: Spec, fleet_size: int = 1) -> None:
    """Try once to create a TPU, or its request."""
    zone.say(f"{name}: creating a {spec.accelerator_type} ({spec.capacity})")
    with _explained(zone, name, spec, fleet_size):
        zone.cloud.create(name, spec)


def clear(
    zone: Zone,
    name: str,
    spec: Spec,
    tpu: Tpu | None,
    request: Request | None,
    was_asked_for: bool,
    fleet_size: int = 1,
) -> None:
    """Try once to delete a lost TPU. If it was lost before it was ever ready, that is a failure to create it."""
    _refuse_slice(name, tpu, request)
    zone.say(f"{name}: clearing what is left of it ({state(tpu, request)})")
    with _explained(zone, name, spec, fleet_size):
        _remove(zone, name, request)
        if was_asked_for:
            raise (request and request.failure) or interface.NoCapacity("it was taken back")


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
            found[name] = state(tpu, request)
    return found


def delete(zone: Zone, name: str, since: float | None = None, seconds: float = DELETE_SECONDS) -> None:
    """Delete a TPU with its queued resource, trying for `seconds` through transient faults. Its disks stay."""
    deadline, told = zone.clock.now() + seconds, ""
    while True:
        tpu, request = None, None
        try:
            tpu, request = _look(zone, name, since)
            if tpu or request or zone.dry_run:
                _remove(zone, name, request)
            zone.say(f"{name}: deleted" if tpu or request else f"{name}: already gone")
            return
        except interface.CloudError as error:
            if request and request.state == "PROVISIONING":  # for hours at times, and it ends in a bill
                deadline = zone.clock.now() + seconds
            # The API refuses while a TPU is between two states, and what it says then varies.
            transient = faults.is_transient(error) or _changing(tpu, request) or _changing_now(zone, name)
            if not transient or zone.clock.now() > deadline:
                raise JobFailed(f"{name} is NOT deleted and may still cost money: {error}") from None
            if (status := state(tpu, request) or "no answer") != told:
                zone.say(f"{name}: waiting until it can be deleted ({(told := status)}): {error}")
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
    return zone.find(name, since), zone.request_for(name, since)


def state(tpu: Tpu | None, request: Request | None) -> str:
    parts = (
        [f"{tpu.state}, {tpu.health}" if tpu.state == "READY" and not tpu.ready else tpu.state] if tpu else []
    )
    return ", ".join(parts + ([f"request {request.state}"] if request else []))


def _changing(tpu: Tpu | None, request: Request | None) -> bool:
    return any(each and each.state.endswith("ING") for each in (tpu, request))


def _changing_now(zone: Zone, name: str) -> bool:
    with suppress(interface.CloudError):
        return _changing(*_look(zone, name, zone.clock.now()))
    return False


def _refuse_slice(name: str, tpu: Tpu | None, request: Request | None) -> None:
    if request and len(request.tpus) > 1 and not (tpu and tpu.ready):
        raise UserError(
            f"{name} is one slice of the queued resource {request.name}, which ferry cannot renew"
        )


def _refuse_other(name: str, tpu: Tpu | None, request: Request | None, spec: Spec) -> None:
    _refuse_slice(name, tpu, request)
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


@contextmanager
def _explained(zone: Zone, name: str, spec: Spec, fleet_size: int) -> Iterator[None]:
    """Name the TPU in an error, and put what it means before Google's own words."""
    try:
        yield
    except interface.CloudError as error:
        project, advice = zone.cloud.project, []
        if isinstance(error, interface.NoAddresses):
            meaning = f"project {project} may have no more external addresses in {zone.region}"
            needed = fleet_size * accelerators.parse(spec.accelerator_type).workers
            advice = [
                f"Each worker takes one, so this needs {needed}. "
                "Ask for a higher regional IN_USE_ADDRESSES quota, or use --internal_ips with Cloud NAT."
            ]
        elif isinstance(error, interface.NoQuota):
            kind = f"{spec.accelerator_type} ({spec.capacity})"
            meaning = f"project {project} lacks the quota for this {kind} in {zone.cloud.zone}"
            advice = _quota_advice(zone, name)
        elif isinstance(error, interface.NoCapacity):
            meaning = f"no capacity in {zone.cloud.zone}"
        else:
            raise type(error)(f"{name}: {error}") from None
        raise type(error)("\n  ".join([f"{name}: {meaning}. Google says: {error}", *advice])) from None


def _quota_advice(zone: Zone, name: str) -> list[str]:
    lines = [
        "Quota is granted per zone and TPU generation, and separately for spot and on-demand TPUs. Check "
        "--zone and --spot against your grant, or ask for more under IAM & Admin > Quotas in the console.",
    ]
    if dead := [tpu for each in zone.requests.get() if each.dead for tpu in each.tpus if tpu != name]:
        lines.append(f"Dead queued resources hold quota too: `ferry tpu delete {' '.join(dead)}` frees it.")
    return lines
