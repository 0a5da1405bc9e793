"""Where ferry keeps what it can make again."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_folder(purpose: str) -> Path:
    """A folder under `FERRY_CACHE`, or else under the user's cache. It is not created."""
    return Path(os.environ.get("FERRY_CACHE") or platformdirs.user_cache_dir("ferry")).absolute() / purpose
