"""Run the gcloud program, or only print it, and turn what it says on failure into a `CloudError`."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ferry_cloud.tpu import interface
from ferry_core import events, faults
from ferry_core.errors import UserError

READ_SECONDS = 300.0
_SLOTS = threading.BoundedSemaphore(32)  # each gcloud is a Python process of some 100 MB

# The first match wins. Quota, capacity and rate limits share one status, so only the words tell them apart.
_KINDS: list[tuple[str, type[interface.CloudError]]] = [
    (r"IN_USE_ADDRESSES", interface.NoAddresses),
    (r"\bquota\b(?! project)", interface.NoQuota),
    (r'no more capacity|insufficient (reserved )?capacity|"code": 8\b', interface.NoCapacity),
    (r"ALREADY_EXISTS|already exists|HTTPError 409", interface.AlreadyExists),
    (r"NOT_FOUND|not found: 404|was not found", interface.NotFound),
]


@dataclass(frozen=True)
class Planned(events.Event):
    """A shell command that a dry run shows."""

    line: str


@dataclass(frozen=True)
class Finished:
    status: int
    output: str
    errors: str


def classify(message: str) -> interface.CloudError:
    if faults.is_rate_limit(message):  # which Google also calls a quota
        return interface.Busy(message)
    otherwise = interface.Busy if faults.sounds_transient(message) else interface.CloudError
    return next((kind for words, kind in _KINDS if re.search(words, message, re.I)), otherwise)(message)


def complaint(errors: str) -> str:
    """gcloud's own error message, on one line and without the progress lines before it."""
    return " ".join(re.split(r"ERROR: (?:\(gcloud[^)]*\))?", errors)[-1].split())


def execute(
    words: Sequence[str], stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes], timeout: float | None
) -> int:
    """The one place where gcloud is started."""
    program = shutil.which("gcloud")
    if program is None:
        raise UserError(
            "gcloud is not on PATH", hint="install the Google Cloud CLI and run `gcloud auth login`"
        )
    with subprocess.Popen([program, *words], stdin=stdin, stdout=stdout, stderr=stderr) as process:
        try:
            return process.wait(timeout)
        finally:
            process.terminate()  # gcloud passes this on to its ssh, which a kill would leave behind


class Gcloud:
    """In a dry run every command is shown, and only those that read are run."""

    def __init__(self, emit: events.Emit, dry_run: bool) -> None:
        self.dry_run = dry_run
        self._emit = emit

    def setting(self, section: str, name: str) -> str | None:
        """A value of gcloud's active configuration."""
        if value := os.environ.get(f"CLOUDSDK_{section}_{name}".upper()):
            return value
        return self._checked(["config", "get-value", f"{section}/{name}"], READ_SECONDS).strip() or None

    def read(self, words: Sequence[str]) -> Any:
        """The JSON that a command prints. A dry run goes on without it, so that it needs no account."""
        words = [*words, "--format=json"]
        if self.dry_run:
            self._show(words)
        try:
            return json.loads(self._checked(words, READ_SECONDS))
        except json.JSONDecodeError:
            raise interface.CloudError(f"`gcloud {shlex.join(words)}` printed no JSON") from None
        except (interface.CloudError, UserError) as error:
            if not self.dry_run or isinstance(error, interface.NotFound):
                raise
            self._emit(events.Note(f"could not look, so the dry run guesses: {error}", warning=True))
            return None

    def change(self, words: Sequence[str]) -> None:
        if self.dry_run:
            self._show(words)
        else:
            self._checked(words, None)

    def run(
        self, words: Sequence[str], stdin: Path | None, stdout: Path | None, timeout: float | None
    ) -> Finished:
        """Run a command whose exit status is the caller's to judge."""
        if self.dry_run:
            self._show(words, stdin, stdout)
            return Finished(0, "", "")
        return _capture(words, stdin, stdout, timeout)

    def _checked(self, words: Sequence[str], timeout: float | None) -> str:
        try:
            finished = _capture(words, None, None, timeout)
        except interface.Unreachable as error:  # it is the API that is silent, and no worker
            raise interface.Busy(f"gcloud gave {error}") from None
        if finished.status:
            raise classify(complaint(finished.errors) or f"gcloud ended with status {finished.status}")
        return finished.output

    def _show(self, words: Sequence[str], stdin: Path | None = None, stdout: Path | None = None) -> None:
        streams = [
            f" {sign} {shlex.quote(str(path))}" for sign, path in (("<", stdin), (">", stdout)) if path
        ]
        self._emit(Planned(shlex.join(["gcloud", *words]) + "".join(streams)))


def _capture(
    words: Sequence[str], stdin: Path | None, stdout: Path | None, timeout: float | None
) -> Finished:
    # Files, not pipes: an ssh that outlives gcloud would hold a pipe open.
    with (
        _SLOTS,
        open(stdin or os.devnull, "rb") as source,
        open(stdout, "wb") if stdout else tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
    ):
        try:
            status = execute(words, source, output, errors, timeout)
        except subprocess.TimeoutExpired:
            raise interface.Unreachable(f"no answer in {timeout:.0f} s") from None
        return Finished(status, "" if stdout else _text(output), _text(errors))


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
