"""Turn whatever `--dataset` names into checked token files that `ferry_core.tokens` can map."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import filelock

from ferry.backends import cache
from ferry.data import hub
from ferry_core import events, files, textfiles, tokens
from ferry_core.errors import UserError
from ferry_tokenize import reading, sources, tfrecords, token_reader, token_writer
from ferry_tokenize.bpe import Bpe
from ferry_tokenize.encoding import encode
from ferry_tokenize.options import Mode
from ferry_tokenize.sources import Kind, Source
from ferry_tokenize.stream import End
from ferry_tokenize.vocabulary import fingerprint

CACHE_VERSION = 1  # raise it whenever the same files would give other ids


def prepare(
    dataset: str,
    vocabulary: Path | None,
    *,
    n_vocab: int,
    combine: int = 50000,
    encoding: str | None = None,
    emit: events.Emit,
) -> tuple[Path, ...]:
    """Files whose chunks, in order, are the dataset's. Only text needs the `vocabulary` folder.

    Text is tokenized, and other programs' token files are checked and if need be inflated, once: the result
    stays in the cache until a file changes.
    """
    mode = Mode(combine=combine, encoding=encoding)
    found = sources.find(hub.local_names([dataset], emit), mode)
    for source in found:
        if source.size is None:
            raise UserError("is not a regular file", source.path, hint="save it with `ferry tokenize` first")
    if sources.holds_both_splits(found) and "," not in dataset:
        hint = "name just one or, to read both, list them with a comma"
        raise UserError("holds both the train and the val file", dataset, hint=hint)
    for note in sources.doubts(found, mode):
        emit(note)

    prepared: list[tuple[str, Path, int]] = []  # the user's name, the file to map, its largest id
    for run in reading.runs(found, mode):
        if run[0].kind == Kind.TOKENS:
            prepared += [(source.path, *_checked(source, n_vocab, emit)) for source in run]
        else:
            name = run[0].path if len(run) == 1 else dataset
            if vocabulary is None:
                hint = "give --model_name a folder with encoder.json and vocab.bpe, or train on tokens"
                raise UserError("is text, and the model has no vocabulary", name, hint=hint)
            prepared.append((name, *_tokenized(run, vocabulary, mode, emit)))

    name, _, largest_id = max(prepared, key=lambda entry: entry[2])
    if largest_id < 0:
        raise UserError("holds no tokens", dataset)
    token_reader.check_id(name, largest_id, n_vocab)
    return tuple(path.absolute() for _, path, _ in prepared)


def digest(paths: Sequence[Path]) -> str:
    """Changes with the contents of token or batch files. An `.npz` brings its CRCs, and another file is read once."""

    def of(path: Path) -> object:
        if path.suffix.lower() == ".npz":
            with tokens.open_archive(path) as archive:
                return [(member.CRC, member.file_size) for member in archive.infolist()]

        def write(file: IO[bytes]) -> None:
            with path.open("rb") as content:
                file.write(hashlib.file_digest(content, "sha256").digest())

        return _cached([Source(str(path), Kind.TOKENS)], [], ".sha256", write).read_bytes()

    return hashlib.sha256(repr([of(path) for path in paths]).encode()).hexdigest()[:32]


def _tokenized(run: Sequence[Source], vocabulary: Path, mode: Mode, emit: events.Emit) -> tuple[Path, int]:
    def write(file: IO[bytes]) -> None:
        bpe = token_writer.fitting(Bpe.load(vocabulary))
        items = reading.read(run, mode, bpe.size, reading.progress("tokenizing", run, emit))
        token_writer.write_npz(file, encode(items, bpe, mode, emit), dataclasses.asdict(mode))

    settings = [fingerprint(vocabulary), dataclasses.asdict(mode), run[0].alone]
    return _own_file(_cached(run, settings, ".npz", write))


def _checked(source: Source, n_vocab: int, emit: events.Emit) -> tuple[Path, int]:
    """A token file that can be mapped, and its largest id."""
    path = Path(source.path)
    on_read = reading.progress(f"checking {path.name}", [source], emit)

    description, is_packed = None, tfrecords.is_named_so(path)
    if not is_packed and not tokens.is_bin(path):
        with tokens.open_archive(path) as archive:
            description = tokens.describe(archive)
            is_packed = any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist())
    if is_packed:
        items = token_reader.read(path, min(n_vocab, token_writer.MAX_VOCABULARY), on_read)
        return _own_file(_cached([source], [], ".npz", lambda f: token_writer.write_npz(f, items, {})))
    if description:
        return path, description.largest_id

    def scan(file: IO[bytes]) -> None:
        blocks = (item for item in token_reader.read(path, n_vocab, on_read) if not isinstance(item, End))
        largest_id = max((int(block.max()) for block in blocks), default=-1)
        file.write(json.dumps({"largest_id": largest_id}).encode())

    return path, textfiles.read_json(_cached([source], [], ".json", scan))["largest_id"]


def _own_file(path: Path) -> tuple[Path, int]:
    with tokens.open_archive(path) as archive:
        description = tokens.describe(archive)
    if description is None:
        raise UserError("is in ferry's cache, but ferry did not write it", path, hint="delete it")
    return path, description.largest_id


def _cached(
    run: Sequence[Source], settings: list[Any], suffix: str, write: Callable[[IO[bytes]], object]
) -> Path:
    """The cache's file for these sources and settings. The first process to need it calls `write`."""
    key = json.dumps([CACHE_VERSION, settings, [_stamp(source.path) for source in run]])
    path = cache.cache_folder("tokens") / (hashlib.sha256(key.encode()).hexdigest()[:32] + suffix)
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            for killed in path.parent.glob(f".{path.name}.*.tmp"):
                files.remove(killed)
            if not path.is_file():
                with files.replacing(path) as scratch, open(scratch, "wb") as file:
                    write(file)
    return path


def _stamp(path: str) -> tuple[str, int, int, int]:
    """Changes with the file's contents, even where a copy has kept its size and time of modification."""
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
