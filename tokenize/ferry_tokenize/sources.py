"""Which files a dataset's name stands for, in what order, and what each holds."""

from __future__ import annotations

import collections
import contextlib
import enum
import glob
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ferry_core import events, files, textfiles, tokens
from ferry_core.errors import UserError, as_given
from ferry_tokenize import csv_texts, tfrecords
from ferry_tokenize.options import Mode


class Kind(enum.Enum):
    TEXT = "text"
    JSONL = "jsonl"
    PARQUET = "parquet"
    CSV = "csv"
    TOKENS = "token"


@dataclass(frozen=True)
class Source:
    path: str  # `-` is standard input
    kind: Kind
    alone: bool = False  # the dataset is this one file, rather than a folder, glob or list

    @property
    def size(self) -> int | None:
        """None for a pipe, which can be read only once."""
        return (
            os.path.getsize(self.path) if self.path != textfiles.STDIN and os.path.isfile(self.path) else None
        )


def find(names: Sequence[str], mode: Mode, outputs: Iterable[Path] = ()) -> list[Source]:
    """Lists keep their order; folders and globs are sorted, and their hidden files are left out."""
    paths = [path for name in names for path in _expand(name)]
    for output in outputs:
        paths = _without_earlier_output(paths, names, output, mode)
    if all(path != textfiles.STDIN and os.path.isfile(path) and not os.path.getsize(path) for path in paths):
        raise UserError("is empty", ", ".join(names))
    for path in paths:
        files.check_not_a_pointer(path)
    alone = len(paths) == 1 and os.path.expanduser(names[0]) == paths[0]
    return [Source(path, _kind(path, mode), alone) for path in paths]


def _without_earlier_output(paths: list[str], names: Sequence[str], output: Path, mode: Mode) -> list[str]:
    """A folder or glob may hold what the same command wrote before. Any other match is an input, and is refused."""
    others = [path for path in paths if not output.exists() or Path(path).resolve() != output.resolve()]
    named = [os.path.expanduser(part.strip()) for name in names for part in (name, *name.split(","))]
    is_tokens = _kind(str(output), Mode(format="text")) == Kind.TOKENS
    is_alike = not others or any((_kind(path, mode) == Kind.TOKENS) == is_tokens for path in others)
    if others != paths:
        files.check_not_an_input(output, paths if is_alike or _is_another_programs(output) else named)
    return others


def _is_another_programs(path: Path) -> bool:
    if path.suffix.lower() != ".npz":
        return False
    with tokens.open_archive(path) as archive:
        return tokens.describe(archive) is None


def doubts(sources: Sequence[Source], mode: Mode) -> Iterator[events.Note]:
    """Warnings about a dataset that can be read, but perhaps not as it was meant."""
    counts = collections.Counter(source.kind.value for source in sources)
    if len(counts) > 1:  # a text beside its own tokens, or documents beside a README
        kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
        yield events.Note(f"the dataset mixes kinds of file ({kinds}); a glob would choose one", warning=True)
    for source in (source for source in sources if source.kind == Kind.CSV and source.size):
        header = csv_texts.header_of(source.path, mode)
        column = header.column(mode.field, source.path)
        is_guess = len(header.named) > 1 and not header.has(mode.field)
        text = (
            f"{as_given(source.path)}: reading the column {column[:40]!r}, whose header is line {header.line}"
        )
        yield events.Note(f"{text}; --field=NAME chooses another" if is_guess else text, warning=is_guess)
    texts = [source.path for source in sources if source.kind == Kind.TEXT and mode.format == "auto"]
    if table := next((path for path in texts if textfiles.suffix(path) == ".csv"), None):
        cause = f"{as_given(table)} is read as plain text, header and quotation marks included"
        way = "`ferry tokenize --format=csv` reads each row as a text, as gpt-2-simple did"
        yield events.Note(f"{cause}; {way}", warning=True)
    if path := next(filter(_is_named_json, texts), None):
        cause = f"{as_given(path)} is read as plain text, since its first line is not an object with {mode.field!r}"
        yield events.Note(cause, warning=True)


def holds_both_splits(sources: Sequence[Source]) -> bool:
    """Whether they include the two files that `--val_fraction` writes: train and val, or X and X.val."""
    stems = {Path(source.path).stem for source in sources if source.kind == Kind.TOKENS}
    return {"train", "val"} <= stems or any(f"{stem}.val" in stems for stem in stems)


def total_size(sources: Iterable[Source]) -> int | None:
    sizes = [source.size for source in sources]
    return None if None in sizes else sum(filter(None, sizes))


@contextlib.contextmanager
def rereadable(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """The same sources, with each pipe copied to a temporary file."""
    with tempfile.TemporaryDirectory(prefix="ferry-") as folder:
        yield [
            _copy(source, Path(folder, f"piped input {number}")) if source.size is None else source
            for number, source in enumerate(sources, 1)
        ]


def _copy(source: Source, path: Path) -> Source:
    with files.writing(path), open(path, "wb") as copy:
        if source.path == textfiles.STDIN:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        else:
            with open(source.path, "rb") as pipe:
                shutil.copyfileobj(pipe, copy)
    return replace(source, path=str(path))


def _expand(name: str) -> list[str]:
    """A name that exists is taken as it is, even with commas or brackets in it."""
    path = os.path.expanduser(name)
    if name == textfiles.STDIN:
        return [name]
    if os.path.isdir(path):
        return _some(_files_under(path), name)
    if os.path.exists(path):
        return [path]
    if parts := [part.strip() for part in name.split(",") if part.strip() and "," in name]:
        return [found for part in parts for found in _expand(part)]
    if "://" in name:
        raise UserError("is not on this machine", name, hint="copy it here first")
    matches = sorted(glob.glob(path, recursive=True))
    if not matches:
        raise UserError(
            "no file matches" if glob.has_magic(name) else "there is no such file or folder", name or "''"
        )
    found = (file for match in matches for file in (_files_under(match) if os.path.isdir(match) else [match]))
    return _some(list(dict.fromkeys(found)), name)  # `**` matches a folder and its files as well


def _some(paths: list[str], name: str) -> list[str]:
    if not paths:
        raise UserError("holds no files", name)
    return paths


def _files_under(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise UserError(f"cannot be read: {error.strerror}", error.filename)

    paths = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = filter(_is_visible, folders)
        paths += [os.path.join(parent, name) for name in names if _is_visible(name)]
    return sorted(paths)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in ("__macosx", "thumbs.db", "desktop.ini")


def _kind(path: str, mode: Mode) -> Kind:
    name = path.lower()
    if name.endswith(tokens.SUFFIXES) or tfrecords.is_named_so(name):
        return Kind.TOKENS
    if mode.format != "auto":
        return Kind(mode.format)
    if name.endswith((".parquet", ".pq")):
        return Kind.PARQUET
    if textfiles.suffix(path) in (".jsonl", ".ndjson"):
        return Kind.JSONL
    return Kind.JSONL if _is_named_json(path) and _starts_as_jsonl(path, mode) else Kind.TEXT


def _is_named_json(path: str) -> bool:
    return textfiles.suffix(path) == ".json"


def _starts_as_jsonl(path: str, mode: Mode) -> bool:
    """Some collections, such as C4, call their JSONL files `.json`."""
    try:
        first = itertools.islice(textfiles.json_lines(path, mode.encoding), 1)
        return any(mode.field in record for _, record in first)
    except UserError:
        return False
