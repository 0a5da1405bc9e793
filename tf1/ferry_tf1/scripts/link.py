"""The script's way to the ferry process, whose `Server` has the methods."""

from __future__ import annotations

import collections
import os
from typing import Any, Callable

from ferry_tf1.scripts import signals


class Link:
    def __init__(self, parent: Any) -> None:
        self._parent, self._process = parent, os.getpid()
        self._closed: collections.deque[int] = collections.deque()

    @property
    def is_usable(self) -> bool:
        """A forked process must leave the pipe alone."""
        return os.getpid() == self._process

    def close_later(self, session: int) -> None:
        """The collector may close a session in the middle of another call."""
        self._closed.append(session)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with signals.held():
                while self._closed:
                    self._parent.close_session(self._closed.popleft())
                return getattr(self._parent, method)(*args)

        setattr(self, method, call)
        return call
