"""Settings of glibc's allocator for ferry's own processes. Other C libraries ignore them."""

from __future__ import annotations

import ctypes
import os
import sys

_TUNABLES = "GLIBC_TUNABLES"
_HUGE_PAGES = "glibc.malloc.hugetlb"
_M_ARENA_MAX = -8


def huge_pages() -> dict[str, str]:
    """What a process's environment needs for them, unless this one's has decided already. glibc reads it once.

    XLA and TensorFlow map their scratch memory anew in every step, and in small pages that is a sixth of a step.
    """
    given = os.environ.get(_TUNABLES, "")
    if sys.platform != "linux" or _HUGE_PAGES in given:
        return {}
    return {_TUNABLES: f"{given}:{_HUGE_PAGES}=1".lstrip(":")}


def share_one_arena() -> None:
    """Call this before starting many threads, or each keeps what it frees in an arena of its own."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_ARENA_MAX, 1)
