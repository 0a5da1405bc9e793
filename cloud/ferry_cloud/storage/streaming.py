"""A dataset that is too large for the disk. Each file is copied when a reader opens it, and the oldest copies go."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import socket
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import NamedTuple

from ferry_cloud.storage.store import Bucket, Entry
from ferry_core import faults, files
from ferry_core.errors import COPY_OF_BUCKETS, STREAMED, JobFailed, UserError

BOUND_VARIABLE = "FERRY_DATASET_CACHE_GB"
OPENING_SECONDS = (
    5.0  # a copy stays at least so long, for its reader to open it. An open file outlives its name.
)


def bound_for(cache: Path) -> int:
    """In bytes. By default, half of what is free."""
    if (text := os.environ.get(BOUND_VARIABLE)) is None:
        return shutil.disk_usage(cache).free // 2
    try:
        return round(float(text) * 1e9)
    except (ValueError, OverflowError):
        raise UserError(f"{BOUND_VARIABLE} must be a number, not {text!r}") from None


class _Copy(NamedTuple):
    path: Path
    size: int
    asked_at: float


class Stream:
    """Under `root` each file is an empty folder. A glob finds it, and a reader that does not ask for a copy fails."""

    def __init__(self, folder: Path, bound: int) -> None:
        self.root, self.bound = folder / STREAMED / COPY_OF_BUCKETS, bound
        self._folder, self._numbers = folder, itertools.count()
        self._objects: dict[Path, tuple[Bucket, Entry]] = {}
        self._copies: OrderedDict[Path, _Copy] = OrderedDict()

    def offer(self, bucket: Bucket, entry: Entry) -> None:
        path = self.root / bucket.name / entry.key
        path.mkdir(parents=True, exist_ok=True)
        self._objects[path] = bucket, entry

    def copy_of(self, path: Path) -> Path:
        """Any other path than an offered file's stands for itself."""
        if path not in self._objects:
            return path
        bucket, entry = self._objects[path]
        if known := self._copies.pop(path, None):
            copy = known.path
        else:
            self._make_room(entry.size)
            copy = self._folder / f"copy-{next(self._numbers)}" / COPY_OF_BUCKETS / bucket.name / entry.key
            with files.replacing(copy) as scratch:
                faults.retrying(lambda: bucket.download(entry.key, scratch))
        self._copies[path] = _Copy(copy, entry.size, time.monotonic())
        return copy

    def _make_room(self, size: int) -> None:
        held = sum(each.size for each in self._copies.values())
        for path, copy in list(self._copies.items()):
            if held + size <= self.bound or time.monotonic() - copy.asked_at < OPENING_SECONDS:
                return
            files.remove(self._folder / copy.path.relative_to(self._folder).parts[0])
            held -= self._copies.pop(path).size


class Served(contextlib.ExitStack):
    """Paths for a reader in another process. If they are a stream's, it asks for each copy at `address`.

    That is a Unix socket in a private folder, which a process without a network can reach.
    """

    def __init__(self, paths: Sequence[str], copy_of: Callable[[str], str]) -> None:
        super().__init__()
        self.paths, self._copy_of, self.address = paths, copy_of, ""
        self._failure: Exception | None = None
        self._has_ended = False
        if any(f"/{STREAMED}/{COPY_OF_BUCKETS}/" in path for path in paths):
            folder = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # an address must be short
            self.address = f"{folder}/socket"
            listener = self.enter_context(Listener(self.address, "AF_UNIX", backlog=socket.SOMAXCONN))
            thread = threading.Thread(target=self._answer, args=(listener,), daemon=True)
            thread.start()
            self.callback(thread.join)
            self.callback(self._end)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Where a copy has failed, that is the cause of the reader's error."""
        try:
            yield
        except UserError as error:
            raise self._failure or error from None
        if self._failure:  # which a pipeline that ignores errors has swallowed
            raise self._failure

    def _answer(self, listener: Listener) -> None:
        while not self._has_ended:
            with contextlib.suppress(EOFError, ConnectionError), listener.accept() as reader:
                path = os.fsdecode(reader.recv_bytes())
                try:
                    path = self._copy_of(path)
                except (UserError, JobFailed, OSError) as error:
                    self._failure = error
                reader.send_bytes(os.fsencode(path))

    def _end(self) -> None:
        self._has_ended = True
        Client(self.address, "AF_UNIX").close()  # which wakes the thread
