"""What the trainers and the graph engine ask of XLA on a CPU. docs/performance.md gives each one's gain."""

from __future__ import annotations

import functools
from pathlib import Path


@functools.lru_cache(maxsize=None)
def has_avx512() -> bool:
    """As far as Linux tells."""
    described = Path("/proc/cpuinfo")
    return described.exists() and "avx512f" in described.read_text().split()


def step_options(platform: str) -> dict[str, bool | int]:
    """The `compiler_options` of a step that updates its state in place."""
    if platform != "cpu":
        return {}
    # Without this analysis, XLA copies each weight that it both reads and updates.
    options: dict[str, bool | int] = {"xla_cpu_copy_insertion_use_region_analysis": True}
    if has_avx512():
        options["xla_cpu_prefer_vector_width"] = 512
    return options
