"""Inputs in a bucket: which objects a name stands for, and their copy on this machine."""

from __future__ import annotations

import fnmatch
import glob
import posixpath
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ferry_cloud.storage import copies
from ferry_cloud.storage.store import Bucket, Entry, find, inside
from ferry_convert import find_checkpoint, vocabulary
from ferry_convert.locate import BUNDLE_PART
from ferry_convert.orbax import METADATA
from ferry_core import events
from ferry_core.checkpoints import BEST_FOLDER
from ferry_core.errors import UserError

# What readers look for beside a checkpoint: sizes, vocabulary, the run's job and the old trainers' records.
_SIDE_FILE = re.compile(rf"(?!\.|.*/)(.+\.json|counter|checkpoint|(?i:{vocabulary.ANY_FILE.pattern}))")
_MAX_SIDE_BYTES = 16 << 20  # a larger .json is somebody's dataset


def checkpoint(name: str, step: int | None, cache: Path, emit: events.Emit) -> str:
    """A checkpoint's folder, prefix or file. Of a folder only one is copied: that of `step`, or the latest."""
    bucket, key = find(name)
    folder, _, last = key.rpartition("/")
    within = bucket.entries(inside(key))
    if not within and last in ("checkpoint", METADATA):
        return f"{checkpoint(bucket.url(folder), None, cache, emit)}/{last}"
    if not within:
        own = _parts_of(bucket.entries(inside(folder), deep=False), key) or bucket.entries(f"{key}.orbax/")
        cause = "there is no such checkpoint"
    elif any(entry.key == inside(key) + METADATA for entry in within):
        own = within
    else:
        folder = key
        own = latest_checkpoint(bucket, key, within) if step is None else _of_step(within, key, step)
        cause = "holds no checkpoint" + ("" if step is None else f" of step {step}")
    if not own:
        raise UserError(cause, name)
    entries = sorted({*own, *_beside(bucket, folder)}, key=lambda entry: entry.key)
    return str(copies.snapshot(bucket, key, entries, f"checkpoint {step}", cache, emit))


def run(name: str, cache: Path, emit: events.Emit) -> str:
    """Like `checkpoint`, with the graph that goes with it. `name` may also be the graph's file."""
    bucket, key = find(name)
    entries = bucket.entries(inside(key), deep=False)
    folder = key if entries else key.rpartition("/")[0]
    entries = entries or bucket.entries(inside(folder), deep=False)
    named = [entry for entry in entries if entry.key == key]
    own = _parts_of(entries, key) if folder != key else []
    if not any(entry.key.endswith(".index") for entry in own):
        own = latest_checkpoint(bucket, folder, entries) if named or folder == key else []
    if not own:
        raise UserError("there is no such run", name)
    wanted = {*own, *named, *_any_graph(own, entries), *side_files(entries, folder)}
    return str(copies.snapshot(bucket, key, sorted(wanted, key=lambda entry: entry.key), "run", cache, emit))


def graph(prefix: str, cache: Path, emit: events.Emit) -> Path | None:
    """Only the graph of a TF checkpoint, if it has one."""
    bucket, key = find(prefix)
    entries = bucket.entries(inside(key.rpartition("/")[0]), deep=False)
    found = _any_graph(_parts_of(entries, key), entries)
    return copies.snapshot(bucket, found[0].key, found, "graph", cache, emit) if found else None


def _any_graph(parts: Sequence[Entry], entries: Sequence[Entry]) -> list[Entry]:
    """A checkpoint's own, else its folder's latest: many programs write theirs with the first save only."""
    others = sorted(
        (
            entry
            for entry in entries
            if re.fullmatch(r"[^.].*\.meta|graph\.pbtxt", posixpath.basename(entry.key))
        ),
        key=lambda entry: (entry.key.endswith(".meta"), [int(n) for n in re.findall(r"\d+", entry.key)]),
    )
    return graph_of(parts, entries) or others[-1:]


def graph_of(parts: Sequence[Entry], entries: Sequence[Entry]) -> list[Entry]:
    """The `.meta` of the checkpoint with these parts, if it has one."""
    wanted = {part.key.removesuffix(".index") + ".meta" for part in parts}
    return [entry for entry in entries if entry.key in wanted]


def model(name: str, cache: Path, emit: events.Emit) -> str:
    """A model's folder, with its sizes and vocabulary and no weights."""
    bucket, key = find(name)
    if entries := _beside(bucket, key):
        return str(copies.snapshot(bucket, key, entries, "model", cache, emit))
    raise UserError("there is no such model", name)


def dataset(url: str, cache: Path, emit: events.Emit) -> str:
    """A file, a folder or a glob."""
    bucket, key = find(url)
    entries = _exactly(bucket, key) or _visible(bucket.entries(inside(key)), key)
    if not entries and glob.has_magic(key):
        fixed = re.split(r"[*?[]", key)[0]
        entries = [entry for entry in bucket.entries(fixed) if _may_match(entry.key, key)]
    if not entries:
        raise UserError(
            "no object matches" if glob.has_magic(key) else "there is no such file or folder", url
        )
    return str(copies.snapshot(bucket, key, entries, "dataset", cache, emit))


def _exactly(bucket: Bucket, key: str) -> list[Entry]:
    return [entry for entry in bucket.entries(key, deep=False) if entry.key == key]


def _visible(entries: Sequence[Entry], key: str) -> list[Entry]:
    return [entry for entry in entries if "/." not in "/" + entry.key.removeprefix(inside(key))]


def _may_match(key: str, pattern: str) -> bool:
    """True for all that the glob matches, and with `**` for a little more: it is run again on the copy."""
    if "**" in pattern:
        return fnmatch.fnmatchcase(key, pattern.replace("**/", "*") + "*")
    parts, wanted = key.split("/"), pattern.split("/")
    return len(parts) >= len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))


def _beside(bucket: Bucket, folder: str) -> list[Entry]:
    """The side files for a checkpoint in `folder`. Those of `best/` are its run's."""
    parent, _, last = folder.rpartition("/")
    own = side_files(bucket.entries(inside(folder), deep=False), folder)
    return own + (_beside(bucket, parent) if last == BEST_FOLDER else [])


def _of_step(entries: Sequence[Entry], folder: str, step: int) -> list[Entry]:
    """Ours, the old trainers' or jax-nanoGPT's."""
    named = re.compile(rf"({BEST_FOLDER}/)?model(\.ckpt)?-{step}\..+|[^/\d]*{step}/weights\.msgpack")
    return [entry for entry in entries if named.fullmatch(entry.key.removeprefix(inside(folder)))]


def side_files(entries: Sequence[Entry], folder: str) -> list[Entry]:
    return [
        entry
        for entry in entries
        if _SIDE_FILE.fullmatch(entry.key.removeprefix(inside(folder))) and entry.size <= _MAX_SIDE_BYTES
    ]


def latest_checkpoint(bucket: Bucket, folder: str, entries: Sequence[Entry]) -> list[Entry]:
    """The objects of the checkpoint that the same files would stand for in a local folder."""
    keys = {entry.key for entry in entries}
    with tempfile.TemporaryDirectory(prefix="ferry-") as scratch:
        for entry in entries:
            relative = entry.key.removeprefix(inside(folder))
            top = relative.partition("/")[0]
            if relative.count("/") > 1 or (
                top.endswith(".orbax") and f"{inside(folder)}{top}/{METADATA}" not in keys
            ):
                continue
            stand_in = Path(scratch, relative)
            stand_in.parent.mkdir(exist_ok=True)
            if relative == "checkpoint" and entry.size <= _MAX_SIDE_BYTES:
                bucket.download(entry.key, stand_in)
            else:
                stand_in.write_bytes(b"." if entry.size else b"")  # of the others, only emptiness counts
        try:
            found = find_checkpoint(Path(scratch))
        except UserError as error:
            raise UserError(error.cause, bucket.url(folder), hint=error.hint) from None
        return _parts_of(entries, inside(folder) + found.relative_to(scratch).as_posix()) if found else []


def _parts_of(entries: Sequence[Entry], key: str) -> list[Entry]:
    """All the objects of the checkpoint that `key` names, or is a file of."""
    if ".safetensors" in posixpath.basename(key):
        stem = re.sub(r"(-\d+-of-\d+)?\.safetensors.*$", "", key)
        pattern = re.escape(stem) + r"(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    else:
        part = BUNDLE_PART.fullmatch(key)
        pattern = re.escape(part[1] if part else key) + r"(/.+|\.index|\.data-\d{5}-of-\d{5})?"
    return [entry for entry in entries if re.fullmatch(pattern, entry.key)]
