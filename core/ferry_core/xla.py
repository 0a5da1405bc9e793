"""What the trainers and the graph engine ask of XLA on a CPU."""

from __future__ import annotations

import functools
from pathlib import Path


@functools.lru_cache(maxsize=None)
def has_avx512() -> bool:
    """As far as Linux tells."""
    described = Path("/proc/cpuinfo")
    return described.exists() and "avx512f" in described.read_text().split()


def step_options(platform: str) -> dict[str, int]:
    """The `compiler_options` of a training step.

    Not `xla_cpu_copy_insertion_use_region_analysis`: it saves a copy of each weight, but miscompiles nested loops.
    """
    return {"xla_cpu_prefer_vector_width": 512} if platform == "cpu" and has_avx512() else {}
