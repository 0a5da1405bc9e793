"""Where this ferry is installed, and how to add to it."""

from __future__ import annotations

import importlib.util
import shlex
import sys
from pathlib import Path

DISTRIBUTION = "tpu-ferry"
# As in pyproject.toml. No index has ferry itself, so a hint names what the extra would bring.
EXTRAS = {"tpu": "jax[tpu]", "cuda": "jax[cuda13]", "swarm": "ray>=2.52", "gcs": "google-cloud-storage>=3"}


def package_folder(name: str) -> Path:
    """Where one of ferry's packages is installed. It is not imported."""
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def install_hint(extra: str) -> str:
    """A command that works in any folder and any environment: ferry always has uv, and may lack pip."""
    return f"{shlex.quote(sys.executable)} -m uv pip install {shlex.quote(EXTRAS[extra])}"
