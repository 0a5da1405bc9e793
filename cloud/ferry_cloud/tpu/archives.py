"""Files travel to a worker as one gzipped tar on ssh's standard input.

Unlike scp, that keeps odd file names and secrets out of command lines, and a cut stream fails gzip's check.
"""

from __future__ import annotations

import io
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ferry_cloud.tpu.interface import RemoteError, Tpu, Worker
from ferry_cloud.tpu.zone import Zone
from ferry_core import files

ATTEMPTS = 3


def upload(zone: Zone, tpu: Tpu, archive: Path, script: str, timeout: float | None = None) -> None:
    """Run a script that unpacks `archive` on every worker."""

    def upload_one(worker: Worker) -> None:
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                zone.cloud.shell(tpu.name, worker.index, script, stdin=archive, timeout=timeout)
                return
            except RemoteError as error:
                # After a dropped connection, gcloud's own second attempt finds the input partly used.
                if not attempts_left or "gzip: stdin" not in str(error):
                    raise

    zone.on_workers(tpu, upload_one)


@contextmanager
def packed(zone: Zone, members: Mapping[str, Path | bytes]) -> Iterator[Path]:
    """A temporary archive. Members given as bytes are readable only by their owner."""
    if zone.dry_run:
        zone.plan(f"# upload.tar.gz holds {', '.join(map(repr, members))}")
        yield Path("upload.tar.gz")
        return
    with tempfile.TemporaryDirectory(prefix="ferry-") as folder:
        path = Path(folder) / "upload.tar.gz"
        # Links are followed: their targets, such as the blobs of a Hub cache, are not on the worker.
        with files.writing(path), tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive:
            for name, content in members.items():
                if isinstance(content, Path):
                    archive.add(content, name)
                else:
                    entry = tarfile.TarInfo(name)
                    entry.size, entry.mode = len(content), 0o600
                    archive.addfile(entry, io.BytesIO(content))
        yield path
