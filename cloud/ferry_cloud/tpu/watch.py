"""Keep each TPU's job alive through preemptions and crashes, within limits."""

from __future__ import annotations

import math
import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ferry_cloud.tpu import agent, fleet, jobs, provision, regions
from ferry_cloud.tpu.interface import CloudError, Spec, Tpu, Unreachable
from ferry_cloud.tpu.records import Job
from ferry_cloud.tpu.zone import Zone
from ferry_core.errors import JobFailed, UserError

SILENT_SECONDS = 900.0  # for which a READY TPU may refuse ssh before it counts as lost
BAD_USAGE = 2  # the status of a command that would only fail the same way again


@dataclass(frozen=True)
class Policy:
    retries: int
    hours: float | None
    stall_minutes: float | None
    poll_seconds: float
    delete: bool
    allow_any_folder: bool
    allow_cross_region: bool
    run_folder: Callable[[Sequence[str]], str | None]  # where a command keeps its run, if that can be told


def watch(zone: Zone, names: Sequence[str], wanted: Job | None, policy: Policy) -> None:
    """See `wanted`, or else each TPU's recorded job, through to its end."""
    plans = {name: (_spec(zone, name), _job(zone, name, wanted)) for name in names}
    for name, (spec, job) in plans.items():
        jobs.secret_values(job)
        _check_pushes(zone, name)
        _check_run_folder(zone, name, spec, job, policy)
    words = [word for _, job in plans.values() for word in job.command]
    regions.check_command(zone, words, policy.allow_cross_region)
    if zone.dry_run:
        for name, (spec, job) in plans.items():
            _rehearse(zone, name, spec, job, policy)
        return
    for name, (spec, job) in plans.items():
        with zone.records.editing(name) as record:
            record.spec, record.job = spec, job
    deadline = zone.clock.now() + (policy.hours or math.inf) * 3600
    zone.each(lambda name: Watcher(zone, name, policy, deadline).run(), names)


def _spec(zone: Zone, name: str) -> Spec:
    tpu, recorded = zone.find(name), zone.records.read(name).spec
    if recorded and not (tpu and fleet.differences(tpu.spec, recorded)):
        return recorded
    tpu = tpu or zone.ready(name)
    zone.warn(f"{name} was not created from here, so a replacement will lack its labels, tags and metadata")
    return tpu.spec


def _job(zone: Zone, name: str, wanted: Job | None) -> Job:
    recorded = zone.records.read(name).job
    if recorded and (
        wanted is None or (wanted.command, wanted.forwarded) == (recorded.command, recorded.forwarded)
    ):
        return recorded  # so a second `watch` returns to the job, and does not start another
    if wanted is None:
        raise UserError(f"no job was started on {name} from this machine", hint="give its command after --")
    tpu = zone.find(name)
    if recorded and tpu and tpu.ready and jobs.Follower(zone, tpu, shown=()).poll().state == "running":
        raise UserError(f"{name}: {agent.OCCUPIED}")
    return wanted


def _check_pushes(zone: Zone, name: str) -> None:
    for push in zone.records.read(name).pushes:
        for source in push.sources:
            if not os.path.exists(source):
                zone.warn(
                    f"{source} was pushed to {name} and is gone from here, so a replacement will lack it"
                )


def _check_run_folder(zone: Zone, name: str, spec: Spec, job: Job, policy: Policy) -> None:
    folder = policy.run_folder(job.command)
    if policy.allow_any_folder or not (spec.interruptible or policy.delete):
        return
    fate = "when it is preempted" if spec.interruptible else "when --delete deletes it"
    if folder:
        _check_outlives(folder, name, spec, fate)
    elif not job.needs:  # a swarm's run folder is with its coordinator
        zone.warn(f"the job must save to a bucket or a data disk: the boot disk of {name} is lost {fate}")


def _check_outlives(folder: str, name: str, spec: Spec, fate: str) -> None:
    """Refuse a run folder that would be lost with the TPU."""
    path = posixpath.normpath(folder) + "/"
    on_disk = any(path.startswith(f"{disk.mount_point}/") for disk in spec.disks if not disk.read_only)
    if not on_disk and not folder.startswith("gs://"):
        raise UserError(
            f"the run folder {folder} is on the boot disk of {name}, which is lost {fate}",
            hint="use a gs:// path or a writable data disk under /mnt/disks; "
            "for a file server that every new VM mounts by itself, give --allow_any_folder",
        )


def _rehearse(zone: Zone, name: str, spec: Spec, job: Job, policy: Policy) -> None:
    """Show a start, a look, a recovery from preemption, and the end."""
    tpu = zone.ready(name) if zone.find(name) is None else fleet.ensure(zone, name, spec, lambda: False)
    jobs.start(zone, tpu, job)
    jobs.Follower(zone, tpu).poll()
    zone.plan("# after a preemption:")
    (zone.cloud.delete_request if spec.queued else zone.cloud.delete)(name)
    zone.cloud.create(name, spec)
    provision.restore(zone, tpu)
    jobs.start(zone, tpu, job)
    if policy.delete:
        zone.plan("# at the end:")
        fleet.delete(zone, name)


class _GiveUp(JobFailed):
    """No further attempt is allowed, or none could help."""


class Watcher:
    """The watch over one TPU."""

    def __init__(self, zone: Zone, name: str, policy: Policy, deadline: float) -> None:
        self._zone, self._name, self._policy, self._deadline = zone, name, policy, deadline
        self._retries = 0
        self._follower: jobs.Follower | None = None
        self._answered_at = zone.clock.now()
        self._seen_running = False
        self._replacing = False  # so the TPU's absence is our own doing
        self._starting = False  # so a stopped job is our own doing

    def run(self) -> None:
        try:
            self._keep()
        except _GiveUp:
            self._finish()
            raise
        self._finish()

    def _keep(self) -> None:
        zone, since = self._zone, None
        while (record := zone.records.read(self._name)).job and record.spec:
            if zone.clock.now() >= self._deadline:
                self._stop()
                raise _GiveUp(f"{self._name}: stopped at the limit of {self._policy.hours:g} hours")
            try:
                if self._tend(record.spec, record.job, since):
                    return
            except _GiveUp:
                raise
            except JobFailed as error:  # such as an outage, or a preemption in the middle of setting up
                zone.warn(f"{error}; trying again")
            since = zone.clock.now()
            zone.clock.sleep(self._policy.poll_seconds)
        zone.say(f"{self._name}: its job was ended from outside")
        self._stop()  # returns once the job has saved, which must come before any deleting

    def _tend(self, spec: Spec, job: Job, since: float | None) -> bool:
        """Look once and repair what is wrong. True if the job is over."""
        tpu = self._zone.find(self._name, since)
        if tpu is None and not spec.interruptible and not self._replacing:
            raise _GiveUp(f"{self._name} is gone, and only a person can have deleted it")
        if tpu is None or tpu.dead:
            self._replace(spec, job, f"is {tpu.state if tpu else 'gone'}")
        elif tpu.state == "STOPPED":
            raise _GiveUp(f"{self._name} was stopped")
        elif tpu.state != "READY":
            self._answered_at = self._zone.clock.now()  # being repaired, created or deleted
        else:
            return self._tend_job(tpu, spec, job)
        return False

    def _tend_job(self, tpu: Tpu, spec: Spec, job: Job) -> bool:
        zone = self._zone
        if self._follower is None or self._follower.tpu.id != tpu.id:
            self._follower = jobs.Follower(zone, tpu)
        try:
            verdict = self._follower.poll(job.id)
        except CloudError as error:
            if zone.clock.now() - self._answered_at < SILENT_SECONDS:
                raise
            if not spec.interruptible or not isinstance(error, Unreachable):
                raise _GiveUp(f"no answer for {SILENT_SECONDS / 60:.0f} minutes from {error}") from None
            self._replace(spec, job, "does not answer", delete=True)
            return False
        self._answered_at = zone.clock.now()
        if verdict.state == "done" or (verdict.state == "stopped" and not self._starting):
            zone.say(f"{self._name}: the job is {verdict.state}")
            return True
        if verdict.state == "running":
            self._seen_running, self._starting = True, False
            minutes = self._policy.stall_minutes
            if minutes and zone.clock.now() - self._follower.heard_at > minutes * 60:
                self._restart(tpu, job, f"{self._name} has printed nothing for {minutes:g} minutes", None)
        elif verdict.state == "failed":
            self._restart(tpu, job, verdict.cause, verdict.status)
        else:
            self._start(tpu, job, wiped=self._seen_running and verdict.state == "absent")
        return False

    def _restart(self, tpu: Tpu, job: Job, cause: str, status: int | None) -> None:
        self._starting = True
        jobs.stop(self._zone, tpu.name, job.id, may_save=False)
        if status == BAD_USAGE:
            raise _GiveUp(f"{cause}, which means bad usage or input, so it is not tried again")
        now = self._zone.find(self._name, self._zone.clock.now())
        if now and now.id == tpu.id and now.state == "READY":  # else it was the first sign of a preemption
            self._spend(cause)
            self._start(tpu, job)

    def _replace(self, spec: Spec, job: Job, cause: str, delete: bool = False) -> None:
        zone = self._zone
        if not self._wanted():
            return
        self._spend(f"{self._name} {cause}")
        self._replacing = True
        if delete:
            fleet.delete(zone, self._name, zone.clock.now())
        tpu = fleet.ensure(zone, self._name, spec, self._wanted, zone.clock.now())
        self._replacing = False
        self._start(tpu, job)

    def _start(self, tpu: Tpu, job: Job, wiped: bool = False) -> None:
        self._answered_at, self._seen_running, self._starting = self._zone.clock.now(), False, True
        try:
            if wiped or self._zone.records.read(self._name).tpu_id != tpu.id:
                provision.restore(self._zone, tpu)
            if self._wanted():
                jobs.start(self._zone, tpu, job)
                self._starting = False
        except (JobFailed, OSError) as error:
            if agent.OCCUPIED in str(error):
                raise UserError(f"{self._name}: {agent.OCCUPIED}") from None
            self._spend(str(error))

    def _wanted(self) -> bool:
        return self._zone.clock.now() < self._deadline and bool(self._zone.records.read(self._name).job)

    def _spend(self, cause: str) -> None:
        if self._retries >= self._policy.retries:
            raise _GiveUp(f"{cause}, and all {self._policy.retries} retries are used")
        self._retries += 1
        self._zone.warn(f"{cause}; retry {self._retries} of {self._policy.retries}")

    def _stop(self) -> None:
        try:
            if (tpu := self._zone.find(self._name, self._zone.clock.now())) and tpu.state == "READY":
                jobs.stop(self._zone, tpu.name)
        except CloudError as error:
            self._zone.warn(str(error))

    def _finish(self) -> None:
        zone = self._zone
        if zone.clock.interrupted.is_set():  # Ctrl-C also ends gcloud, which must not pass for a failure
            return
        with zone.records.editing(self._name) as record:
            record.job = None
        if self._policy.delete:
            zone.records.forget(self._name)
            fleet.delete(zone, self._name, zone.clock.now())
        elif record.spec:
            zone.say(f"{self._name} is left as it is, and costs money until `ferry tpu delete {self._name}`")
