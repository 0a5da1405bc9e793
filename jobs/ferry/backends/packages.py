"""`--with`: a script's packages, in a cached folder that goes before the TF 1.15 runtime's own."""

from __future__ import annotations

import hashlib
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from ferry.backends import tf1_runtime
from ferry.backends.cache import cache_folder
from ferry_core import events, files, textfiles
from ferry_core.errors import UserError

# The runtime has TensorFlow, whichever build of it a script asks for, and these stay as TensorFlow needs them.
_PROVIDED = ("tensorflow", "tensorflow-gpu", "tensorflow-cpu", "tensorflow-estimator", "tensorboard")
_PINNED = ("numpy", "protobuf", "gast", "h5py")


def ensure(wanted: Sequence[str], emit: events.Emit) -> str | None:
    """The folder, installed on first use. Each of `wanted` is a requirement, or a file of them."""
    if not wanted:
        return None
    # The flag is split at commas, which also join the clauses of one requirement.
    words = re.split(r",(?![<>=!~])(?![^[]*\])", ",".join(wanted))
    lists = [Path(word) for word in words if word.endswith((".txt", ".in"))]
    named = [
        str(Path(x).absolute()) if x.startswith(".") or x.endswith(".whl") else x
        for x in words
        if Path(x) not in lists
    ]
    if odd := [word for word in named if word.startswith("-")]:
        raise UserError(f"--with takes packages or a requirements file, not {odd[0]!r}")
    python = tf1_runtime.ensure(emit)
    identity = repr((str(python), sorted(named), [textfiles.read_text(path) for path in lists]))
    folder = cache_folder("layers") / hashlib.sha256(identity.encode()).hexdigest()[:12]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            emit(events.Note(f"Installing {', '.join(words)} in {folder} (once)"))
            _install(python, [*named, *(f"--requirement={path}" for path in lists)], folder)
    return str(folder)


def _install(python: Path, requirements: Sequence[str], folder: Path) -> None:
    import uv

    pins = [x for x in tf1_runtime.lock_file().read_text().splitlines() if x.partition("==")[0] in _PINNED]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        overrides, target = Path(scratch, "overrides.txt"), Path(scratch, "packages")
        # A marker that never holds drops a requirement.
        files.write_text(overrides, "\n".join([*pins, *(f"{x}; python_version < '0'" for x in _PROVIDED)]))
        target.mkdir()
        command = [uv.find_uv_bin(), "pip", "install", "--quiet", f"--python={python}", f"--target={target}"]
        done = subprocess.run(
            [*command, f"--overrides={overrides}", *requirements], capture_output=True, text=True
        )
        if done.returncode:
            raise UserError(
                f"--with: could not install for Python 3.7 ({' '.join(done.stderr.split())[:600]})"
            )
        target.rename(folder)
