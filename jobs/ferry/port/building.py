"""`my_port.py:build`: the user's own function, which returns what `check_port` takes."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ferry_core.errors import UserError

_PARTS = ("model", "function", "loss_fn", "optimizer")


def build(port: str) -> dict[str, Any]:
    """As with `python my_port.py`, the file's folder is on the import path."""
    file, name = (port, "build") if port.endswith(".py") else port.rpartition(":")[::2]
    path = Path(file or port).expanduser()
    spec = importlib.util.spec_from_file_location("_ferry_port", path.resolve()) if path.is_file() else None
    if not (spec and spec.loader):
        raise UserError("is not a Python file", path, hint="name the port as FILE.py:FUNCTION")
    sys.path.insert(0, str(path.resolve().parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"has no function {name}", path)
    built = function()
    if isinstance(built, tuple | list) and len(built) <= len(_PARTS):
        built = dict(zip(_PARTS, built, strict=False))
    if not (isinstance(built, Mapping) and {*_PARTS[:2]} <= built.keys() <= {*_PARTS}):
        raise UserError(f"its {name}() must return (model, function) or ({', '.join(_PARTS)})", path)
    return dict(built)
