"""Data sets on the Hugging Face Hub, named `hf://datasets/OWNER/NAME[@REVISION][/PATH]`.

Only files of data are fetched. A data set's loading script is never run.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from ferry_core import events, faults
from ferry_core.errors import UserError, some

_URL = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/convert/parquet|[^/]+))?(?:/(.*))?", re.ASCII)
_DATA = re.compile(
    r".*\.((txt|jsonl|ndjson|json|csv|tsv)(\.gz|\.bz2|\.xz)?|tf_?records?(\.gz)?|parquet|npz|bin|tok16)",
    re.IGNORECASE,
)
_ABOUT = re.compile(r"readme|licen[cs]e|requirements|dataset_|state\.json|\.", re.IGNORECASE)
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")
_SPLITS = {"train", "validation", "valid", "val", "dev", "test"}
_CONVERTED = "refs/convert/parquet"  # where the Hub keeps what a data set's script made


@dataclass(frozen=True)
class _Place:
    url: str
    repo: str
    revision: str
    path: str


def is_url(name: str) -> bool:
    return name.startswith("hf://")


def local_names(names: Sequence[str], emit: events.Emit) -> list[str]:
    """`names`, with the files of each data set in the place of its URL, also inside a comma list."""
    local: list[str] = []
    for name in names:
        parts = [part.strip() for part in name.split(",")]
        for part in filter(None, parts) if any(map(is_url, parts)) else [name]:
            local += map(str, _training_files(part, emit)) if is_url(part) else [part]
    return local


def _training_files(url: str, emit: events.Emit) -> list[Path]:
    """Local copies of the files that `url` names. Of a folder that has several splits, those of `train`."""
    place, names = _choose(url, emit)
    training = [name for name in names if "train" in _words(name, place)]
    if training and len(training) < len(names) and not _is_glob(place.path):
        emit(events.Note(f"{url}: reading the train split; left out: {some(sorted({*names} - {*training}))}"))
        names = training
    _check_one_subset(place, names)
    return _fetch(place, names, emit)


def folder(url: str, emit: events.Emit) -> Path:
    """The local copy of the folder, or the one file, that `url` names."""
    place, names = _choose(url, emit)
    if _is_glob(place.path):
        raise UserError("is a glob", url, hint="name a folder or a file")
    paths = _fetch(place, names, emit)
    return paths[0].parents[len(PurePosixPath(names[0]).parts) - 1] / place.path


def _choose(url: str, emit: events.Emit) -> tuple[_Place, list[str]]:
    match = _URL.fullmatch(url)
    if not match:
        raise UserError(
            "does not name a data set", url, hint="write hf://datasets/OWNER/NAME, or OWNER/NAME/PATH"
        )
    place = _Place(url, match[1], unquote(match[2] or "main"), (match[3] or "").strip("/"))
    stored = _listing(place, emit)
    names = _matching(stored or [], place.path)
    if not names and not match[2] and (stored is None or any(name.endswith(".py") for name in stored)):
        converted = replace(place, revision=_CONVERTED)
        if names := _matching(_listing(converted, emit) or [], place.path):
            emit(
                events.Note(f"{url}: reading the Hub's own Parquet copy, since ferry runs no loading script")
            )
            return converted, names
    if stored is None:
        hint = "check the name, the network and HF_HUB_OFFLINE or, for a private one, set HF_TOKEN"
        raise UserError("is not in the Hub's cache, and the Hub lacks it or is out of reach", url, hint=hint)
    if not names:
        raise UserError(f"names no file of text or tokens; the data set has {some(stored, 8) or 'none'}", url)
    return place, names


def _listing(place: _Place, emit: events.Emit) -> list[str] | None:
    """The Hub's list of files or, without the Hub, the cache's. None if neither has the data set."""
    from huggingface_hub import HfApi

    ask = partial(HfApi().dataset_info, place.repo, revision=place.revision, timeout=30)
    cached = _cached_names(place)
    try:
        info = ask() if cached else faults.retrying(ask)
    except Exception as error:  # the transport's own types, which change between the library's versions
        if cached:
            text = f"{place.url}: the Hub gives no list of files, so only those in its cache are read"
            emit(events.Note(text, warning=True))
        elif faults.is_transient(error):
            raise faults.TransientError(f"{place.url}: the Hub does not answer; check the network") from error
        return cached or None
    return sorted(file.rfilename for file in info.siblings or ())


def _cached_names(place: _Place) -> list[str]:
    from huggingface_hub import constants

    stored = Path(constants.HF_HUB_CACHE, "--".join(["datasets", *place.repo.split("/")]))
    named = stored / "refs" / place.revision
    snapshot = stored / "snapshots" / (named.read_text().strip() if named.is_file() else place.revision)
    return sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())


def _is_glob(path: str) -> bool:
    return bool(set(path) & set("*?["))


def _matching(names: list[str], path: str) -> list[str]:
    if path in names:
        return [path]
    data = [name for name in names if _DATA.fullmatch(name) and not _ABOUT.match(PurePosixPath(name).name)]
    return [
        name for name in data if not path or name.startswith(f"{path}/") or fnmatch.fnmatchcase(name, path)
    ]


def _words(name: str, place: _Place) -> list[str]:
    return re.findall(r"[a-z]+", name.removeprefix(f"{place.path}/").lower())


def _check_one_subset(place: _Place, names: list[str]) -> None:
    """Subsets lie in folders of their own, and are often the same text prepared in other ways."""
    folders = sorted({str(PurePosixPath(name).parent) for name in names if _SPLITS & {*_words(name, place)}})
    if len(folders) > 1 and not _is_glob(place.path):
        hint = f"name one, as in hf://datasets/{place.repo}/{folders[0]}, or all with a glob"
        raise UserError(f"has several subsets: {some(folders)}", place.url, hint=hint)


def _fetch(place: _Place, names: list[str], emit: events.Emit) -> list[Path]:
    from ferry_convert import hub  # slow to import, and most data is local

    series = [match.groups() for name in names if (match := _SHARD.match(name))]
    for stem, count in set(series):
        if series.count((stem, count)) < int(count) and place.path not in names and not _is_glob(place.path):
            cause = f"has only {series.count((stem, count))} of the {int(count)} files of {stem}"
            raise UserError(cause, place.url, hint="fetch the others, or name these with a glob")
    return [
        hub.download(place.repo, name, emit, repo_type="dataset", revision=place.revision) for name in names
    ]
