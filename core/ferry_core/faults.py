"""Whether a fault is transient or final, and the back-off with which a transient one is tried again.

This is decided here for every service: the Hub, buckets, credentials, ssh, the TPU API and the TPU itself.
A transient fault that outlasts its retries is a `TransientError`, which exits with status 1 and is never a `UserError`.
"""

from __future__ import annotations

import random
import re
import threading
import time
from typing import Callable, TypeVar

from ferry_core.errors import JobFailed, UserError

T = TypeVar("T")

PATIENCE_SECONDS = 120.0

# Classes go by name: their libraries are optional, and some are renamed from one version to the next.
_BROKEN_CONNECTIONS = {
    *("ConnectionError", "TimeoutError", "HTTPException"),  # Python's, and those of requests and urllib3
    *("Timeout", "ChunkedEncodingError", "ProtocolError", "PoolError", "SSLError"),  # requests, urllib3
    "TransportError",  # httpx, and google-auth when a token server or the metadata server does not answer
}
_MISCONFIGURED = re.compile(r"OfflineModeIsEnabled|UnsupportedProtocol|CERTIFICATE_VERIFY_FAILED")
# gcloud and libtpu give only words.
_RATE_LIMIT = re.compile(r"per minute|RATE_LIMIT_EXCEEDED|rateLimitExceeded", re.I)
_TRANSIENT_WORDS = re.compile(
    r'\b(UNAVAILABLE|ABORTED|DEADLINE_EXCEEDED):|^INTERNAL:|"code": (4|1[034])\b|HTTPError (408|429|5\d\d)'
    r"|ConnectionError|HttpError accessing|TransportError|Max retries exceeded|[Tt]imed out|try again"
    r"|has not finished in"  # gcloud has stopped waiting, and the operation goes on
    r"|already in use|resource busy|libtpu\S* multi-process lockfile"  # another process holds the TPU
)


class TransientError(JobFailed):
    """A failure that may be gone at the next try."""


def is_rate_limit(message: str) -> bool:
    return bool(_RATE_LIMIT.search(message))


def sounds_transient(message: str) -> bool:
    return bool(_TRANSIENT_WORDS.search(message)) and not _MISCONFIGURED.search(message)


def is_transient(error: BaseException | None) -> bool:
    """Libraries wrap what happened, so the first of an error's causes that tells anything decides."""
    if error is None or isinstance(error, (JobFailed, UserError)):
        return isinstance(error, TransientError)
    if _MISCONFIGURED.search(f"{type(error).__name__} {error}"):
        return False
    status = http_status(error)
    if status is not None and status >= 400:
        return status in (408, 429) or status >= 500
    is_broken = any(kind.__name__ in _BROKEN_CONNECTIONS for kind in type(error).__mro__)
    return is_broken or getattr(error, "retryable", False) or is_transient(error.__cause__)


def http_status(error: BaseException) -> int | None:
    holders = (error, getattr(error, "response", None), *error.args)
    found = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status", "code"))
    return next((status for status in found if isinstance(status, int)), None)


class Backoff:
    """Pauses that double. Each is a little uneven, so that a fleet does not retry in step."""

    def __init__(self, first: float = 1.0, longest: float = 30.0) -> None:
        self._first, self._longest, self._next = first, longest, first

    def pause(self) -> float:
        seconds, self._next = self._next, min(2 * self._next, self._longest)
        return seconds * random.uniform(0.8, 1.0)

    def reset(self) -> None:
        self._next = self._first


class Clock:
    """Time, and waits that one thread can end in all."""

    def __init__(self) -> None:
        self.interrupted = threading.Event()

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        if self.interrupted.wait(seconds):
            raise KeyboardInterrupt


def retrying(
    attempt: Callable[[], T],
    seconds: float = PATIENCE_SECONDS,
    *,
    clock: Clock | None = None,
    warn: Callable[[Exception], None] = lambda error: None,
    progress: Callable[[], int] = lambda: 0,
) -> T:
    """Repeat `attempt` through transient faults, until they have lasted `seconds` with no change in `progress`.

    `warn` hears the first fault of each such stretch.
    """
    clock, backoff = clock or Clock(), Backoff()
    reached, deadline = None, 0.0
    while True:
        try:
            return attempt()
        except Exception as error:
            if not is_transient(error):
                raise
            if progress() != reached:
                reached, deadline = progress(), clock.now() + seconds
                backoff.reset()
                warn(error)
            elif clock.now() >= deadline:
                raise
        clock.sleep(backoff.pause())
