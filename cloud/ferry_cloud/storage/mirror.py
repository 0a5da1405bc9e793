"""A run in a bucket works in a local folder, which is copied up while the run goes on.

The bucket is the truth: the folder is made anew from it at every start. Only the newest checkpoint has its
contents here. The others are empty stand-ins, which the run lists and prunes as it would real ones; when one
has gone, and its successor is whole in the bucket, it goes there too.
"""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import filelock

from ferry_cloud.storage import copies, staging
from ferry_cloud.storage.lease import Lease, TakenOver
from ferry_cloud.storage.store import Bucket, Entry, find, inside
from ferry_cloud.storage.uploads import PATIENCE_SECONDS, Host, Uploads, owner, seal_of
from ferry_core import checkpoints, events, faults, files, stopping
from ferry_core.errors import COPY_OF_BUCKETS, JobFailed, UserError

SYNC_SECONDS = 30.0
# An object cannot be appended to, and a bucket bills for overwritten ones for days. So a long log goes less often.
_LOG_BYTES_A_SECOND = 50_000
# A resumed run reads these too.
_CONTINUED = ("metrics.jsonl", "valaccs.csv", "best/best.json", f"best/{checkpoints.LEDGER}")


@contextlib.contextmanager
def working_folder(
    url: str, host: Host, cache: Path, emit: events.Emit
) -> Iterator[tuple[Path, events.Emit]]:
    """The local folder of the run at `url`, and the `Emit` through which the run's saves reach the bucket."""
    with contextlib.ExitStack() as stack:
        with host.together():
            bucket, key = find(url)
            if not key:
                raise UserError("is a whole bucket", url, hint=f"give a folder, such as {bucket.url('run1')}")
            home = copies.cache_dir(cache, f"run {host.number} {bucket.url(key)}")
            stack.enter_context(_alone_in(home, url))
            mirror = _Mirror(bucket, key, home, host, emit)
            stack.enter_context(mirror.claimed())
        with host.together():
            mirror.fill()
        try:
            with stopping.on_stop(_stop):  # a training loop takes the signals for itself
                yield mirror.folder, mirror.emit
        except Exception:
            # The first failure is the one to report, and a save from before it should still arrive.
            with contextlib.suppress(JobFailed, UserError), stopping.stop_request():
                mirror.finish()
            raise
        with stopping.stop_request(), host.together():
            mirror.finish()
        files.remove(home)


def _stop() -> None:
    raise JobFailed("stopped; the same command goes on from the last save")


@contextlib.contextmanager
def _alone_in(home: Path, url: str) -> Iterator[None]:
    try:
        lock = filelock.FileLock(home.with_suffix(".lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            "another process is using this run", url, hint="stop it or choose another folder"
        ) from None
    with lock:
        yield


class _Mirror:
    """One upload at a time runs in the background. A run that saves faster than that waits for it."""

    def __init__(self, bucket: Bucket, key: str, home: Path, host: Host, listener: events.Emit) -> None:
        self._bucket, self._key, self._prefix = bucket, key, inside(key)
        self._home, self._host, self._listener = home, host, listener
        self._root, self._outbox = home / COPY_OF_BUCKETS / bucket.name, home / "outbox"
        self.folder = self._root / key
        self._lease, self._uploads = Lease(bucket, key), Uploads(bucket, self._prefix, host)
        self._sealed: set[str] = set()
        self._superseded: set[str] = set()  # pruned here, and still in the bucket
        self._sent: dict[str, tuple[tuple[int, int], float]] = {}  # each small file's stamp, and when it went
        self._worker = ThreadPoolExecutor(1)
        self._under_way: Future[None] | None = None
        self._news: queue.SimpleQueue[events.Event] = queue.SimpleQueue()  # told on the run's own thread
        self._synced_at = -SYNC_SECONDS

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with self._lease.held(self._listener) if self._host.is_first else contextlib.nullcontext():
            if self._host.is_first:
                self._uploads.sweep(self._bucket.entries(self._prefix))
            try:
                yield
            finally:
                self._uploads.abandoned.set()
                self._worker.shutdown()

    def fill(self) -> None:
        """Make the folder enough to resume the run."""
        files.remove(self._home)
        self.folder.mkdir(parents=True)
        checkpoints.mark_private(self.folder)
        entries = self._bucket.entries(self._prefix)
        copies.fetch(self._bucket, self._key, self._needed(entries), self._root, self._listener)
        self._sealed = self._uploads.sealed(entries)
        for checkpoint in self._sealed:
            if not self._listed(checkpoint).exists():
                self._leave_stand_in(checkpoint)
        self._sent = {name: (stamp, time.monotonic()) for name, stamp in self._small_files().items()}

    def emit(self, event: events.Event) -> None:
        if isinstance(event, events.Saved):
            self._collect()
            self._send(event)
            return
        self._listener(event)
        self._report()
        if self._under_way and self._under_way.done():
            self._collect()
        is_due = time.monotonic() - self._synced_at >= SYNC_SECONDS
        if isinstance(event, events.Step) and is_due and self._host.is_first and not self._under_way:
            self._synced_at = time.monotonic()
            self._under_way = self._worker.submit(self._sync_or_warn)

    def finish(self) -> None:
        self._collect()
        if self._host.is_first:
            self._sync()
            self._prune()
            self._report()

    def _needed(self, entries: Sequence[Entry]) -> list[Entry]:
        continued = [entry for entry in entries if entry.key.removeprefix(self._prefix) in _CONTINUED]
        latest = staging.latest_checkpoint(self._bucket, self._key, entries)
        graph = staging.graph_of(latest, entries)
        return list({*continued, *latest, *graph, *staging.side_files(entries, self._key)})

    def _collect(self) -> None:
        """Wait for the upload under way."""
        under_way, self._under_way = self._under_way, None
        while under_way and wait([under_way], timeout=1).not_done:
            self._report()
        self._report()
        if under_way:
            under_way.result()

    def _report(self) -> None:
        while not self._news.empty():
            self._listener(self._news.get())

    def _send(self, saved: events.Saved) -> None:
        checkpoint = Path(saved.path).relative_to(self.folder).as_posix()
        files.remove(self._outbox)
        try:
            # Links, so that pruning cannot take them from under the upload.
            for name in self._parts(checkpoint):
                (self._outbox / name).parent.mkdir(parents=True, exist_ok=True)
                _link(self.folder / name, self._outbox / name)
        except FileNotFoundError:
            return  # TF1's process does not wait for us, and has already pruned it for a newer one
        if not (self._outbox / seal_of(checkpoint)).exists():
            return
        # Only what this save replaced. By the time it has arrived, the run may have pruned more.
        series = {each for each in self._sealed if Path(each).parent == Path(checkpoint).parent}
        pruned = {each for each in series if not self._listed(each).exists()}
        for name in [name for older in series - pruned for name in self._parts(older)]:
            if not name.endswith(".index"):
                files.remove(self.folder / name)
        self._sealed = (self._sealed - pruned) | {checkpoint}
        self._under_way = self._worker.submit(self._upload, saved.step, checkpoint, pruned)

    def _upload(self, step: int, checkpoint: str, pruned: set[str]) -> None:
        url = self._bucket.url(self._prefix + checkpoint)
        done: set[str] = set()

        def send() -> None:
            if self._host.is_first:
                self._lease.confirm()
            # The small files go before the seal, so a whole checkpoint always has its job and its metrics.
            self._uploads.send(checkpoint, self._outbox, done, before_seal=self._sync)

        try:
            faults.retrying(
                send,
                PATIENCE_SECONDS,
                clock=self._uploads.clock,
                warn=lambda error: self._warn(f"{url} is not saved yet, and is tried again: {error}"),
                progress=lambda: len(done),
            )
        except TakenOver:
            raise
        except (JobFailed, UserError) as error:
            copy = (
                f"; until the run is started again, {self.folder} holds it" if self._host.count == 1 else ""
            )
            raise JobFailed(f"could not save {url}: {error}{copy}") from error
        if self._host.is_first:  # only the first host learns when the checkpoint is whole
            self._superseded = (self._superseded | pruned) - {checkpoint}
            self._prune()
            self._news.put(events.Saved(step, url))

    def _prune(self) -> None:
        """What cannot be deleted now is tried again with the next save, and at the end."""
        for old in sorted(self._superseded):
            try:
                self._uploads.discard(old)
            except (JobFailed, UserError) as error:
                self._warn(f"{self._bucket.url(self._prefix + old)} is not deleted yet: {error}")
                return
            self._superseded.remove(old)

    def _warn(self, text: str) -> None:
        self._news.put(events.Note(text, warning=True))

    def _sync_or_warn(self) -> None:
        try:
            self._sync(is_due=lambda size, age: age * _LOG_BYTES_A_SECOND >= size)
        except TakenOver:
            raise
        except (JobFailed, UserError) as error:
            self._warn(f"the metrics will be uploaded later: {error}")

    def _sync(self, is_due: Callable[[int, float], bool] = lambda size, age: True) -> None:
        """Upload what has changed, other than checkpoints."""
        self._lease.confirm()
        for name, stamp in self._small_files().items():
            sent, when = self._sent.get(name, (None, float("-inf")))
            if stamp != sent and is_due(stamp[0], time.monotonic() - when):
                with contextlib.suppress(FileNotFoundError):
                    self._bucket.write(self._prefix + name, (self.folder / name).read_bytes())
                self._sent[name] = stamp, time.monotonic()

    def _small_files(self) -> dict[str, tuple[int, int]]:
        stamps = {}
        for parent, folders, names in os.walk(self.folder):
            folders[:] = filter(_is_small, folders)
            for path in (Path(parent, name) for name in filter(_is_small, names)):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    stamps[path.relative_to(self.folder).as_posix()] = status.st_size, status.st_mtime_ns
        return stamps

    def _parts(self, checkpoint: str) -> list[str]:
        path = self.folder / checkpoint
        found = path.rglob("*") if path.is_dir() else path.parent.glob(f"{path.name}.*")
        names = (each.relative_to(self.folder).as_posix() for each in found if each.is_file())
        return [name for name in names if owner(name) == checkpoint]

    def _listed(self, checkpoint: str) -> Path:
        """The name by which `checkpoints.stored` knows it."""
        return self.folder / (checkpoint if checkpoint.endswith(".orbax") else seal_of(checkpoint))

    def _leave_stand_in(self, checkpoint: str) -> None:
        listed = self._listed(checkpoint)
        listed.parent.mkdir(exist_ok=True)
        if checkpoint.endswith(".orbax"):
            listed.mkdir()
        else:
            listed.touch()


def _is_small(name: str) -> bool:
    return not name.startswith((".", "model.ckpt-"))


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except PermissionError:  # the file system has no hard links
        shutil.copyfile(source, target)
