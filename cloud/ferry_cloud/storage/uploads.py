"""A run's checkpoints in a bucket, where nothing can be renamed.

One object of each checkpoint is its seal: Orbax's `_METADATA`, or a bundle's `.index`. No reader takes a
checkpoint without it, so it is written last and deleted first. In a pod each host uploads its own shards and
then a receipt, and the first host seals the checkpoint once it has seen every receipt.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from ferry_cloud.storage.store import PARALLEL_TRANSFERS, Bucket, Entry
from ferry_convert.orbax import METADATA
from ferry_core.errors import JobFailed
from ferry_core.faults import Clock

PATIENCE_SECONDS = (
    3600  # for an outage, or the slowest host's upload. A host that dies ends the pod much sooner
)
_POLL_SECONDS = 0.5
_PART = re.compile(r"((?:best/)?model\.ckpt-\d+)(?:(\.orbax)/.+|\.index|\.meta|\.data-\d{5}-of-\d{5})")


class Host(Protocol):
    """This process's place in a pod."""

    @property
    def number(self) -> int: ...

    @property
    def count(self) -> int: ...

    @property
    def is_first(self) -> bool: ...

    def together(self) -> AbstractContextManager[None]:
        """Every host finishes the block before any goes on, and if one fails in it, all do."""


def owner(name: str) -> str | None:
    """The checkpoint that a file of a run belongs to, if any. Both are relative to the run's folder."""
    match = _PART.fullmatch(name)
    return match and match[1] + (match[2] or "")


def seal_of(checkpoint: str) -> str:
    return f"{checkpoint}/{METADATA}" if checkpoint.endswith(".orbax") else f"{checkpoint}.index"


class Uploads:
    def __init__(self, bucket: Bucket, prefix: str, host: Host) -> None:
        self._bucket, self._prefix, self._host = bucket, prefix, host
        self.clock = Clock()
        self.abandoned = self.clock.interrupted

    def sealed(self, entries: Sequence[Entry]) -> set[str]:
        names = {entry.key.removeprefix(self._prefix) for entry in entries}
        return {each for each in filter(None, map(owner, names)) if seal_of(each) in names}

    def sweep(self, entries: Sequence[Entry]) -> None:
        """Delete what killed uploads left behind. Only the holder of the lease may call this."""
        owners = {entry.key: owner(entry.key.removeprefix(self._prefix)) for entry in entries}
        # ferry uploads a graph only just before its seal, so parts beside a `.meta` are another program's.
        whole = {None, *self.sealed(entries), *(owners[key] for key in owners if key.endswith(".meta"))}
        self._each(self._bucket.delete, [key for key in owners if owners[key] not in whole])

    def send(self, checkpoint: str, outbox: Path, done: set[str], before_seal: Callable[[], None]) -> None:
        """Upload this host's files of `checkpoint`, which `outbox` holds under their names in the run.

        `done` collects what is behind it, so that after a failure the same call goes on from there.
        """
        names = [path.relative_to(outbox).as_posix() for path in outbox.rglob("*") if path.is_file()]
        # Every host has Orbax's description of the whole, and its shards lie in folders below that.
        last = [
            name
            for name in names
            if name.rpartition("/")[0] == checkpoint or name in (seal_of(checkpoint), f"{checkpoint}.meta")
        ]

        def upload(name: str) -> None:
            self._bucket.upload(self._prefix + name, outbox / name)
            done.add(name)

        self._each(upload, set(names) - set(last) - done)
        receipts = f"{self._prefix}{checkpoint}/.host-"
        if not self._host.is_first:
            self._bucket.write(f"{receipts}{self._host.number}", b"")
            return
        writers = (
            self._host.count if checkpoint.endswith(".orbax") else 1
        )  # a bundle is the first host's alone
        wanted = {f"{receipts}{number}": number for number in range(1, writers)}
        if wanted.keys() - done:
            self._await(receipts, wanted)
            done.update(wanted)
        self._each(self._bucket.delete, wanted)
        before_seal()
        for name in sorted(last, key=lambda name: name == seal_of(checkpoint)):
            upload(name)

    def discard(self, checkpoint: str) -> None:
        self._bucket.delete(self._prefix + seal_of(checkpoint))
        keys = [entry.key for entry in self._bucket.entries(self._prefix + checkpoint)]
        self._each(
            self._bucket.delete, [key for key in keys if owner(key.removeprefix(self._prefix)) == checkpoint]
        )

    def _await(self, receipts: str, wanted: dict[str, int]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while late := wanted.keys() - {entry.key for entry in self._bucket.entries(receipts)}:
            if self.abandoned.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                raise JobFailed(f"host {wanted[min(late)]} has not uploaded its shards")

    def _each(self, request: Callable[[str], None], names: Iterable[str]) -> None:
        def unless_abandoned(name: str) -> None:
            if self.abandoned.is_set():
                raise JobFailed("the upload was interrupted")
            request(name)

        with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
            list(pool.map(unless_abandoned, names))
