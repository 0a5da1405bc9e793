"""A swarm on a fleet: Ray's head and the coordinator here, and a member's Ray node on each TPU."""

from __future__ import annotations

import importlib.util
import itertools
import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ferry_cloud.tpu import agent, fleet, jobs, provision, regions, watcher
from ferry_cloud.tpu.records import Job
from ferry_cloud.tpu.zone import Zone
from ferry_core import faults, stopping
from ferry_core.errors import JobFailed, UserError
from ferry_core.installation import install_hint

HEAD_SECONDS = 120.0
_TRAIN = ["gpt2", "train"]
_DECIDED_HERE = ("backend", "ray_address", "workers", "targets", "pod")
_RAY_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",  # `setup` matches no more than that
}
_ANY_PORTS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]


def check_flags(flags: Mapping[str, object]) -> None:
    """Of `ferry gpt2 train`, each already checked by itself."""
    for name in _DECIDED_HERE:
        if name in flags and flags[name] != "jax":
            raise UserError(f"--{name} has no place here: the members are the TPUs, and they run JAX")
    if importlib.util.find_spec("ray") is None:
        raise UserError("a swarm needs Ray", hint=install_hint("swarm"))


def run(
    zone: Zone,
    names: Sequence[str],
    training: Sequence[str],
    host: str | None,
    port: int,
    retries: int,
    allow_cross_region: bool,
) -> int:
    """Train to the end, and return the coordinator's exit status."""
    # Among twenty spot TPUs one is usually away, so only a name that never existed is an error.
    present = [name for name in names if (tpu := zone.find(name)) and tpu.state == "READY"]
    unknown = [name for name in names if not zone.find(name) and not zone.records.read(name).spec]
    tpus = [zone.ready(name) for name in [*present, *unknown] or names]
    for tpu in tpus:
        if len(tpu.workers) > 1:
            raise UserError(
                f"{tpu.name} is a pod, and a member is one VM", hint="train on it with `ferry tpu run`"
            )
    host = host or _address_towards(tpus[0].workers[0].internal_ip)
    regions.check_coordinator(zone, host, len(names), allow_cross_region)
    regions.check_command(zone, training, allow_cross_region)
    if not zone.dry_run:
        _check_free(host, port)

    address = f"{host}:{port}"
    train = [
        sys.executable,
        "-m",
        "ferry_launch",
        *_TRAIN,
        "--backend=jax",
        f"--ray_address={address}",
        *training,
    ]
    with stopping.on_stop(_interrupt), _token_file(zone) as token:
        settings = {**_RAY_SETTINGS, "RAY_AUTH_TOKEN_PATH": str(token)}
        with _head(zone, host, port, settings), _members(zone, names, _member_job(address, token)):
            return _coordinate(zone, train, settings, retries)


def _address_towards(member: str) -> str:
    """This machine's address on the route to a member. Connecting a UDP socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((socket.inet_ntoa(socket.inet_aton(member)), 9))
        except OSError:
            return "UNKNOWN_ADDRESS"
        return probe.getsockname()[0]


def _check_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise UserError(f"cannot listen on {host}:{port} ({error})", hint="see --host and --port") from None


@contextmanager
def _token_file(zone: Zone) -> Iterator[Path]:
    """A new secret for this swarm. Whoever has it can run code on every member."""
    if zone.dry_run:
        yield Path("ray-token")
        return
    with tempfile.TemporaryDirectory(prefix="ferry-") as private:
        path = Path(private) / "ray-token"
        path.touch(0o600)
        path.write_text(secrets.token_hex(32))
        yield path


def _environment(settings: dict[str, str]) -> dict[str, str]:
    # A token in the variable would win over the file.
    return {**{name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}, **settings}


def _plan(zone: Zone, command: Sequence[str], settings: dict[str, str], suffix: str = "") -> None:
    zone.plan(
        shlex.join(["env", *(f"{name}={value}" for name, value in settings.items()), *command]) + suffix
    )


@contextmanager
def _head(zone: Zone, host: str, port: int, settings: dict[str, str]) -> Iterator[None]:
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", *_ANY_PORTS]
    command += [f"--node-ip-address={host}", f"--port={port}", "--num-cpus=0", "--include-dashboard=false"]
    if zone.dry_run:
        _plan(zone, command, settings, " &")
        yield
        return
    with tempfile.NamedTemporaryFile() as log:
        # In a session of its own, or Ctrl-C would end Ray before the coordinator has saved.
        environment = {**_environment(settings), "PYTHONUNBUFFERED": "1"}
        head = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            _await_head(head, Path(log.name))
            zone.say(f"Ray's head listens on {host}:{port}")
            yield
        finally:
            head.terminate()
            with suppress(subprocess.TimeoutExpired):
                head.wait(30)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(head.pid, signal.SIGKILL)


def _await_head(head: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + HEAD_SECONDS
    while "Ray runtime started" not in (said := log.read_text(errors="replace")):
        if head.poll() is not None or time.monotonic() > deadline:
            raise JobFailed(f"Ray's head did not start:\n{said[-2000:]}")
        time.sleep(0.2)


def _member_job(address: str, token: Path) -> Job:
    command = ["ray", "start", "--block", f"--address={address}", "--num-cpus=0", *_ANY_PORTS]
    command.append(f"--resources={json.dumps({'ferry_member': 1})}")
    return Job(
        jobs.new_id(), command, _RAY_SETTINGS, secret_files={"RAY_AUTH_TOKEN": str(token)}, needs=address
    )


@contextmanager
def _members(zone: Zone, names: Sequence[str], job: Job) -> Iterator[None]:
    """Join the TPUs as recorded jobs, which is all that `watch` needs to bring one back."""
    try:
        if not any(zone.each(lambda name: _join(zone, name, job), names, "joining")):
            raise JobFailed("no TPU could join the swarm")
        yield
    finally:
        ended = zone.clock.now()
        zone.each(lambda name: _leave(zone, name, job, ended), names)
        zone.say("The swarm has ended. Its TPUs cost money until `ferry tpu delete`.")


def _join(zone: Zone, name: str, job: Job) -> bool:
    try:
        tpu = zone.ready(name)
        if not provision.is_current(zone, tpu):
            provision.setup(zone, [tpu])
        jobs.start(zone, tpu, job)
    except (JobFailed, UserError) as error:
        zone.warn(f"{error}; going on without it")
        if agent.OCCUPIED not in str(error):
            with zone.records.editing(name) as record:  # for `watch` to set it up and join it later
                record.job, record.tpu_id, record.setup = job, None, provision.digest()
        return False
    with zone.records.editing(name) as record:
        record.job = job
    return True


def _leave(zone: Zone, name: str, job: Job, ended: float) -> None:
    with zone.records.editing(name) as record:
        record.job = None if record.job == job else record.job
    try:
        if zone.dry_run or ((tpu := zone.find(name, ended)) and tpu.state == "READY"):
            jobs.stop(zone, name, job.id, may_save=False)
    except JobFailed as error:
        zone.warn(str(error))


def _interrupt() -> None:
    """So that any signal cleans up as Ctrl-C does."""
    raise KeyboardInterrupt


def _coordinate(zone: Zone, command: Sequence[str], settings: dict[str, str], retries: int) -> int:
    """Run the coordinator, and again when it fails. The members stay joined meanwhile, so `watch` keeps them."""
    if zone.dry_run:
        _plan(zone, command, settings)
        return 0
    backoff = faults.Backoff(fleet.FIRST_BACK_OFF, fleet.LONGEST_BACK_OFF)
    for used in itertools.count():
        began = zone.clock.now()
        status, was_stopped = _run_coordinator(command, settings)
        got_going = zone.clock.now() - began >= watcher.GOING_SECONDS
        is_bad_usage = status == watcher.BAD_USAGE and not (used or got_going)
        if status == 0 or was_stopped or is_bad_usage or used == retries:
            break
        if got_going:
            backoff.reset()
        zone.warn(f"the coordinator ended with status {status}; retry {used + 1} of {retries}")
        zone.clock.sleep(backoff.pause())
    return status


def _run_coordinator(command: Sequence[str], settings: dict[str, str]) -> tuple[int, bool]:
    """Its exit status, and whether a signal to this process ended it."""
    coordinator, stopped = subprocess.Popen(command, env=_environment(settings)), threading.Event()

    def stop() -> None:
        stopped.set()
        coordinator.terminate()  # it saves, and then ends

    with stopping.on_stop(stop):
        status = coordinator.wait()
    return status if status >= 0 else 1, stopped.is_set()
