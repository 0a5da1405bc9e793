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
_PROVIDED = (
    "tensorflow",
    "tensorflow-gpu",
    "tensorflow-cpu",
    "tensorflow-estimator",
    "tensorboard",
    "horovod",
)
_PINNED = ("numpy", "protobuf", "gast", "h5py")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_OTHER_LISTS = (".yml", ".yaml", ".toml", ".cfg", ".lock", ".json", ".py")
_LOOKS_LIKE_A_FILE = re.compile(r"[^:@=<>]*([/\\][^:@]*|\.(txt|in|pip|ya?ml|toml|cfg|lock))(?<!ruamel\.yaml)")
MOST_VANISHED = 10


def ensure(wanted: Sequence[str], as_of: str | None, emit: events.Emit) -> str | None:
    """The folder, installed on first use. Each of `wanted` is a requirement, or a file of them."""
    if not wanted:
        return None
    # The flag is split at commas, which also join the clauses of one requirement.
    words = re.split(r",(?![<>=!~])(?![^[]*\])", ",".join(wanted))
    if odd := [word for word in words if word.startswith("-")]:
        raise UserError(f"--with takes packages or a requirements file, not {odd[0]!r}")
    lists = {word: _read_list(Path(word)) for word in words if _is_list(word)}
    named = [str(Path(x).absolute()) if _is_local_package(x) else x for x in words if x not in lists]
    python = tf1_runtime.ensure(emit)
    identity = repr((str(python), sorted(named), list(lists.values()), *filter(None, [as_of])))
    folder = cache_folder("layers") / hashlib.sha256(identity.encode()).hexdigest()[:12]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            emit(events.Note(f"Installing {', '.join(words)} in {folder} (once)"))
            _install(python, [*named, *(f"--requirement={path}" for path in lists)], as_of, folder, emit)
    return str(folder)


def _is_local_package(word: str) -> bool:
    return (word.endswith(_ARCHIVES) and "://" not in word) or (
        word.startswith((".", "/")) and Path(word).is_dir()
    )


def _is_list(word: str) -> bool:
    """Anyone can publish a package under a file's name, so no word that is or looks like a file goes to an index."""
    return not _is_local_package(word) and (Path(word).is_file() or bool(_LOOKS_LIKE_A_FILE.fullmatch(word)))


def _read_list(path: Path) -> str:
    hint = "name its packages, as in --with=keras==2.3.1,tqdm"
    if path.suffix in _OTHER_LISTS or path.name.startswith("Pipfile"):
        raise UserError("is no requirements file of pip's", path, hint=hint)
    try:
        return textfiles.read_text(path)
    except UserError as error:
        raise UserError(
            error.cause, path, hint=f"save it as UTF-8, or {hint}" if path.exists() else None
        ) from None


def _install(
    python: Path, requirements: Sequence[str], as_of: str | None, folder: Path, emit: events.Emit
) -> None:
    import uv

    pins = [x for x in tf1_runtime.lock_file().read_text().splitlines() if x.partition("==")[0] in _PINNED]
    dropped = [*_PROVIDED, *(_PINNED if as_of else ())]  # the pins may be younger than that day
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        overrides, target = Path(scratch, "overrides.txt"), Path(scratch, "packages")
        target.mkdir()
        command = [uv.find_uv_bin(), "pip", "install", "--quiet", f"--python={python}", f"--target={target}"]
        command += [
            f"--overrides={overrides}",
            *([f"--exclude-newer={as_of}"] if as_of else []),
            *requirements,
        ]
        for _ in range(MOST_VANISHED + 1):
            # A marker that never holds drops a requirement.
            lines = [*(() if as_of else pins), *(f"{name}; python_version < '0'" for name in dropped)]
            files.write_text(overrides, "\n".join(lines))
            done = subprocess.run(command, capture_output=True, text=True)
            if not done.returncode:
                target.rename(folder)
                return
            said = " ".join(done.stderr.split())
            if (vanished := _vanished(said)) is None or vanished in dropped:
                break
            emit(
                events.Note(f"{vanished} is no longer to be had, so the packages go without it", warning=True)
            )
            dropped.append(vanished)
    raise UserError(f"--with: could not install for Python 3.7 ({said[:600]})")


def _vanished(said: str) -> str | None:
    """The package of which the index has no version, if another package is what needs it."""
    found = re.search(
        r"there are no versions of ([\w.-]+) |([\w.-]+) was not found in the package registry", said
    )
    name = found and (found[1] or found[2])
    return name if name and re.search(rf"depends? on {re.escape(name)}\b", said) else None
