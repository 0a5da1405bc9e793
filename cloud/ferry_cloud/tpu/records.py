"""What this machine did to each TPU, kept so that `watch` can do it again to the TPU's replacement."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from ferry_cloud.tpu.interface import Attachment, Spec, Tpu
from ferry_core import files
from ferry_core.errors import UserError

FORMAT = 1


@dataclass(frozen=True)
class Job:
    """A command for every worker of a TPU. Secrets appear here by name only."""

    id: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    forwarded: list[str] = field(default_factory=list)  # variables whose values come from this machine
    secret_files: dict[str, str] = field(default_factory=dict)  # variable -> the local file with its value
    needs: str | None = None  # a HOST:PORT that the worker must be able to reach


@dataclass(frozen=True)
class Push:
    sources: list[str]  # absolute
    to: str


@dataclass
class Record:
    spec: Spec | None = None
    tpu_id: str | None = None  # the TPU on which `setup` and `pushes` were last done
    setup: str | None = None  # the digest of the installed ferry
    pushes: list[Push] = field(default_factory=list)
    job: Job | None = None  # cleared to tell `watch` that the job was ended on purpose

    def move_to(self, tpu: Tpu) -> None:
        """Forget what was done to an earlier TPU of this name, now that the user works on a new one."""
        if self.tpu_id != tpu.id:
            self.tpu_id, self.setup, self.pushes = tpu.id, None, []


class Records:
    """A JSON file for each TPU, in the user's state folder. A dry run writes none."""

    def __init__(self, project: str, zone: str, dry_run: bool) -> None:
        self.folder = Path(platformdirs.user_state_dir("ferry")) / "tpus" / project / zone
        self._dry_run = dry_run

    def read(self, name: str) -> Record:
        path = self.folder / f"{name}.json"
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format") > FORMAT:
                raise UserError("a newer ferry wrote this record", path, hint="upgrade ferry")
            return _record(stored)
        except FileNotFoundError:
            return Record()
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(
                "this record is damaged", path, hint="delete it and repeat setup and push"
            ) from None

    @contextmanager
    def editing(self, name: str) -> Iterator[Record]:
        if self._dry_run:
            yield self.read(name)
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            record = self.read(name)
            yield record
            files.write_json(self.folder / f"{name}.json", {"format": FORMAT, **dataclasses.asdict(record)})

    def forget(self, name: str) -> None:
        if not self._dry_run:
            files.remove(self.folder / f"{name}.json")


def _record(stored: dict[str, Any]) -> Record:
    spec, job = stored["spec"], stored["job"]
    return Record(
        spec=spec and Spec(**{**spec, "disks": tuple(Attachment(**disk) for disk in spec["disks"])}),
        tpu_id=stored["tpu_id"],
        setup=stored["setup"],
        pushes=[Push(**push) for push in stored["pushes"]],
        job=job and Job(**job),
    )
