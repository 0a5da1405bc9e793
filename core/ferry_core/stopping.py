"""Turn Ctrl-C, SIGTERM and a hang-up into a request that a training loop answers by saving."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from typing import Any, Callable, Iterator

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 1.0  # a wrapper such as `timeout` or `uv run` passes on the Ctrl-C that has just reached us

_came_early = threading.Event()


@contextlib.contextmanager
def on_stop(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` at each signal, for a while. A second Ctrl-C does not wait for what the first began."""

    def answer(number: int, is_repeated: bool) -> None:
        if is_repeated:
            raise KeyboardInterrupt
        action()

    with on_signal(answer):
        yield


@contextlib.contextmanager
def on_signal(answer: Callable[[int, bool], None]) -> Iterator[None]:
    """`answer` gets each signal's number, and whether it is a further Ctrl-C."""
    times: list[float] = []

    def handler(number: int, frame: Any) -> None:
        times.append(time.monotonic())
        answer(number, number == signal.SIGINT and times[-1] - times[0] > ECHO_SECONDS)

    in_main = threading.current_thread() is threading.main_thread()  # Python allows no other
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    wanted = [number for number in SIGNALS if in_main and not (under_nohup and number == signal.SIGHUP)]
    before = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextlib.contextmanager
def stop_request() -> Iterator[threading.Event]:
    """An event that the first signal sets."""
    request = threading.Event()
    with on_stop(request.set):
        if _came_early.is_set():
            _came_early.clear()
            request.set()
        yield request


def defer() -> None:
    """Keep any signal for the next `stop_request`. For a child, whose parent decides when it ends."""
    for number in SIGNALS:
        signal.signal(number, lambda *_: _came_early.set())
