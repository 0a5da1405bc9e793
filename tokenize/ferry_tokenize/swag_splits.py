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
_DATA_FILE = re.compile(r"[^.~].*\.(csv|tsv|jsonl|ndjson|json)(\.gz)?", re.IGNORECASE)
_FLAGS = {"train": "--do_train", "val": "--predict_val", "test": "--predict_test"}

Lines = list[tuple[int, Question]]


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
    return {split: _checked(split, *found[split]) for split in wanted if split in found}


def _data_files(source: Path) -> list[Path]:
    if source.is_dir():
        found = (path for path in source.iterdir() if _DATA_FILE.fullmatch(path.name) and path.is_file())
        return sorted(
            path for path in found if path.name != PREDICTIONS_FILE
        )  # the folder may be the run's too
    if str(source) == STDIN or (source.exists() and not source.is_file()):
        raise UserError("is a pipe or a device", source, hint="give a file or a folder")
    return [source]


def _from_file(path: Path, data: Data, needed: Sequence[str]) -> dict[str, tuple[Path, Lines]]:
    """A row's own `split` decides, then the file's name, then the one thing that was asked for."""
    lines = _read(path, data)
    unlabelled = all(question.label == UNLABELLED for _, question in lines)
    default = _split_in_name(path) or (needed[0] if len(needed) == 1 else "test" if unlabelled else None)
    others_say = any(question.split for _, question in lines)
    found: dict[str, tuple[Path, Lines]] = {}
    for number, question in lines:
        if others_say and not question.split:
            raise UserError("has no split, though other rows have", path, number)
        split = question.split or default
        if split is None:
            hint = "put train, val or test in its name, or give a folder of such files"
            raise UserError("does not say which split it holds", path, hint=hint)
        found.setdefault(split, (path, []))[1].append((number, question))
    return found


def _from_named_files(
    paths: Sequence[Path], data: Data, wanted: Sequence[str], emit: events.Emit
) -> dict[str, tuple[Path, Lines]]:
    """A file's name decides, unless its rows name several splits."""
    found = {}
    for split in wanted:
        named = [path for path in paths if _split_in_name(path) == split]
        # SWAG's own folder has both layouts of the same questions.
        regular = [path for path in named if "full" not in _words(path)] or named
        if len(regular) > 1:
            cause = f"has more than one {split} file: {', '.join(path.name for path in regular)}"
            raise UserError(cause, regular[0].parent, hint="move all but one away")
        if len(named) > 1:
            emit(events.Note(f"{split}: reading {regular[0].name}, not its _full layout"))
        for path in regular:
            lines = _read(path, data)
            if len({question.split for _, question in lines}) > 1:
                lines = [(number, question) for number, question in lines if question.split == split]
            if lines:
                found[split] = (path, lines)
    return found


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
            lines.append((number, question))
    if not lines:
        raise UserError("holds no questions", path)
    return lines


def _checked(split: str, path: Path, lines: Lines) -> list[Question]:
    """Only a test set may lack labels, and then it lacks them all."""
    unlabelled = [number for number, question in lines if question.label == UNLABELLED]
    if unlabelled and split != "test":
        raise UserError(f"has no label, which every {split} question needs", path, unlabelled[0])
    if 0 < len(unlabelled) < len(lines):
        raise UserError("has no label, though other rows have", path, unlabelled[0])
    return [question for _, question in lines]
