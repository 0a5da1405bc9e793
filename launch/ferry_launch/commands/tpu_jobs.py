"""`ferry tpu run|logs|stop|watch|swarm`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ferry_cloud.tpu import names
from ferry_core.errors import JobFailed, UserError
from ferry_core.options import REQUIRED, group, option
from ferry_launch import remote
from ferry_launch.command import command
from ferry_launch.commands.tpu import Named, Where, connected, cross_region, tpu_names

if TYPE_CHECKING:
    from ferry_cloud.tpu.interface import Tpu
    from ferry_cloud.tpu.jobs import Verdict
    from ferry_cloud.tpu.records import Job
    from ferry_cloud.tpu.zone import Zone


def _forwarded() -> Any:
    return option(
        (), "Variables to pass on from here, by name, such as HF_TOKEN. No command line shows them."
    )


def _job(words: Sequence[str], forwarded: Sequence[str]) -> Job:
    from ferry_cloud.tpu import jobs
    from ferry_cloud.tpu.records import Job

    if not words:
        raise UserError("there is no command after --")
    job = Job(jobs.new_id(), list(words), forwarded=list(forwarded))
    remote.training_flags(words)
    jobs.secret_values(job)
    return job


@contextmanager
def _detaching(zone: Zone) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        zone.warn("the job goes on, and so does the bill; see `ferry tpu logs`, `stop` and `delete`")
        raise


def _tell(zone: Zone, tpu: Tpu, verdict: Verdict) -> None:
    if verdict.state == "failed":
        raise JobFailed(verdict.cause)
    zone.say(
        f"{tpu.name}: " + ("no job has run" if verdict.state == "absent" else f"the job is {verdict.state}")
    )


@dataclass(frozen=True)
class Run:
    names: tuple[str, ...] = tpu_names()
    command: tuple[str, ...] = option(
        REQUIRED, "The program and its arguments. No shell reads them.", rest=True
    )
    detach: bool = option(False, "Return once the job has started.")
    env: tuple[str, ...] = _forwarded()
    allow_cross_region: bool = cross_region()
    where: Where = group(Where)


@command(
    "tpu run", Run, example="ferry tpu run pod -- ferry gpt2 train --dataset=tokens.npz --run_name=gs://b/r"
)
def run(given: Run) -> int:
    """Start a command on all workers, and show its output until it ends.

    The job is detached: Ctrl-C or a lost connection leaves it running. If one worker of a pod fails,
    the others stop. A TPU runs one job at a time.
    """
    from ferry_cloud.tpu import jobs, regions

    wanted, job = names.fleet(given.names), _job(given.command, given.env)
    with connected(given.where) as zone:
        tpus = [zone.ready(name) for name in wanted]
        regions.check_command(zone, job.command, given.allow_cross_region)

        def run_one(tpu: Tpu) -> bool:
            jobs.start(zone, tpu, job)
            with zone.records.editing(tpu.name) as record:
                record.job = job
            if given.detach:
                return True
            verdict = jobs.follow(zone, jobs.Follower(zone, tpu, whole=True), job.id)
            _tell(zone, tpu, verdict)
            return verdict.state == "done" or zone.dry_run

        with _detaching(zone):
            return 0 if all(zone.each(run_one, tpus)) else 1


@dataclass(frozen=True)
class Logs:
    names: tuple[str, ...] = tpu_names()
    follow: bool = option(False, "Go on until the job ends.")
    all: bool = option(False, "Show the whole log, not only its last 16 KB.")
    worker: int | None = option(None, "Show only this worker's lines.", minimum=0)
    where: Where = group(Where)


@command("tpu logs", Logs, example="ferry tpu logs pod --follow --worker=0")
def logs(given: Logs) -> None:
    """Show the latest job's output, labelled by worker. The exit status is 1 if the job failed."""
    from ferry_cloud.tpu import jobs

    wanted = names.fleet(given.names)
    with connected(given.where) as zone:
        tpus = [zone.ready(name) for name in wanted]
        for tpu in tpus:
            if (given.worker or 0) >= len(tpu.workers):
                raise UserError(f"{tpu.name} has no worker {given.worker}")

        def show(tpu: Tpu) -> None:
            follower = jobs.Follower(zone, tpu, given.all, None if given.worker is None else [given.worker])
            _tell(zone, tpu, jobs.follow(zone, follower) if given.follow else zone.retrying(follower.poll))

        with _detaching(zone):
            zone.each(show, tpus)


@command("tpu stop", Named, example="ferry tpu stop pod")
def stop(given: Named) -> None:
    """End the job on all workers, giving it two minutes to save. The TPU stays, and is still billed."""
    from ferry_cloud.tpu import jobs

    wanted = names.fleet(given.names)
    with connected(given.where) as zone:

        def stop_one(name: str) -> None:
            tpu = zone.find(name) or zone.ready(name)
            with zone.records.editing(name) as record:
                record.job = None  # first, so that a running `watch` does not start it again
            if not tpu.dead:
                zone.retrying(lambda: jobs.stop(zone, name))
            zone.say(f"{name}: no job is running now")

        zone.each(stop_one, wanted, "stopping")


@dataclass(frozen=True)
class Watch:
    names: tuple[str, ...] = tpu_names()
    command: tuple[str, ...] = option(
        (), "The job. By default, the one that `run` or `swarm` started.", rest=True
    )
    retries: int = option(10, "How often each TPU, or its job, may be lost.", minimum=0)
    hours: float | None = option(None, "Stop the job after this long.", minimum=0.001)
    stall_minutes: float | None = option(
        None, "Restart a job that prints nothing for this long.", minimum=0.01
    )
    poll_seconds: float = option(30.0, "Time between looks.", minimum=0.1)
    delete: bool = option(False, "Delete each TPU when its job ends, well or badly, or a limit is reached.")
    env: tuple[str, ...] = _forwarded()
    allow_any_folder: bool = option(False, "Trust that the run folder outlives the TPU, as on a file server.")
    allow_cross_region: bool = cross_region()
    where: Where = group(Where)


@command(
    "tpu watch",
    Watch,
    example="ferry tpu watch pod --hours=48 --delete -- ferry gpt2 train --dataset=t.npz --run_name=gs://b/r",
)
def watch(given: Watch) -> None:
    """Keep a job alive: replace preempted TPUs, set them up again, and resume.

    It repeats the `create`, `setup` and `push` that were done from this machine. Ctrl-C ends the watch
    and leaves the job running.
    """
    from ferry_cloud.tpu import watch, watcher

    wanted = names.fleet(given.names)
    if given.env and not given.command:
        raise UserError("--env belongs to a command after --")
    job = _job(given.command, given.env) if given.command else None
    policy = watcher.Policy(
        retries=given.retries,
        hours=given.hours,
        stall_minutes=given.stall_minutes,
        poll_seconds=given.poll_seconds,
        delete=given.delete,
        allow_any_folder=given.allow_any_folder,
        allow_cross_region=given.allow_cross_region,
        run_folder=remote.run_folder,
    )
    with connected(given.where) as zone, _detaching(zone):
        watch.watch(zone, wanted, job, policy)


@dataclass(frozen=True)
class Swarm:
    names: tuple[str, ...] = tpu_names()
    training_flags: tuple[str, ...] = option(REQUIRED, "Flags of `ferry gpt2 train`.", rest=True)
    host: str | None = option(
        None, "This machine's address as the TPUs see it. By default, found from the route."
    )
    port: int = option(6379, "The port of Ray's head.", minimum=1, maximum=65535)
    retries: int = option(10, "Restarts allowed for a coordinator that fails.", minimum=0)
    allow_cross_region: bool = cross_region()
    where: Where = group(Where)


@command(
    "tpu swarm", Swarm, example="ferry tpu swarm 'tpeu{0..19}' -- --dataset=tokens.npz --model_name=345M"
)
def swarm(given: Swarm) -> int:
    """Train GPT-2 with each TPU as a swarm's member, and this machine as the coordinator.

    The dataset and the run folder stay here. TPUs that lack this ferry are set up first. To bring back
    preempted members, run `ferry tpu watch FLEET` beside it.
    """
    from ferry_cloud.tpu import swarm

    wanted = names.fleet(given.names)
    swarm.check_flags(remote.training_flags(["ferry", "gpt2", "train", *given.training_flags]) or {})
    with connected(given.where) as zone:
        return swarm.run(
            zone,
            wanted,
            given.training_flags,
            given.host,
            given.port,
            given.retries,
            given.allow_cross_region,
        )
