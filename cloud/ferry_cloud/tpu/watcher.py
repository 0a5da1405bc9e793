"""The watch over one TPU: a state machine, which takes one step at each look.

`condition` is what the API says of the TPU, and `Phase` is what the watch is busy with.

    condition   FOLLOWING                       STARTING             REPLACING
    UP          look at the job; if it has      set up and start     as STARTING
                failed, pay -> STARTING         -> FOLLOWING
    AWAY        wait                            wait                 wait
    LOST        pay, delete -> REPLACING        the same             delete
    GONE        pay, create -> REPLACING        the same             create
    STOPPED     give up                         give up              give up

To pay is to spend a retry. A step that fails costs none: it is taken again after a growing pause.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ferry_cloud.tpu import agent, fleet, jobs, provision
from ferry_cloud.tpu.interface import CloudError, Request, Spec, Tpu, Unreachable
from ferry_cloud.tpu.records import Job
from ferry_cloud.tpu.zone import Zone
from ferry_core import faults
from ferry_core.errors import JobFailed, UserError

# A TPU that the API calls unresponsive is lost once it has refused this many connections, over this long.
SILENT_TRIES, SILENT_SECONDS = 3, 900.0
REFUSED_SECONDS = 7200.0  # for which a step is repeated although its faults are not known to pass
BAD_USAGE = 2  # the status of a command that would only fail the same way again
GOING_SECONDS = 300.0  # a command that has run this long is past its checks of usage and input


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


class Condition(enum.Enum):
    UP = "worth a connection"
    AWAY = "queued, or being created, repaired, moved or deleted"
    LOST = "of no more use, and still holding its name"
    GONE = "not there"
    STOPPED = "stopped by a person"


class Phase(enum.Enum):
    FOLLOWING = "the job should be running"
    STARTING = "there is a TPU, and the job must be started on it"
    REPLACING = "a new TPU is needed"
    ENDED = "the job is over"


def condition(tpu: Tpu | None, request: Request | None, is_silent: bool) -> Condition:
    """Only LOST leads to deleting, and it always takes the API's word. Silence alone may be this machine's."""
    if tpu is None:
        return Condition.GONE if request is None else Condition.LOST if request.dead else Condition.AWAY
    if tpu.dead or (tpu.unresponsive and is_silent):
        return Condition.LOST
    if tpu.state == "STOPPED":
        return Condition.STOPPED
    return Condition.UP if tpu.ready or tpu.unresponsive else Condition.AWAY


class _GiveUp(JobFailed):
    """No further attempt is allowed, or none could help."""


class Watcher:
    def __init__(self, zone: Zone, name: str, policy: Policy, deadline: float) -> None:
        self._zone, self._name, self._policy, self._deadline = zone, name, policy, deadline
        self._phase = Phase.FOLLOWING
        self._follower: jobs.Follower | None = None
        self._retries = 0
        self._failed_launch = ""  # paid for, and not yet followed by one that was seen running
        self._began: float | None = None  # when the job was started; None until there has been one
        self._got_going = self._wiped = self._has_asked = False
        self._silences: list[float] = []  # when ssh failed, in a row, while the API said unresponsive
        self._backoff = faults.Backoff(policy.poll_seconds, max(policy.poll_seconds, fleet.LONGEST_BACK_OFF))
        self._refused_for = 0.0
        self._told = ""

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
                pause = self._step(record.spec, record.job, since)
            except _GiveUp:
                raise
            except (JobFailed, OSError) as error:
                pause = self._pause_after(error)
            if self._phase is Phase.ENDED:
                return
            since = zone.clock.now()
            zone.clock.sleep(pause)
        zone.say(f"{self._name}: its job was ended from outside")
        self._stop()  # returns once the job has saved, which must come before any deleting

    def _step(self, spec: Spec, job: Job, since: float | None) -> float:
        """Look once and act. Returns the time until the next look."""
        zone, name = self._zone, self._name
        silences, self._silences = self._silences, []  # anything but one more silence ends the row
        tpu = zone.find(name, since)
        request = None if tpu and tpu.ready else zone.request_for(name, since)
        is_silent = len(silences) >= SILENT_TRIES and silences[-1] - silences[0] >= SILENT_SECONDS
        if is_silent:  # the API must say so now, and not some retries ago
            tpu = zone.find(name, zone.clock.now())
        match condition(tpu, request, is_silent):
            case Condition.UP:
                assert tpu is not None
                self._reach(tpu, job, silences)
            case Condition.AWAY:
                if self._follower:
                    self._follower.heard_at = zone.clock.now()  # a paused VM's job has not stalled
                self._tell(f"{name}: waiting ({fleet.state(tpu, request)})", zone.say)
            case Condition.LOST:
                if tpu and tpu.unresponsive and not spec.interruptible:
                    raise _GiveUp(f"{name} is unresponsive, and is no spot TPU that could be replaced")
                was_asked_for, self._has_asked = self._has_asked, False
                self._lose_tpu(f"{name} is {fleet.state(tpu, None) or 'gone'}")
                fleet.clear(zone, name, spec, tpu, request, was_asked_for)
                return 0.0
            case Condition.GONE:
                if not spec.interruptible and self._phase is not Phase.REPLACING:
                    raise _GiveUp(f"{name} is gone, and only a person can have deleted it")
                self._lose_tpu(f"{name} is gone")
                fleet.ask_for(zone, name, spec)
                is_repeat, self._has_asked = self._has_asked, True
                return fleet.POLL_SECONDS if is_repeat else 0.0
            case Condition.STOPPED:
                raise _GiveUp(f"{name} was stopped")
        return self._policy.poll_seconds

    def _lose_tpu(self, cause: str) -> None:
        if self._phase is Phase.REPLACING:
            return
        # A preempted VM is listed as ready for a minute more, so its job's end may have been paid for already.
        if self._failed_launch:
            self._zone.warn(cause)
        else:
            self._pay(cause)
        self._phase, self._failed_launch, self._follower = Phase.REPLACING, "", None

    def _reach(self, tpu: Tpu, job: Job, silences: list[float]) -> None:
        if self._phase is Phase.REPLACING:
            self._zone.say(f"{self._name}: ready")
            self._phase, self._has_asked = Phase.STARTING, False
            self._backoff.reset()
        if self._follower is None or self._follower.tpu.id != tpu.id:
            self._follower = jobs.Follower(self._zone, tpu)
        try:
            verdict = self._follower.poll(job.id)
            if self._phase is Phase.FOLLOWING:
                self._judge(verdict, job, self._follower)
            if self._phase is Phase.STARTING:
                self._start(tpu, job, verdict)
        except Unreachable as error:
            if tpu.unresponsive:
                self._silences = [*silences, self._zone.clock.now()]
                raise
            advice = "The API sees no fault. If this lasts, check this machine's network and the firewall"
            raise Unreachable(f"{error}\n{advice}") from None
        self._backoff.reset()
        self._refused_for, self._told = 0.0, ""

    def _judge(self, verdict: jobs.Verdict, job: Job, follower: jobs.Follower) -> None:
        now, minutes = self._zone.clock.now(), self._policy.stall_minutes
        if verdict.state in ("done", "stopped"):
            self._zone.say(f"{self._name}: the job is {verdict.state}")
            self._phase = Phase.ENDED
        elif verdict.state == "running":
            self._failed_launch = ""
            self._began = -math.inf if self._began is None else self._began  # it is older than this watch
            self._got_going |= now - self._began >= GOING_SECONDS
            if minutes and now - follower.heard_at > minutes * 60:
                self._lose_job(f"{self._name} has printed nothing for {minutes:g} minutes", verdict.launch)
        elif verdict.status == BAD_USAGE and not (self._got_going or self._retries):
            self._stop(may_save=False)
            raise _GiveUp(f"{verdict.cause}, which means bad usage or input, so it is not tried again")
        elif verdict.state == "failed":
            self._lose_job(verdict.cause, verdict.launch)
        elif self._began is None:
            self._phase = Phase.STARTING
        else:
            self._wiped = True
            self._lose_job(f"{self._name} has lost its job and its files", job.id)

    def _lose_job(self, cause: str, launch: str) -> None:
        try:
            self._pay(cause)
        except _GiveUp:
            self._stop(may_save=False)
            raise
        self._phase, self._failed_launch = Phase.STARTING, launch

    def _start(self, tpu: Tpu, job: Job, verdict: jobs.Verdict) -> None:
        zone = self._zone
        # A start whose answer was lost has started the job all the same.
        if verdict.launch == self._failed_launch or verdict.state not in ("running", "done"):
            if verdict.state != "absent":
                jobs.stop(zone, tpu.name, job.id, may_save=False)
            if self._wiped or zone.records.read(self._name).tpu_id != tpu.id:
                provision.restore(zone, tpu)
                self._wiped = False
            if zone.clock.now() >= self._deadline or not zone.records.read(self._name).job:
                return
            jobs.start(zone, tpu, job)
        self._phase, self._began = Phase.FOLLOWING, zone.clock.now()

    def _pay(self, cause: str) -> None:
        if self._retries >= self._policy.retries:
            raise _GiveUp(f"{cause}, and all {self._policy.retries} retries are used")
        self._retries += 1
        self._zone.warn(f"{cause}; retry {self._retries} of {self._policy.retries}")

    def _pause_after(self, error: Exception) -> float:
        if agent.OCCUPIED in str(error):
            raise UserError(f"{self._name}: {agent.OCCUPIED}") from None
        is_following = self._phase is Phase.FOLLOWING  # then nothing is under way, and the job may be well
        pause = self._policy.poll_seconds if is_following else self._backoff.pause()
        if not (is_following or faults.is_transient(error)):
            if self._refused_for >= REFUSED_SECONDS:
                raise _GiveUp(
                    f"{error}\n{self._name}: gave up after {REFUSED_SECONDS / 3600:g} hours of this"
                )
            self._refused_for += pause
        self._tell(f"{error}; trying again", self._zone.warn)
        return pause

    def _tell(self, text: str, show: Callable[[str], None]) -> None:
        if text != self._told:
            show(text)
        self._told = text

    def _stop(self, may_save: bool = True) -> None:
        def stop() -> None:
            if (tpu := zone.find(self._name, zone.clock.now())) and tpu.state == "READY":
                jobs.stop(zone, tpu.name, may_save=may_save)

        zone = self._zone
        try:
            zone.retrying(stop)
        except CloudError as error:
            zone.warn(str(error))

    def _finish(self) -> None:
        zone = self._zone
        if zone.clock.interrupted.is_set():  # Ctrl-C also ends gcloud, which must not pass for a failure
            return
        with zone.records.editing(self._name) as record:
            record.job = None
        if self._policy.delete:
            zone.records.forget(self._name)
            fleet.delete(zone, self._name, zone.clock.now(), seconds=math.inf)  # nobody is there to try again
        elif record.spec:
            zone.say(f"{self._name} is left as it is, and costs money until `ferry tpu delete {self._name}`")
