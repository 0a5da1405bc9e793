"""Buckets as a local tree, for a program that reads and writes any `gs://` path as it goes.

An object that has been listed is a stand-in of its size, until it is read. What the program writes or deletes reaches
the bucket with the next `sync`: a checkpoint's index after its data, and the `checkpoint` file that names it last.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ferry_cloud.storage import copies, streaming
from ferry_cloud.storage.lease import Lease
from ferry_cloud.storage.store import PARALLEL_TRANSFERS, SCHEME, Bucket, Entry, find
from ferry_convert.locate import BUNDLE_PART
from ferry_core import events, faults, files, stopping
from ferry_core.errors import COPY_OF_BUCKETS, JobFailed, UserError

RELIST_SECONDS = 10.0  # an evaluator waits for another machine's checkpoints
SYNC_SECONDS = 30.0

Stamp = tuple[int, int, int]


class Overlay:
    def __init__(self, cache: Path, emit: events.Emit) -> None:
        self._stack = contextlib.ExitStack()
        self._cache, self._emit = cache, emit
        cache.mkdir(parents=True, exist_ok=True)
        self._root = Path(tempfile.mkdtemp(prefix="script-", dir=cache)) / COPY_OF_BUCKETS
        self._stream = streaming.Stream(self._root.parent, streaming.bound_for(cache))
        self._find = functools.cache(lambda name: find(SCHEME + name)[0])
        self._listed: dict[str, float] = {}  # prefixes, and when
        self._entries: dict[Path, Entry] = {}
        self._stand_ins: set[Path] = set()
        self._stamps: dict[Path, Stamp] = {}  # of each file, when it last matched its object
        self._leases: dict[str, Lease] = {}
        self._worker = self._stack.enter_context(ThreadPoolExecutor(1))
        self._under_way: Future[dict[Path, Stamp | None]] | None = None
        self._then: events.Event | None = None
        self._synced_at = time.monotonic()

    def local(self, urls: Sequence[str], use: str) -> list[str]:
        """`use` is to `list`, `read` (a file, a glob or a checkpoint), `write`, or `change` what is there.

        To `stream` is to read, unless that would overfill the cache. Then each file must be asked for, with `open`.
        """
        paths = [self._root / self._relative(url) for url in urls]
        if len(urls) > 1 and len(folders := {path.parent for path in paths}) == 1:  # one request for them all
            self._list(f"{folders.pop().relative_to(self._root)}/")
        for url in urls:
            self._list(self._relative(url))
        if use == "stream" and self._offer_to_stream(paths):
            return [str(self._stream.root / path.relative_to(self._root)) for path in paths]
        for url, path in zip(urls, paths, strict=True):
            if use != "list":
                self._fetch(url, path, use)
                with contextlib.suppress(FileExistsError, NotADirectoryError):  # a bucket needs no folders
                    path.parent.mkdir(parents=True, exist_ok=True)
        return [f"{path}/" if url.endswith("/") else str(path) for url, path in zip(urls, paths, strict=True)]

    def open(self, path: str) -> str:
        """The file to read in place of one that may be streamed."""
        return str(self._stream.copy_of(Path(path)))

    def _offer_to_stream(self, paths: Sequence[Path]) -> bool:
        named = [each for path in paths for each in ([path] if path.is_file() else self._matching(path))]
        entries = {path: self._entries[path] for path in named if path in self._entries}
        size = sum(each.size for each in entries.values())
        if len(entries) < max(len(set(named)), 2) or size <= self._stream.bound:
            return False
        for path, entry in entries.items():
            self._stream.offer(self._split(path.relative_to(self._root))[0], entry)
        return True

    def _matching(self, pattern: Path) -> list[Path]:
        return (
            [path for path in self._stamps if _matches(path, pattern)] if glob.has_magic(str(pattern)) else []
        )

    def claim(self, url: str) -> Path:
        """Be the only writer of a run's folder from now on."""
        if (name := self._relative(url)) not in self._leases:
            bucket, key = self._split(name)
            lease = Lease(bucket, key)
            self._stack.enter_context(lease.held(self._emit))
            self._leases[name] = lease
        return Path(self.local([url], "list")[0])

    def sync(self, if_due: bool = False, then: events.Event | None = None) -> None:
        """Start an upload in the background, after the last one. `then` is told once it has arrived."""
        if self._under_way and self._under_way.done():
            self._collect()
        if if_due and (self._under_way or time.monotonic() - self._synced_at < SYNC_SECONDS):
            return
        self._collect()
        found = {path: _stamp(path) for path in self._root.rglob("[!.]*") if _is_kept(path)}
        changed = {path: stamp for path, stamp in found.items() if self._stamps.get(path) != stamp}
        states = {path: path.read_bytes() for path in changed if path.name == "checkpoint"}
        gone = [path for path in self._stamps if not path.exists()]
        self._synced_at, self._then = time.monotonic(), then
        send = functools.partial(self._send, changed, states, gone, list(self._leases.values()), {})
        self._under_way = self._worker.submit(faults.retrying, send)

    def close(self) -> None:
        """Upload what remains."""
        try:
            with self._stack, stopping.stop_request():
                self.sync()
                self._collect()
        except (JobFailed, UserError) as failure:
            raise JobFailed(
                f"could not upload the script's files, which {self._root} keeps: {failure}"
            ) from None
        files.remove(self._root.parent)

    def _relative(self, url: str) -> str:
        parts = [part for part in url.removeprefix(SCHEME).split("/") if part not in ("", ".")]
        if ".." in parts or not parts:
            raise UserError("is not of the form gs://BUCKET/PATH", url)
        return "/".join(parts)

    def _split(self, relative: str | Path) -> tuple[Bucket, str]:
        name, _, key = str(relative).partition("/")
        return self._find(name), key

    def _list(self, relative: str) -> None:
        fixed, now = re.split(r"[*?[]", relative)[0], time.monotonic()
        self._listed = {prefix: when for prefix, when in self._listed.items() if now - when < RELIST_SECONDS}
        if any(fixed.startswith(prefix) for prefix in self._listed):
            return
        self._collect()  # or our own uploads would look like another machine's
        bucket, key = self._split(fixed)
        for entry in bucket.entries(key):
            path = self._root / bucket.name / entry.key
            is_ours = path in self._stamps and path not in self._entries
            is_touched = (_stamp(path) if path.exists() else None) != self._stamps.get(path)
            if "/." in f"/{entry.key}" or is_ours or is_touched or self._entries.get(path) == entry:
                continue
            with contextlib.suppress(FileExistsError, NotADirectoryError):  # an object with a folder's name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                path.touch()
                os.truncate(path, entry.size)
                self._entries[path], self._stamps[path] = entry, _stamp(path)
                self._stand_ins.add(path)
        self._listed[fixed if key else f"{bucket.name}/"] = time.monotonic()

    def _fetch(self, url: str, path: Path, use: str) -> None:
        def is_meant(each: Path) -> bool:
            if (
                each.parent == path.parent
                and (part := BUNDLE_PART.fullmatch(each.name))
                and part[1] == path.name
            ):
                return True
            return each == path or (path in each.parents if use == "change" else _matches(each, path))

        if use == "write" and path in self._stamps and path.is_file():
            path.unlink()  # which may be a link to the cache
            self._stand_ins.discard(path)
            return
        candidates = [path] if path.is_file() else self._stand_ins if use != "write" else ()
        wanted = sorted(x for x in candidates if x in self._stand_ins and is_meant(x) and x.exists())
        wanted = [each for each in wanted if _stamp(each) == self._stamps.get(each)]
        if wanted:
            bucket, key = self._split(self._relative(url))
            entries = [self._entries[each] for each in wanted]
            copy = copies.snapshot(bucket, key, entries, "script", self._cache, self._emit)
            top = copy.parents[len(Path(key).parts) - 1]
            for each, entry in zip(wanted, entries, strict=True):
                each.unlink()
                (shutil.copyfile if use == "change" else os.link)(top / entry.key, each)
                self._stamps[each] = _stamp(each)
                self._stand_ins.remove(each)
        elif use == "change" and path.is_file() and path.stat().st_nlink > 1:
            with files.replacing(path) as scratch:
                shutil.copyfile(path, scratch)

    def _collect(self) -> None:
        under_way, self._under_way = self._under_way, None
        for path, stamp in under_way.result().items() if under_way else ():
            self._entries.pop(path, None)
            self._stand_ins.discard(path)
            if stamp:
                self._stamps[path] = stamp
            else:
                del self._stamps[path]
        if under_way and self._then:
            self._emit(self._then)

    def _send(
        self,
        changed: dict[Path, Stamp],
        states: dict[Path, bytes],
        gone: Sequence[Path],
        leases: Sequence[Lease],
        done: dict[Path, Stamp | None],
    ) -> dict[Path, Stamp | None]:
        def send(path: Path) -> None:
            bucket, key = self._split(path.relative_to(self._root))
            if path in states:
                bucket.write(key, states[path])
            elif path in changed:
                bucket.upload(key, path)
            else:
                bucket.delete(key)
            done[path] = changed.get(path)

        for lease in leases:
            lease.confirm()
        rounds = (
            [path for path in changed if path.suffix != ".index" and path not in states],
            [path for path in changed if path.suffix == ".index"],
            list(states),
            [path for path in gone if path.suffix == ".index"],
            gone,
        )
        # A file that has gone meanwhile was replaced by a newer one, which the next upload takes.
        with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool, contextlib.suppress(FileNotFoundError):
            for paths in rounds:
                list(pool.map(send, [path for path in paths if path not in done]))
        return done


def _matches(path: Path, pattern: Path) -> bool:
    return len(path.parts) == len(pattern.parts) and fnmatch.fnmatchcase(str(path), str(pattern))


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


def _is_kept(path: Path) -> bool:
    """All files but those of a save that TensorFlow has not finished."""
    return path.is_file() and not re.search(
        r"_temp_[0-9a-f]{32}/|\.tmp[0-9a-f]{32}$|\.tempstate\d+$", str(path)
    )
