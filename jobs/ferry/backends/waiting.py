"""Python hears no signal while XLA compiles. So that happens on a thread, which a stop leaves behind."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from ferry_core.errors import JobFailed

QUIET_NODES = 300  # a smaller computation compiles before anyone wonders
_POLL_SECONDS = 0.2

T = TypeVar("T")


class StoppedCompiling(JobFailed):
    def __init__(self) -> None:
        super().__init__("stopped while compiling")


def until(must_stop: Callable[[], bool], work: Callable[[], T]) -> T:
    thread = ThreadPoolExecutor(1)
    done = thread.submit(work)
    try:
        while not wait([done], _POLL_SECONDS).done:
            if must_stop():
                raise StoppedCompiling
    finally:
        thread.shutdown(wait=False)
        if not done.done():  # or Python would wait for it before it ends
            threading._register_atexit(lambda: done.done() or os._exit(1))  # type: ignore[attr-defined]
    return done.result()
