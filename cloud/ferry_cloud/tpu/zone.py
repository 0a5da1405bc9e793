"""What every TPU command works with: one zone of a cloud, its records, a clock, and threads."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Generic, TypeVar

from ferry_cloud.tpu import names
from ferry_cloud.tpu.gcloud import Gcloud, Planned
from ferry_cloud.tpu.interface import RemoteError, Request, Spec, Tpu, Worker
from ferry_cloud.tpu.records import Records
from ferry_cloud.tpu.tpu_api import TpuApi
from ferry_core import accelerators, events
from ferry_core.errors import JobFailed, UserError
from ferry_core.faults import Clock, retrying

T = TypeVar("T")
R = TypeVar("R")


class Listing(Generic[T]):
    """One listing of the zone for all threads, so that twenty TPUs cost one call and not twenty."""

    def __init__(self, fetch: Callable[[], list[T]], clock: Clock) -> None:
        self._fetch, self._clock = fetch, clock
        self._lock = threading.Lock()
        self._taken_at: float | None = None
        self._items: list[T] = []

    def get(self, since: float | None = None) -> list[T]:
        """A listing that began after `since`, or else any."""
        with self._lock:
            if self._taken_at is None or (since is not None and self._taken_at < since):
                began = self._clock.now()
                self._items, self._taken_at = self._fetch(), began
            return self._items


class Zone:
    def __init__(self, cloud: TpuApi, emit: events.Emit, dry_run: bool) -> None:
        self.cloud, self.emit, self.dry_run = cloud, emit, dry_run
        self.region = region_of(cloud.zone)
        self.records = Records(cloud.project, cloud.zone, dry_run)
        self.clock = Clock()
        self.tpus = Listing(lambda: self.retrying(cloud.tpus), self.clock)
        self.requests = Listing(lambda: self.retrying(cloud.requests), self.clock)

    def say(self, text: str) -> None:
        """Report something done, which in a dry run it was not."""
        if not self.dry_run:
            self.emit(events.Note(text))

    def plan(self, line: str) -> None:
        """Add a line to what a dry run prints."""
        self.emit(Planned(line))

    def warn(self, text: str) -> None:
        self.emit(events.Note(text, warning=True))

    def find(self, name: str, since: float | None = None) -> Tpu | None:
        return next((tpu for tpu in self.tpus.get(since) if tpu.name == name), None)

    def request_for(self, name: str, since: float | None = None) -> Request | None:
        return next((request for request in self.requests.get(since) if name in request.tpus), None)

    def retrying(self, work: Callable[[], R]) -> R:
        """Do `work`, which must be safe to repeat, through transient faults."""
        return retrying(work, clock=self.clock, warn=lambda error: self.warn(f"{error}; trying again"))

    def ready(self, name: str) -> Tpu:
        """The TPU called `name`, which must be able to run commands."""
        tpu = self.find(name)
        if tpu is None and self.dry_run:
            self.warn(f"{name} was not found, so the dry run guesses its workers and their addresses")
            return stand_in(name, self.records.read(name).spec or Spec("v4-8", ""))
        if tpu is None:
            raise UserError(f"there is no TPU {name} in {self.cloud.zone}", hint="see `ferry tpu list`")
        if tpu.state != "READY":
            hint = "`ferry tpu create` replaces it" if tpu.dead else None
            raise UserError(f"{name} is {tpu.state}, not READY", hint=hint)
        return tpu

    def each(self, work: Callable[[T], R], items: Sequence[T], label: str | None = None) -> list[R]:
        """Do `work` to all items at once. All get their turn before a failure is raised."""
        with ThreadPoolExecutor(1 if self.dry_run else max(1, len(items))) as pool:
            futures = [pool.submit(work, item) for item in items]
            try:
                for done, _ in enumerate(as_completed(futures), start=1):
                    if label and len(items) > 1 and not self.dry_run:
                        self.emit(events.Progress(label, done, len(items), "TPUs"))
            except KeyboardInterrupt:
                self.clock.interrupted.set()
                raise
        failures = [failure for future in futures if (failure := future.exception())]
        for failure in failures:
            if len(failures) == 1 or not isinstance(failure, JobFailed):
                raise failure
        if failures:
            kinds = set(map(type, failures))
            kind = kinds.pop() if len(kinds) == 1 else JobFailed
            raise kind("\n".join([f"{len(failures)} of {len(items)} failed:", *map(str, failures)]))
        return [future.result() for future in futures]

    def on_workers(self, tpu: Tpu, work: Callable[[Worker], R]) -> list[R]:
        """`each` for the workers of a TPU, with a failure named for its worker."""

        def named(worker: Worker) -> R:
            try:
                return work(worker)
            except RemoteError as error:
                raise type(error)(f"{tpu.label(worker.index)}: {error}") from None

        return self.each(named, tpu.workers)


def connect(project: str | None, zone: str | None, emit: events.Emit, dry_run: bool) -> Zone:
    """The zone that the flags name, or else gcloud's configuration."""
    program = Gcloud(emit, dry_run)
    zone = zone or program.setting("compute", "zone")
    if not zone:
        raise UserError("no zone is set", hint="give --zone, or run `gcloud config set compute/zone ZONE`")
    region_of(zone)
    project = project or program.setting("core", "project")
    if not project:
        raise UserError("no project is set", hint="give --project, or run `gcloud config set project ID`")
    if not re.fullmatch(r"[a-z0-9][-.:a-z0-9]*", project):
        raise UserError(f"{project!r} cannot be the id of a project")
    return Zone(TpuApi(program, project, zone), emit, dry_run)


def region_of(zone: str) -> str:
    match = re.fullmatch(r"([a-z]+-[a-z]+\d+)-[a-z0-9]+", names.checked(zone, "zone"))
    if match is None:
        raise UserError(
            f"{zone!r} is not a zone", hint="a zone is a region and a letter, as in europe-west4-a"
        )
    return match[1]


def stand_in(name: str, spec: Spec) -> Tpu:
    """What a dry run takes for a TPU that does not exist."""
    count = accelerators.parse(spec.accelerator_type).workers
    return Tpu(name, "", "READY", spec, tuple(Worker(n, f"WORKER_{n}_IP") for n in range(count)))
