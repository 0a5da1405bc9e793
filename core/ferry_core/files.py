"""Writing that leaves either the old file or the new one, whatever happens midway."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, Iterable, Iterator

from ferry_core.errors import UserError

_POINTER = b"version https://git-lfs"
_MAX_POINTER_BYTES = 1024


def check_not_a_pointer(path: str | os.PathLike[str], head: bytes | None = None) -> None:
    """A clone made without Git LFS has three lines of text for each large file. `head` is the file's start."""
    if head is None:
        with contextlib.suppress(OSError):  # the file's own reader says what is wrong
            is_small = os.path.isfile(path) and os.path.getsize(path) < _MAX_POINTER_BYTES
            head = Path(path).read_bytes() if is_small else None
    if head and len(head) < _MAX_POINTER_BYTES and head.startswith(_POINTER):
        raise UserError("is a Git LFS pointer, not the file itself", path, hint="run `git lfs pull` there")


def check_is_local(path: Path) -> None:
    """`Path("gs://bucket")` is a folder named `gs:`, which nobody means."""
    if "gs:" in path.parts:
        shown = "gs://" + "/".join(path.parts[path.parts.index("gs:") + 1 :])
        raise UserError(
            "only a run's folder can be written to a bucket", shown, hint="write it here, then copy it"
        )


def check_writable(folder: Path) -> Path:
    """Refuse a folder that could not be made or filled, and make nothing. Returns the part of it that exists."""
    check_is_local(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"cannot be written to ({error.strerror})", nearest) from None
    return nearest


def check_not_an_input(output: Path, inputs: Iterable[str | Path]) -> None:
    if output.exists() and any(os.path.exists(each) and output.samefile(each) for each in inputs):
        raise UserError("is both the input and the output", output, hint="choose another output")


def check_utf8_name(path: Path) -> None:
    """TensorFlow and TensorStore take no other path, and would say so only at the first save."""
    try:
        str(path.absolute()).encode()
    except UnicodeEncodeError:
        raise UserError(
            "this folder's name is not UTF-8", path, hint="rename it, or set PYTHONUTF8=1"
        ) from None


def is_plain(name: str) -> bool:
    """TensorFlow reads a path as a glob, and TensorStore takes a backslash for a slash."""
    return not set(name) & set("*?[]\\")


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """The folder's absolute path or, if that is not plain, a link to it that is."""
    if is_plain(str(folder.absolute())):
        yield folder.absolute()
        return
    with tempfile.TemporaryDirectory(
        prefix="ferry-", dir=None if is_plain(tempfile.gettempdir()) else "/tmp"
    ) as links:
        Path(links, "folder").symlink_to(folder.absolute())
        yield Path(links, "folder")


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        with contextlib.suppress(FileNotFoundError):
            path.unlink()


def flush_to_disk(path: Path) -> None:
    for each in [path, *path.rglob("*")] if path.is_dir() else [path]:
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """The system reports a full disk without the file's name. Add it."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch name beside `path`; the file or folder made there becomes `path` on success.

    A folder can take the place only of an absent or empty one. Without `durable` the result survives
    a killed process, but perhaps not a power cut.
    """
    check_is_local(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    remove(scratch)
    try:
        with writing(path):
            yield scratch
            if durable:
                flush_to_disk(scratch)
            os.replace(scratch, path)
    finally:
        remove(scratch)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
