"""Draws batches while the device works."""

from __future__ import annotations

import collections
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

AHEAD = 2


class Prefetcher:
    def __init__(self, draw: Callable[[], Any]) -> None:
        self._draw, self._thread = draw, ThreadPoolExecutor(1)
        self._coming = collections.deque(self._thread.submit(draw) for _ in range(AHEAD))

    def next(self) -> Any:
        """Raises what the draw raised, as at the end of the data."""
        batch = self._coming.popleft()
        self._coming.append(self._thread.submit(self._draw))
        return batch.result()

    def stop(self) -> None:
        """A draw that is under way ends with its session."""
        for batch in self._coming:
            batch.cancel()
        self._thread.shutdown(wait=False)
