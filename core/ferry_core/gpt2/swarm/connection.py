"""One connection to a member: its calls run one at a time, in order, and each has a deadline."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time
from concurrent.futures import Future
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

from ferry_core.gpt2.swarm.fleet import MemberLost, Remote

T = TypeVar("T")

TRANSFER = "transfer"  # the kind of call that moves tensors
# Over all connections. Each holds a copy of its tensors, so this bounds the coordinator's memory.
TRANSFERS_AT_ONCE = 8
# The first call of any other kind may have to start a process or compile, however short the timeout.
FIRST_CALL_FACTOR, FIRST_CALL_SECONDS = 10, 300.0
STOP_GRACE_SECONDS = 4.0  # a preemption leaves 30 s for the whole save


class _Call(NamedTuple):
    kind: str
    work: Callable[[], Any]
    future: Future[Any]


def first_call_seconds(timeout: float) -> float:
    return max(timeout * FIRST_CALL_FACTOR, FIRST_CALL_SECONDS)


def in_background(work: Callable[..., object], *args: Any) -> threading.Thread:
    """A daemon, because nothing can interrupt a call to a frozen member, and the process must still end."""
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread


class Connection:
    """The first failure cuts a connection for good: `on_cut` hears why, and every call then raises `MemberLost`."""

    remote: Remote

    def __init__(
        self, timeout: float, transfers: threading.Semaphore, on_cut: Callable[[Connection, Exception], None]
    ) -> None:
        self.is_open = True
        self.anchors: dict[int, int] = {}  # by slice, the version of the shared weights that the member holds
        self._timeout, self._transfers, self._on_cut = timeout, transfers, on_cut
        self._calls: collections.deque[_Call] = collections.deque()  # the first is the one under way
        self._changed = threading.Condition()
        self._took: dict[str, float] = {}
        self._began: float | None = None
        self._is_transferring = False
        in_background(self._serve)

    def connect(self, make: Callable[[], Remote]) -> Future[str]:
        """Gives the member's description."""

        def work() -> str:
            self.remote = make()
            if not self.is_open:  # it came too late
                self._close_remote()
            return self.remote.describe()

        return self._queue("connect", work)

    def submit(self, kind: str, work: Callable[[Remote], T]) -> Future[T]:
        return self._queue(kind, lambda: work(self.remote))

    def has_done(self, kind: str) -> bool:
        return kind in self._took

    def enforce_deadline(self, peers: Sequence[Connection], is_stopping: bool) -> None:
        """`peers` are the members that train."""
        with self._changed:
            if self._began is None:
                return
            kind, waited = self._calls[0].kind, time.monotonic() - self._began
        if kind in self._took or kind == TRANSFER:
            allowed = self._timeout + self._took.get(kind, 0.0)
        else:
            allowed = first_call_seconds(self._timeout)
        if waited > allowed:
            self.cut(MemberLost(f"no answer to a {kind} in {waited:.0f} s; see --member_timeout"))
        elif is_stopping and waited > STOP_GRACE_SECONDS + 2 * self._usual_seconds(kind, peers):
            self.cut(MemberLost(f"no answer to a {kind} in {waited:.0f} s, and the run must stop"))

    def _usual_seconds(self, kind: str, peers: Sequence[Connection]) -> float:
        if kind == TRANSFER:
            return self._took.get(kind, 0.0)
        unknown = 0.0 if any(peer._began is None for peer in peers) else math.inf  # an idle one can save
        return min((peer._took[kind] for peer in peers if kind in peer._took), default=unknown)

    def cut(self, error: Exception) -> threading.Thread | None:
        """Returns the thread that says goodbye to the member, unless the connection was cut before."""
        with self._changed:
            if not self.is_open:
                return None
            self.is_open, calls = False, list(self._calls)
            self._calls.clear()
            self._end_call()
            self._changed.notify()
        self._on_cut(self, error)
        for call in calls:
            call.future.set_exception(MemberLost(str(error)))
        return in_background(self._close_remote)

    def _queue(self, kind: str, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            if self.is_open:
                self._calls.append(_Call(kind, work, future))
                self._changed.notify()
            else:
                future.set_exception(MemberLost("the member is gone"))
        return future

    def _serve(self) -> None:
        while self._serve_one():  # a call of its own, so that no tensor is held between calls
            pass

    def _serve_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._calls or not self.is_open)
            if not self.is_open:
                return False
            call = self._calls[0]
        if call.kind == TRANSFER:
            self._transfers.acquire()  # the wait for a turn is not the member's fault, so it is not timed
        with self._changed:
            self._is_transferring = call.kind == TRANSFER
            if not self.is_open:
                self._end_call()
                return False
            began = self._began = time.monotonic()
        try:
            result = call.work()
        except Exception as error:
            self.cut(error)
            return False
        with self._changed:
            if not self.is_open:
                return False
            at_least = self._took.get(TRANSFER, 0.0) if call.kind == TRANSFER else 0.0  # their sizes differ
            self._took[call.kind] = max(time.monotonic() - began, at_least)
            self._calls.popleft()
            self._end_call()
        call.future.set_result(result)
        return True

    def _end_call(self) -> None:
        if self._is_transferring:
            self._transfers.release()
        self._began, self._is_transferring = None, False

    def _close_remote(self) -> None:
        with contextlib.suppress(Exception):  # it is probably dead, or it never connected
            self.remote.close()
