"""Find the train, val and test questions in a file or a folder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ferry_core import events
from ferry_core.errors import UserError
from ferry_core.swag.features import UNLABELLED
from ferry_core.swag.job import Data
from ferry_core.swag.plan import PREDICTIONS_FILE
from ferry_core.textfiles import STDIN
from ferry_tokenize.swag_rows import SPLITS, Question, to_question
from ferry_tokenize.swag_tables import read_rows

MAX_QUESTIONS = 2_000_000  # in one file; all of SWAG has 113,557
_DATA_FILE = re.compile(r"[^.~].*\.((csv|tsv|jsonl|ndjson|json)(\.gz|\.bz2|\.xz)?|parquet)", re.IGNORECASE)
_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})\b")
_HUB_FOLDERS = ("regular", "data")  # where the Hub's copies of SWAG and HellaSwag keep their files
_FLAGS = {"train": "--do_train", "val": "--predict_val", "test": "--predict_test"}

Lines = list[tuple[Path, int, Question]]


def read_splits(
    data: Data, needed: Sequence[str], optional: Sequence[str] = (), emit: events.Emit = events.ignore
) -> dict[str, list[Question]]:
    """The questions of each `needed` split, and of each `optional` one that is there."""
    if "://" in data.input_data:
        raise UserError("is not on this machine", data.input_data, hint="copy it to a local folder first")
    source = Path(data.input_data).expanduser()
    wanted = [*needed, *optional]
    paths = _data_files(source)
    if len(paths) == 1 and not (source.is_dir() and _split_in_name(paths[0])):
        found = _from_file(paths[0], data, needed)
    else:
        found = _from_named_files(paths, data, wanted, emit)
    for split in needed:
        if split not in found:
            there = "" if source.is_dir() or not found else f", only {' and '.join(found)}"
            raise UserError(
                f"holds no {split} questions{there}",
                source,
                hint=f"drop {_FLAGS[split]}, or give a folder with {split}.csv or {split}.jsonl",
            )
    return {split: _checked(split, found[split]) for split in wanted if split in found}


def _data_files(source: Path) -> list[Path]:
    if source.is_dir():
        folders = [_files_in(folder) for folder in (source, *(source / name for name in _HUB_FOLDERS))]
        return next((paths for paths in folders if any(map(_split_in_name, paths))), folders[0])
    if str(source) == STDIN or (source.exists() and not source.is_file()):
        raise UserError("is a pipe or a device", source, hint="give a file or a folder")
    return [source]


def _files_in(folder: Path) -> list[Path]:
    """The folder may be the run's too. Parquet is read only for a split that no other file holds."""
    paths = sorted(path for path in folder.glob("*") if _DATA_FILE.fullmatch(path.name) and path.is_file())
    texts = [path for path in paths if path.suffix.lower() != ".parquet" and path.name != PREDICTIONS_FILE]
    covered = {_split_in_name(path) for path in texts} | ({None} if texts else set())
    return texts + [
        path for path in paths if path.suffix.lower() == ".parquet" and _split_in_name(path) not in covered
    ]


def _from_file(path: Path, data: Data, needed: Sequence[str]) -> dict[str, Lines]:
    """A row's own `split` decides, then the file's name, then the one thing that was asked for."""
    lines = _read(path, data)
    unlabelled = all(question.label == UNLABELLED for *_, question in lines)
    default = _split_in_name(path) or (needed[0] if len(needed) == 1 else "test" if unlabelled else None)
    others_say = any(question.split for *_, question in lines)
    found: dict[str, Lines] = {}
    for _, number, question in lines:
        if others_say and not question.split:
            raise UserError("has no split, though other rows have", path, number)
        split = question.split or default
        if split is None:
            hint = "put train, val or test in its name, or give a folder of such files"
            raise UserError("does not say which split it holds", path, hint=hint)
        found.setdefault(split, []).append((path, number, question))
    return found


def _from_named_files(
    paths: Sequence[Path], data: Data, wanted: Sequence[str], emit: events.Emit
) -> dict[str, Lines]:
    """A file's name decides, unless its rows name several splits."""
    found: dict[str, Lines] = {}
    for split in wanted:
        named = [path for path in paths if _split_in_name(path) == split]
        # SWAG's own folder has both layouts of the same questions.
        regular = [path for path in named if "full" not in _words(path)] or named
        if not _are_shards(regular) and len(regular) > 1:
            cause = f"has more than one {split} file: {', '.join(path.name for path in regular)}"
            raise UserError(cause, regular[0].parent, hint="move all but one away")
        if len(named) > len(regular):
            emit(events.Note(f"{split}: reading {regular[0].name}, not its _full layout"))
        for path in regular:
            lines = _read(path, data)
            if len({question.split for *_, question in lines}) > 1:
                lines = [line for line in lines if line[-1].split == split]
            if lines:
                found.setdefault(split, []).extend(lines)
    return found


def _are_shards(paths: Sequence[Path]) -> bool:
    """Whether these are all the parts of one table. Some of them are refused."""
    series = {match.groups() if (match := _SHARD.match(path.name)) else None for path in paths}
    if len(series) != 1 or not (first := series.pop()):
        return False
    if len(paths) < int(first[1]):
        cause = f"has only {len(paths)} of the {int(first[1])} files of {first[0]}"
        raise UserError(cause, paths[0].parent, hint="copy the others")
    return len(paths) == int(first[1])


def _words(path: Path) -> list[str]:
    return re.findall(r"[a-z]+", path.name.casefold())


def _split_in_name(path: Path) -> str | None:
    splits = {SPLITS[word] for word in _words(path) if word in SPLITS}
    return splits.pop() if len(splits) == 1 else None


def _read(path: Path, data: Data) -> Lines:
    lines: Lines = []
    for count, (number, row) in enumerate(read_rows(path, data.encoding), 1):
        if count > MAX_QUESTIONS:
            raise UserError(f"has more than the limit of {MAX_QUESTIONS:,} questions", path)
        try:
            question = to_question(row, data.num_labels)
        except UserError as error:
            raise UserError(error.cause, path, number, error.hint) from None
        if question:
            lines.append((path, number, question))
    if not lines:
        raise UserError("holds no questions", path)
    return lines


def _checked(split: str, lines: Lines) -> list[Question]:
    """Only a test set may lack labels, and then it lacks them all."""
    unlabelled = [(path, number) for path, number, question in lines if question.label == UNLABELLED]
    if unlabelled and split != "test":
        raise UserError(f"has no label, which every {split} question needs", *unlabelled[0])
    if 0 < len(unlabelled) < len(lines):
        raise UserError("has no label, though other rows have", *unlabelled[0])
    return [question for *_, question in lines]
