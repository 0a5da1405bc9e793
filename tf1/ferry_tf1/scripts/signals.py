"""Python runs no signal's handler in the middle of TensorFlow's `Session.run`, and so none in the middle of ferry's."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Any, Iterator

from ferry_core import stopping
from ferry_tf1.scripts.patching import around

_calls: list[None] = []  # that the main thread is in
_pending: list[tuple[Any, int, Any]] = []


class _Waiting:
    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: Any) -> None:
        if _calls:
            _pending.append((self.handler, number, frame))
        else:
            self.handler(number, frame)


def install() -> None:
    @around(signal, "signal")
    def set_handler(original: Any, number: int, handler: Any) -> Any:
        before = original(number, _Waiting(handler) if callable(handler) else handler)
        return getattr(before, "handler", before)

    @around(signal, "getsignal")
    def get_handler(original: Any, number: int) -> Any:
        return getattr(original(number), "handler", original(number))

    for number in stopping.SIGNALS:  # as in a new Python
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


@contextlib.contextmanager
def held() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()
        while _pending and not _calls:
            handler, number, frame = _pending.pop(0)
            handler(number, frame)
