"""`push` files to every worker, and `pull` them from one."""

from __future__ import annotations

import gzip
import os
import posixpath
import shlex
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from ferry_cloud.tpu import archives
from ferry_cloud.tpu.interface import Tpu
from ferry_cloud.tpu.records import Push
from ferry_cloud.tpu.zone import Zone
from ferry_core import files
from ferry_core.errors import JobFailed, UserError


def plan(sources: Sequence[str], to: str) -> Push:
    """A checked `Push` of local paths into the remote folder `to`."""
    paths = [os.path.abspath(os.path.expanduser(source)) for source in sources]
    for path in paths:
        if not os.path.exists(path):
            raise UserError("no such file or folder", path)
        if [os.path.basename(other) for other in paths].count(os.path.basename(path)) > 1:
            raise UserError("two of the files to push have this one's name", path)
    return Push(paths, _remote(to))


def push(zone: Zone, tpus: Sequence[Tpu], what: Push) -> None:
    """Copy files to all workers, and note them for `watch`."""
    zone.retrying(lambda: send(zone, tpus, what))
    for tpu in tpus:
        with zone.records.editing(tpu.name) as record:
            record.move_to(tpu)
            record.pushes = [*(earlier for earlier in record.pushes if earlier != what), what]


def send(zone: Zone, tpus: Sequence[Tpu], what: Push) -> None:
    members = {Path(source).name: Path(source) for source in what.sources}
    folder = shlex.quote(what.to)
    script = f"mkdir -p {folder} && cd {folder} && tar -xzf - --no-same-owner"
    with archives.packed(zone, members) as archive:

        def send_one(tpu: Tpu) -> None:
            archives.upload(zone, tpu, archive, script)
            zone.say(f"{tpu.name}: copied {', '.join(members)} to {what.to}")

        zone.each(send_one, tpus, "copying")


def pull(zone: Zone, tpu: Tpu, worker: int, source: str, to: Path, overwrite: bool) -> None:
    """Copy a remote file or folder into the local folder `to`. It appears there whole or not at all."""
    parent, name = posixpath.split(_remote(source))
    if name in ("", ".", ".."):
        raise UserError(f"{source!r} does not end in the name of a file or folder")
    if worker >= len(tpu.workers):
        raise UserError(f"{tpu.name} has no worker {worker}", hint=f"it has 0 to {len(tpu.workers) - 1}")
    target = to / name
    if os.path.lexists(target) and not overwrite:
        raise UserError("this exists already", target, hint="choose another --to, or give --overwrite")
    # Status 1 from tar only says that a file grew meanwhile, as a running job's log does.
    script = f"cd {shlex.quote(parent)} && {{ tar -czhf - {shlex.quote('./' + name)} || [ $? = 1 ]; }}"
    if zone.dry_run:
        zone.cloud.shell(tpu.name, worker, script, stdout=Path("download.tar.gz"))
        return
    to.mkdir(parents=True, exist_ok=True)
    with files.writing(target), tempfile.TemporaryDirectory(prefix=".ferry-", dir=to) as folder:
        archive, unpacked = Path(folder) / "download.tar.gz", Path(folder) / "unpacked"
        zone.retrying(lambda: zone.cloud.shell(tpu.name, worker, script, stdout=archive))
        _unpack(archive, unpacked)
        if os.path.lexists(target):
            target.rename(Path(folder) / "replaced")
        (unpacked / name).rename(target)
    zone.say(f"{tpu.label(worker)}: copied {source} to {target}")


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as members:
            members.extractall(folder, filter="data")
            with open(os.devnull, "wb") as nowhere:
                shutil.copyfileobj(stream, nowhere)  # gzip checks its sum only at the end
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise JobFailed(f"the download was damaged ({error}), and nothing was kept; try again") from None


def _remote(path: str) -> str:
    """A path that means the same in quotes, where `~` is not expanded and `-` must not look like a flag."""
    path = posixpath.normpath("." + path[1:] if path == "~" or path.startswith("~/") else path)
    return path if path == "." or path.startswith("/") else f"./{path}"
