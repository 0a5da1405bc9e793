"""`ferry tpu create|list|describe|delete|ssh-config`, and what all `ferry tpu` commands share."""

from __future__ import annotations

import dataclasses
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ferry_cloud.tpu import names
from ferry_core import accelerators, events
from ferry_core.errors import UserError
from ferry_core.options import REQUIRED, group, option
from ferry_launch.command import command

if TYPE_CHECKING:
    from ferry_cloud.tpu.interface import Spec
    from ferry_cloud.tpu.zone import Zone


@dataclass(frozen=True)
class Where:
    """Project and zone."""

    zone: str | None = option(None, "The zone. By default, gcloud's compute/zone.")
    project: str | None = option(None, "The project. By default, gcloud's core/project.")
    dry_run: bool = option(False, "Print the commands and change nothing. Those that only read are also run.")


def tpu_names() -> Any:
    return option(REQUIRED, "TPUs by name, or a fleet such as 'tpeu{0..19}'.", positional=True)


def cross_region() -> Any:
    return option(False, "Go on although traffic between regions will be billed.")


@contextmanager
def connected(where: Where) -> Iterator[Zone]:
    """The zone, with logs and a dry run's commands on standard output and all else on standard error."""
    from ferry_cloud.tpu import gcloud, jobs
    from ferry_cloud.tpu.zone import connect
    from ferry_launch import console

    lock = threading.Lock()
    with console.showing() as show:

        def emit(event: events.Event) -> None:
            with lock:
                match event:
                    case gcloud.Planned(line):
                        print(line, flush=True)
                    case jobs.Output(label, line):
                        print(f"[{label}] {line}", flush=True)
                    case _:
                        show(event)

        yield connect(where.project, where.zone, emit, where.dry_run)


@dataclass(frozen=True)
class Create:
    names: tuple[str, ...] = tpu_names()
    accelerator_type: str | None = option(None, "Such as v4-8, v5litepod-16 or v6e-4. Required.")
    version: str | None = option(None, "The runtime image. By default, the one for JAX on this type.")
    spot: bool = option(False, "Cheap capacity that can be taken back at any time.")
    preemptible: bool = option(False, "As --spot, and it ends within 24 hours.")
    reserved: bool = option(False, "Use the project's reservation.")
    queued: bool = option(False, "Ask through a queued resource, which waits in line for capacity.")
    network: str | None = option(None, "The VPC network. By default, `default`.")
    subnetwork: str | None = option(None, "The subnetwork.")
    range: str | None = option(None, "A CIDR range for the TPU's addresses. Rarely needed.")
    internal_ips: bool = option(False, "No external addresses. ferry must then run inside the network.")
    service_account: str | None = option(None, "The TPU's identity. By default, Compute Engine's.")
    data_disk: tuple[str, ...] = option((), "Disks to mount under /mnt/disks: NAME, or NAME:ro to share one.")
    wait_minutes: float = option(60.0, "How long to wait for capacity.", minimum=0)
    where: Where = group(Where)


def _spec(given: Create) -> Spec:
    from ferry_cloud.tpu import disks
    from ferry_cloud.tpu.interface import Spec

    # A TPU Node's version was a bare TensorFlow release, or a nightly or PyTorch build.
    if re.match(r"\d|nightly|pytorch-|tpu_driver|tpu-vm-tf-1\.", given.version or ""):
        raise UserError(f"--version={given.version} cannot be had: {names.WITHDRAWN}", hint=names.INSTEAD)
    if given.accelerator_type is None:
        raise UserError("--accelerator_type is required", hint="give a type such as v4-8")
    capacities = [kind for kind in ("spot", "preemptible", "reserved") if getattr(given, kind)]
    if len(capacities) > 1:
        raise UserError(f"--{capacities[0]} and --{capacities[1]} exclude each other")
    if given.queued and given.preemptible:
        raise UserError("a queued resource cannot be --preemptible", hint="use --spot")
    accelerator = accelerators.parse(given.accelerator_type)
    return Spec(
        accelerator_type=accelerator.name,
        version=given.version or accelerator.generation.runtime,
        capacity=capacities[0] if capacities else "on-demand",
        queued=given.queued,
        network=given.network,
        subnetwork=given.subnetwork,
        range=given.range,
        internal_ips=given.internal_ips,
        service_account=given.service_account,
        disks=tuple(dict.fromkeys(map(disks.attachment, given.data_disk))),
    )


@command("tpu create", Create, example="ferry tpu create 'tpeu{0..19}' --accelerator_type=v3-8 --spot")
def create(given: Create) -> None:
    """Create a TPU VM, a pod or a fleet, and wait until it is ready.

    Safe to repeat: a ready TPU of the same kind is kept, and a preempted one is replaced.
    """
    from ferry_cloud.tpu import fleet

    wanted, spec = names.fleet(given.names), _spec(given)
    with connected(given.where) as zone:
        fleet.create(zone, wanted, spec, given.wait_minutes)


@dataclass(frozen=True)
class List:
    json: bool = option(False, "Print JSON.")
    where: Where = group(Where)


@command("tpu list", List, example="ferry tpu list --zone=europe-west4-a")
def list_tpus(given: List) -> None:
    """List a zone's TPUs, and the queued resources that hold quota without one."""
    from ferry_launch import console

    with connected(given.where) as zone:
        found = list(_survey(zone).values())
    if given.where.dry_run:
        return
    if given.json:
        console.print_json(found)
    elif found:
        _print_table(found)
    else:
        print(f"No TPUs in {zone.cloud.zone} of project {zone.cloud.project}.")


def _survey(zone: Zone) -> dict[str, dict[str, Any]]:
    """The facts about each name that has a TPU or a request, in natural order."""
    tpus = {tpu.name: tpu for tpu in zone.tpus.get()}
    requests = {name: request for request in zone.requests.get() for name in request.tpus}
    found = {}
    for name in sorted({*tpus, *requests}, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(63), name)):
        tpu, request = tpus.get(name), requests.get(name)
        found[name] = {
            "name": name,
            "zone": zone.cloud.zone,
            "state": tpu and tpu.state,
            "health": tpu and tpu.health,
            **dataclasses.asdict((tpu or requests[name]).spec),
            "request": request and request.state,
            "workers": [dataclasses.asdict(worker) for worker in (tpu.workers if tpu else ())],
        }
    return found


def _print_table(found: Sequence[dict[str, Any]]) -> None:
    rows = [["NAME", "TYPE", "CAPACITY", "STATE", "WORKERS", "REQUEST"]]
    for tpu in found:
        cells = [tpu[key] for key in ("name", "accelerator_type", "capacity", "state")]
        rows.append([str(cell or "-") for cell in [*cells, len(tpu["workers"]), tpu["request"]]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@dataclass(frozen=True)
class Describe:
    names: tuple[str, ...] = tpu_names()
    json: bool = option(False, "Print JSON.")
    where: Where = group(Where)


@command("tpu describe", Describe, example="ferry tpu describe pod")
def describe(given: Describe) -> None:
    """Show a TPU's state, settings, disks and workers."""
    from ferry_launch import console

    wanted = names.fleet(given.names)
    with connected(given.where) as zone:
        found = _survey(zone)
    if given.where.dry_run:
        return
    if missing := [name for name in wanted if name not in found]:
        raise UserError(
            f"there is no TPU {', '.join(missing)} in {zone.cloud.zone}", hint="see `ferry tpu list`"
        )
    if given.json:
        console.print_json([found[name] for name in wanted])
    else:
        print("\n\n".join(_description(found[name]) for name in wanted))


def _description(facts: dict[str, Any]) -> str:
    lines = {key: value for key, value in facts.items() if value and key not in ("disks", "workers")}
    for disk in facts["disks"]:
        lines[f"disk {disk['name']}"] = "read-only" if disk["read_only"] else "read-write"
    for worker in facts["workers"]:
        lines[f"worker {worker['index']}"] = f"{worker['internal_ip']}  {worker['external_ip'] or ''}".strip()
    return "\n".join(f"{key:<17} {value}" for key, value in lines.items())


@dataclass(frozen=True)
class Delete:
    names: tuple[str, ...] = tpu_names()
    yes: bool = option(False, "Do not ask.")
    where: Where = group(Where)


@command("tpu delete", Delete, example="ferry tpu delete 'tpeu{0..19}'")
def delete(given: Delete) -> int:
    """Delete the named TPUs and their queued resources. Data disks and buckets stay."""
    from ferry_cloud.tpu import fleet

    wanted = names.fleet(given.names)
    with connected(given.where) as zone:
        found = fleet.existing(zone, wanted)
        if found and not (given.yes or zone.dry_run) and not _confirmed(found, zone.cloud.zone):
            zone.say("Nothing was deleted.")
            return 1
        disks = {disk.name for tpu in zone.tpus.get() if tpu.name in found for disk in tpu.spec.disks}
        for name in wanted:
            zone.records.forget(name)  # first, so that a running `watch` does not bring it back
        zone.each(lambda name: fleet.delete(zone, name), wanted, "deleting")
        if disks:
            zone.say(f"Still there, and still billed: the data disk {', '.join(sorted(disks))}")
        if dead := [
            name for each in zone.requests.get() if each.dead for name in each.tpus if name not in found
        ]:
            zone.say(f"Dead queued resources still hold quota: `ferry tpu delete {' '.join(dead)}` frees it")
    return 0


def _confirmed(found: dict[str, str], zone: str) -> bool:
    for name, state in found.items():
        print(f"  {name} ({state})", file=sys.stderr)
    print(
        f"Delete from {zone}, with all that is on the boot disks? [y/N] ", end="", file=sys.stderr, flush=True
    )
    answer = sys.stdin.readline()
    if not answer:
        print(file=sys.stderr)
        raise UserError("nobody answered, so nothing was deleted", hint="give --yes in a script")
    return answer.strip().lower() in ("y", "yes")


@dataclass(frozen=True)
class Named:
    names: tuple[str, ...] = tpu_names()
    where: Where = group(Where)


@command("tpu ssh-config", Named, example="ferry tpu ssh-config pod >> ~/.ssh/config && ssh pod-0")
def ssh_config(given: Named) -> None:
    """Print an ssh entry for each worker, for ssh, rsync and VS Code."""
    from ferry_cloud.tpu.ssh_config import entries

    wanted = names.fleet(given.names)
    with connected(given.where) as zone:
        texts = zone.each(lambda tpu: entries(zone, tpu), [zone.ready(name) for name in wanted])
    if not given.where.dry_run:
        print("\n" + "\n".join(texts), end="")  # the first newline ends whatever line it is appended to
