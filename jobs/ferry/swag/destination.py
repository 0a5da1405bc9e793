"""Where a run's files go.

A bucket can hold no lock, and only TensorFlow talks to it. So a run in a bucket also has a folder in the
cache, where the small files are written before they are copied up.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ferry.backends import Backend
from ferry.backends.cache import cache_folder
from ferry_core import files
from ferry_core.errors import UserError

BUCKET_SCHEMES = ("gs://",)


def is_bucket(output_dir: str) -> bool:
    return output_dir.startswith(BUCKET_SCHEMES)


@dataclass(frozen=True)
class Destination:
    folder: Path
    bucket: str | None = None

    @classmethod
    def named(cls, output_dir: str) -> Destination:
        if is_bucket(output_dir):
            if not files.is_plain(output_dir):
                raise UserError(
                    "TensorFlow would read this name as a glob", output_dir, hint="leave out *?[] and \\"
                )
            bucket = output_dir.rstrip("/")
            return cls(cache_folder("bucket_runs") / hashlib.sha256(bucket.encode()).hexdigest()[:16], bucket)
        if "://" in output_dir:
            raise UserError("is neither a local folder nor gs://", output_dir)
        return cls(Path(output_dir).expanduser())

    def shown(self, path: Path) -> str:
        """Where the user finds a file of `folder`."""
        return f"{self.bucket}/{path.name}" if self.bucket else str(path)

    def copy_up(self, backend: Backend) -> None:
        self._copy(backend, [(str(path), self.shown(path)) for path in self.folder.glob("[!.]*")])

    def copy_down(self, backend: Backend, paths: Iterable[Path]) -> None:
        self._copy(backend, [(self.shown(path), str(path)) for path in paths])

    def _copy(self, backend: Backend, pairs: list[tuple[str, str]]) -> None:
        if self.bucket:
            backend.call(backend.find("swag.trainer:copy_existing"), pairs)
