"""Start a detached command on every worker of a TPU, follow it, and stop it. `agent` is the other end."""

from __future__ import annotations

import base64
import json
import os
import secrets
import shlex
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from ferry_cloud.tpu import agent, archives
from ferry_cloud.tpu.interface import CloudError, RemoteError, Tpu, Unreachable, Worker
from ferry_cloud.tpu.records import Job
from ferry_cloud.tpu.zone import Zone
from ferry_core import events
from ferry_core.errors import JobFailed, UserError
from ferry_core.faults import TransientError

COORDINATOR_PORT = 8482  # JAX's own choice on Cloud TPU
ANSWER_SECONDS = 420.0  # gcloud's ten attempts to connect, and a stopped job's save
FIRST_POLL, SLOWEST_POLL = 1.0, 10.0
_AGENT = ".ferry/agent.py"


@dataclass(frozen=True)
class Output(events.Event):
    """A line from a worker's log."""

    label: str
    line: str


@dataclass(frozen=True)
class Report:
    """One worker's answer."""

    launch: str
    worker: int
    state: str
    status: int | None
    text: str
    offset: int
    more: bool


@dataclass(frozen=True)
class Verdict:
    """The state of a job on a whole TPU: absent, running, done, stopped or failed."""

    state: str
    launch: str = ""
    cause: str = ""
    status: int | None = None


def new_id() -> str:
    return secrets.token_hex(6)


def secret_values(job: Job) -> dict[str, str]:
    for name in job.forwarded:
        if "=" in name:  # the value is not repeated, since it may be a secret
            raise UserError("--env takes names only", hint="export the variable here, and give its name")
        if name not in os.environ:
            raise UserError(f"the job needs the variable {name}, which is not set here")
    from_files = {name: Path(path).read_text().strip() for name, path in job.secret_files.items()}
    return {**{name: os.environ[name] for name in job.forwarded}, **from_files}


def start(zone: Zone, tpu: Tpu, job: Job) -> None:
    """Start `job` on all workers, or on none."""
    launch = f"{job.id}-{new_id()}"
    members = {
        "agent.py": resources.files(__package__).joinpath("agent.py").read_bytes(),
        "secrets.json": b"" if zone.dry_run else json.dumps(secret_values(job)).encode(),
    }
    with archives.packed(zone, members) as archive:

        def start_one(worker: Worker) -> None:
            script = _start_script(tpu, worker, job, launch)
            zone.cloud.shell(tpu.name, worker.index, script, stdin=archive, timeout=ANSWER_SECONDS)

        try:
            zone.on_workers(tpu, start_one)
        except JobFailed:
            with suppress(CloudError):
                stop(zone, tpu.name, launch, may_save=False)
            raise
    workers = "1 worker" if len(tpu.workers) == 1 else f"{len(tpu.workers)} workers"
    zone.say(f"{tpu.name}: started on {workers}")


def _start_script(tpu: Tpu, worker: Worker, job: Job, launch: str) -> str:
    environment, flags = dict(job.environment), [f"--needs={job.needs}"] if job.needs else []
    if len(tpu.workers) > 1:
        environment["FERRY_COORDINATOR"] = f"{tpu.workers[0].internal_ip}:{COORDINATOR_PORT}"
        environment["FERRY_NUM_HOSTS"] = str(len(tpu.workers))
        environment["FERRY_HOST_ID"] = str(worker.index)
        flags += [f"--worker={worker.index}", f"--peers={','.join(w.internal_ip for w in tpu.workers)}"]
    settings = [f"{name}={value}" for name, value in environment.items()]
    words = ["env", *settings, "python3", _AGENT, "start", launch, *flags, "--", *job.command]
    # A repeat finds its input used up, so tar may fail; the agent knows whether that matters.
    return (
        "mkdir -p .ferry; tar -xzmf - -C .ferry 2>/dev/null; "
        f"[ ! -e .ferry/environment ] || . .ferry/environment; {shlex.join(words)}"
    )


def _ask(*words: str) -> str:
    return f"[ ! -e {_AGENT} ] || {shlex.join(['python3', _AGENT, *words])}"


def stop(zone: Zone, name: str, only: str = "", may_save: bool = True) -> None:
    """Send SIGTERM and then SIGKILL to the TPU's job, if its launch's id starts with `only`."""
    script = _ask("stop", only, *([] if may_save else ["--now"]))
    try:
        zone.cloud.shell(name, None, script, timeout=ANSWER_SECONDS)
    except RemoteError as error:
        raise type(error)(f"{name}: the job may still be running: {error}") from None


class Follower:
    """Reads the state of a TPU's job, and emits each line of its logs once."""

    def __init__(self, zone: Zone, tpu: Tpu, whole: bool = False, shown: Sequence[int] | None = None) -> None:
        self.tpu = tpu
        self.heard_at = zone.clock.now()  # when the job last printed anything
        self._zone, self._whole, self._shown = zone, whole, shown
        self._launch = "none"
        self._offsets = [-1] * len(tpu.workers)

    def poll(self, only: str = "") -> Verdict:
        """Look once. A launch whose id does not start with `only` counts as absent."""
        while True:
            reports = [report for report in self._fetch() if report.launch.startswith(only)]
            for report in reports:
                self._show(report)
            if not any(report.more and report.launch == self._launch for report in reports):
                return _judge(self.tpu, reports)

    def _fetch(self) -> list[Report]:
        offsets = ",".join(map(str, self._offsets))
        script = _ask("report", self._launch, f"--offsets={offsets}", *(["--whole"] if self._whole else []))
        shell = self._zone.cloud.shell
        try:
            output = shell(self.tpu.name, None, script, timeout=ANSWER_SECONDS)
        except RemoteError as error:
            # A failure on one worker is worth knowing even when another does not answer.
            if any(report.state == "failed" for report in _parse(error.output).values()):
                return list(_parse(error.output).values())
            raise type(error)(f"{self.tpu.name}: {error}") from None
        reports = _parse(output)
        if agent.REPORT_MARK in output:
            for worker in self.tpu.workers:
                if worker.index not in reports:  # long answers get mixed up on gcloud's one output
                    reports.update(_parse(shell(self.tpu.name, worker.index, script, timeout=ANSWER_SECONDS)))
        return [reports[index] for index in sorted(reports)]

    def _show(self, report: Report) -> None:
        if report.launch != self._launch:
            self._launch, self._offsets = report.launch, [-1] * len(self._offsets)
            self.heard_at = self._zone.clock.now()
        self._offsets[report.worker] = report.offset
        if report.text:
            self.heard_at = self._zone.clock.now()
        if self._shown is None or report.worker in self._shown:
            for line in report.text.splitlines():
                self._zone.emit(Output(self.tpu.label(report.worker), line))


def _parse(output: str) -> dict[int, Report]:
    reports = {}
    for line in output.splitlines():
        if line.startswith(agent.REPORT_MARK):
            with suppress(ValueError, zlib.error):
                packed = base64.b64decode(line.removeprefix(agent.REPORT_MARK))
                report = Report(**json.loads(zlib.decompress(packed)))
                reports[report.worker] = report
    return reports


def _judge(tpu: Tpu, reports: Sequence[Report]) -> Verdict:
    if not reports:
        return Verdict("absent")
    launch = reports[0].launch
    for state in ("failed", "lost"):
        for report in reports:
            if report.state == state:
                how = (
                    f"ended with status {report.status}" if state == "failed" else "lost its job to a restart"
                )
                return Verdict("failed", launch, f"{tpu.label(report.worker)} {how}", report.status)
    if sum(report.launch == launch for report in reports) < len(tpu.workers):
        return Verdict("failed", launch, f"some workers of {tpu.name} do not have the job")
    states = {report.state for report in reports}
    return Verdict(next(state for state in ("running", "stopped", "done") if state in states), launch)


def follow(zone: Zone, follower: Follower, only: str = "") -> Verdict:
    """Show the logs until the job ends. If a worker fails, the others are stopped."""
    tpu, pause = follower.tpu, FIRST_POLL

    def look() -> Verdict:
        try:
            return follower.poll(only)
        except Unreachable:
            now = zone.find(tpu.name, zone.clock.now())
            if now is None or now.id != tpu.id or now.state != "READY":
                state = now.state if now and now.id == tpu.id else "gone"
                raise JobFailed(f"{tpu.name} is {state}; `ferry tpu watch` brings such a job back") from None
            raise

    while True:
        try:
            verdict = zone.retrying(look)
        except TransientError as error:
            raise Unreachable(
                f"{error}\nThe job is not affected; `ferry tpu logs --follow` returns to it"
            ) from None
        if verdict.state == "failed" and len(tpu.workers) > 1:
            with suppress(RemoteError):
                stop(zone, tpu.name, verdict.launch, may_save=False)
                follower.poll(only)
        if verdict.state != "running":
            return verdict
        zone.clock.sleep(pause)
        pause = min(2 * pause, SLOWEST_POLL)
