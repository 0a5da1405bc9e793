"""One writer for a run in a bucket, which has no locks.

A writer puts an object of its own under `.writers/`, and then lists that folder. A listing shows every finished
write, so of two who start together at least one sees the other. The holder writes its object again and again;
one that has not been written for a while is a preempted machine's, and is removed. Only the bucket's clock is read.
"""

from __future__ import annotations

import contextlib
import random
import secrets
import socket
import threading
import time
from collections.abc import Iterator

from ferry_cloud.storage.store import Bucket, Entry, inside
from ferry_core import events
from ferry_core.errors import JobFailed, UserError

RENEW_SECONDS = 10.0
EXPIRE_SECONDS = 60.0
FOLDER = ".writers/"


class Lease:
    def __init__(self, bucket: Bucket, run: str) -> None:
        self._bucket, self._url, self._prefix = bucket, bucket.url(run), inside(run) + FOLDER
        self._key = ""

    def confirm(self) -> None:
        """Fail if the run has been taken over, as happens to a machine that was frozen or cut off."""
        self._own_entry()

    @contextlib.contextmanager
    def held(self, emit: events.Emit) -> Iterator[None]:
        self._acquire(emit)
        released = threading.Event()
        renewing = threading.Thread(target=self._renew_until, args=(released,), daemon=True)
        renewing.start()
        try:
            yield
        finally:
            released.set()
            renewing.join()
            with contextlib.suppress(JobFailed, UserError):  # then it expires
                self._bucket.delete(self._key)

    def _acquire(self, emit: events.Emit) -> None:
        first_seen: dict[str, int] = {}
        while rivals := self._try():
            if not first_seen:
                emit(events.Note(f"{self._url} has had a writer within a minute; waiting to see if it lives"))
            for rival in rivals:
                if first_seen.setdefault(rival.key, rival.generation) != rival.generation:
                    machine = rival.key.removeprefix(self._prefix).rpartition("-")[0]
                    hint = "stop it or choose another folder"
                    raise UserError(f"a process on {machine} is using this run", self._url, hint=hint)
            # Unevenly, so that two who met do not meet again.
            time.sleep(RENEW_SECONDS * random.uniform(0.2, 0.4))

    def _try(self) -> list[Entry]:
        """Take the lease, or return the writers that may still be alive."""
        # A new name each time, so that a rival who is also waiting does not take these tries for renewals.
        self._key = f"{self._prefix}{socket.gethostname()}-{secrets.token_hex(8)}"
        self._bucket.write(self._key, b"")
        others = {entry.key: entry for entry in self._bucket.entries(self._prefix)}
        own = others.pop(self._key, None)
        if own is None:
            raise self._lost()
        rivals = [entry for entry in others.values() if own.written - entry.written < EXPIRE_SECONDS]
        for key in [self._key] if rivals else others:
            self._bucket.delete(key)
        return rivals

    def _renew_until(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(JobFailed, UserError):  # the next `confirm` reports what lasts
                self._bucket.write(self._key, b"", only_over=self._own_entry())

    def _own_entry(self) -> Entry:
        for entry in self._bucket.entries(self._key):
            return entry
        raise self._lost()

    def _lost(self) -> TakenOver:
        return TakenOver(f"{self._url}: another process has taken this run over, so this one writes no more")


class TakenOver(JobFailed):
    """Unlike a failed request, this is not worth another try."""
