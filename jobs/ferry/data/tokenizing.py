"""`ferry tokenize`: text, documents or other token files to token files of ours."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ferry.data import encoders, hub
from ferry_core import events, files, options, textfiles, tokens
from ferry_core.errors import JobFailed, UserError
from ferry_tokenize import reading, sources, stream, token_writer
from ferry_tokenize.bpe import Bpe
from ferry_tokenize.encoding import encode
from ferry_tokenize.options import Mode, OldFlags, TokenizeJob
from ferry_tokenize.sources import Source


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """One output. Its path is None if the ids were only printed or counted."""

    path: Path | None
    tokens: int
    chunks: int


def tokenize(
    *paths: str | os.PathLike[str], on_event: events.Emit = events.ignore, **flags: Any
) -> tuple[Tokenized, ...]:
    """Do what `ferry tokenize IN... OUT` does, with its flags as keywords."""
    return run(options.build(TokenizeJob, {"paths": paths, **flags}), on_event)


def run(job: TokenizeJob, emit: events.Emit) -> tuple[Tokenized, ...]:
    """Write the training tokens, and any validation tokens. A failure changes no file."""
    outputs = _outputs(job)
    found = sources.find(hub.local_names(job.inputs, emit), job.mode, outputs=outputs)
    for note in [*sources.doubts(found, job.mode), *_notes_on(job.old)]:
        emit(note)
    mode = dataclasses.replace(job.mode, by_line=job.mode.by_line or bool(job.old.pad_lines_to))
    bpe = token_writer.fitting(encoders.load(job.model_name, emit))

    with contextlib.ExitStack() as stack:
        if job.val_fraction or mode.format == "parquet" or len(found) > 1:
            found = stack.enter_context(sources.rereadable(found))
        # The outputs can be made again, so they are not worth the wait for a disk's flush.
        scratches = [stack.enter_context(files.replacing(path, durable=False)) for path in outputs]
        items = _read(found, mode, bpe, "tokenizing", emit)
        if job.val_fraction:
            length = sum(map(stream.length, _read(found, mode, bpe, "measuring", emit)))
            items = stream.split_at(items, int(length * (1 - job.val_fraction)))
        if job.old.pad_lines_to:
            items = stream.pad_lines(items, job.old.pad_lines_to)
        ids = stack.enter_context(contextlib.closing(encode(items, bpe, mode, emit)))
        results = [_write(path, scratch, ids, mode) for path, scratch in zip(outputs, scratches, strict=True)]
        _refuse_empty(job, results)
        return tuple(results) or (_count(ids, show=job.output is not None),)


def _notes_on(old: OldFlags) -> Iterator[events.Note]:
    if old.compression or old.c:
        yield events.Note(
            "--compression is ignored: token files stay uncompressed, so that they can be mapped"
        )
    if old.pad_lines_to:
        yield events.Note(f"--batch adds empty lines up to a multiple of {old.pad_lines_to:,}", warning=True)


def _outputs(job: TokenizeJob) -> list[Path]:
    """The file for the training tokens, then any for the validation tokens."""
    if job.output is None or job.output == textfiles.STDIN:
        return []
    train = Path(job.output).expanduser()
    if job.output.endswith(os.sep) or train.is_dir() or (job.val_fraction and not train.suffix):
        train /= "train.bin"
    elif not train.suffix:
        train = Path(f"{train}.npz")  # as numpy.savez did for the old scripts
    _check_output(job, train)
    if not job.val_fraction:
        return [train]
    return [train, train.with_stem("val" if train.stem == "train" else f"{train.stem}.val")]


def _check_output(job: TokenizeJob, path: Path) -> None:
    if path.suffix.lower() not in tokens.SUFFIXES:
        raise UserError("is the output, so it must end in .npz or .bin", path, hint="a folder ends in /")
    for folder in path.parents:
        if folder.is_file():
            raise UserError("is a file, so the output cannot go inside it", folder)
    # The shell turns `ferry tokenize shards/*.npz` into a request to overwrite the last shard.
    if path.exists() and set(map(Path, job.paths)) == set(path.parent.glob(f"*{path.suffix}")) != {path}:
        hint = "name an output after the inputs, or delete this file first"
        raise UserError("looks like the last of the inputs, and would be overwritten", path, hint=hint)


def _read(
    found: Sequence[Source], mode: Mode, bpe: Bpe, label: str, emit: events.Emit
) -> Iterator[stream.Item]:
    on_read = reading.progress(label, found, emit)
    for run in reading.runs(found, mode):
        yield from reading.read(run, mode, bpe.size, on_read)


def _write(path: Path, scratch: Path, ids: Iterator[stream.Encoded], mode: Mode) -> Tokenized:
    """Take the next part of `ids`, training or validation."""
    part = itertools.takewhile(lambda item: item is not stream.End.TRAINING, ids)
    try:
        with open(scratch, "wb") as file:
            if tokens.is_bin(path):
                tally = token_writer.write_bin(file, part)
            else:
                tally = token_writer.write_npz(file, part, dataclasses.asdict(mode))
    except OSError as error:
        raise JobFailed(f"{path}: cannot be written: {error.strerror}") from error
    return Tokenized(path, tally.tokens, tally.chunks)


def _count(ids: Iterable[stream.Encoded], show: bool) -> Tokenized:
    """With `show`, each chunk goes to standard output as a line of ids."""
    tally = token_writer.Tally()
    for chunk in token_writer.chunks(ids, tally):
        for number, block in enumerate(chunk):
            if show and len(block):
                sys.stdout.write((" " if number else "") + " ".join(map(str, block.tolist())))
        if show:
            sys.stdout.write("\n")
    return Tokenized(None, tally.tokens, tally.chunks)


def _refuse_empty(job: TokenizeJob, results: Sequence[Tokenized]) -> None:
    if all(result.tokens for result in results):
        return
    if any(result.tokens for result in results):
        raise UserError(
            f"is too short to split with --val_fraction={job.val_fraction:g}", ", ".join(job.inputs)
        )
    raise UserError("holds no text", ", ".join(job.inputs))
