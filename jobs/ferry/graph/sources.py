"""Where a step's batches come from: a file of them, a dataset of tokens, or the graph's own pipeline."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ferry.data import datasets
from ferry.graph import pipelines, runners
from ferry.graph.options import Data
from ferry.runs import buckets
from ferry.weights import models
from ferry_convert.batches import open_arrays
from ferry_convert.vocabulary import OPENAI_FILES
from ferry_core import events, textfiles
from ferry_core.errors import UserError, as_given, some
from ferry_core.gpt2.batches import Corpus, RandomBatches, Shape
from ferry_graph import Graph, Input, Step, opsets
from ferry_graph.feeding import as_constants
from ferry_graph.graph import ALIASES, node_name, tensor_name
from ferry_graph.passes.pipeline import find_pipeline
from ferry_graph.runner import Batch
from ferry_graph.staging import hosting

_ANY_TOKEN = 1 << 31

# For each kind of source, whole numbers from which it goes on. A source that has none starts at its beginning.
Positions = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Source:
    items: Iterator[tuple[Batch, Positions]]  # each with the position after it
    remaining: int | None = None
    tokens: int = 0  # in a batch, where that is known
    digests: Mapping[str, str] = field(default_factory=dict)  # by flag


def open_source(
    step: Step,
    data: Data,
    feeds: Mapping[str, Any],
    at: Positions,
    number: int,
    emit: events.Emit,
    run: str = "",
) -> contextlib.AbstractContextManager[Source]:
    """For the steps after the first `number`. Whatever can be refused is, before this gives a source.

    The pipeline may read from the bucket of `run`, which is by default the graph's own place.
    """
    names = {node_name(each.name) for each in hosting.before_host(step).inputs}
    keys = [node_name(key) for key in first_batch(data.batches, emit)]
    # Arrays for placeholders that only the pipeline has are whole datasets, with which the program initialized it.
    is_whole = bool(keys) and all(key not in names and _is_placeholder(step.graph, key) for key in keys)
    if data.batches and not is_whole and hosting.has_host_stage(step):
        return _through_host(step, feeds, _batches_file(data.batches, emit), data, at, emit)
    if data.batches and not is_whole:
        return _from_file(step, _batches_file(data.batches, emit), at, emit)
    if data.dataset and not data.batches:
        return contextlib.nullcontext(_from_tokens(step, data, data.dataset, at, emit))
    if not step.inputs:
        return contextlib.nullcontext(Source(itertools.repeat(({}, {}))))
    pipeline, arrays = find_pipeline(step, feeds, data.iterator), {}
    if data.batches:
        with open_arrays(_batches_file(data.batches, emit)) as found:
            arrays = as_constants(step.graph, {str(key): each.whole() for key, each in found.items()})
    reader = pipelines.Reader(pipeline, arrays, data, run or as_given(step.graph.path), emit)
    return _from_pipeline(step, reader, data, at, number, emit)


def _batches_file(given: str, emit: events.Emit) -> Path:
    return Path(buckets.local_dataset(given, emit)).expanduser()


def _is_placeholder(graph: Graph, name: str) -> bool:
    return name in graph.nodes and graph.nodes[name].op in opsets.PLACEHOLDERS


def first_batch(file: str | None, emit: events.Emit) -> dict[str, np.ndarray]:
    """Of `--batches`, by key. An .npy has none."""
    if not file:
        return {}
    with open_arrays(_batches_file(file, emit)) as found:
        return {key: each[0] for key, each in found.items() if key}


def _readers(step: Step, wanted: Input) -> int:
    return sum(wanted in call.inputs for call in step.calls)


def _only_input(step: Step, flag: str) -> Input:
    if len(step.inputs) != 1:
        names = ", ".join(each.name for each in step.inputs) or "none"
        hint = "give --batches an .npz with an array for each, or give settings with --feed=NAME=VALUE"
        raise UserError(f"{flag} fills one input, and the graph has {len(step.inputs)}: {names}", hint=hint)
    return step.inputs[0]


@contextlib.contextmanager
def _from_file(step: Step, path: Path, at: Positions, emit: events.Emit) -> Iterator[Source]:
    with open_arrays(path) as found:
        arrays = {key or _only_input(step, "an .npy").name: each for key, each in found.items()}
        if len({len(each) for each in arrays.values()}) != 1:
            counts = ", ".join(f"{len(each)} of {key}" for key, each in arrays.items()) or "no array"
            raise UserError(f"must hold as many steps of each input, and has {counts}", path)
        arrays = {name: arrays[key] for key, name in _names(step, arrays, path, emit).items()}
        count, sums = len(next(iter(found.values()))), [0]

        def read(index: int) -> Batch:
            return {key: arrays[key][index] for key in sorted(arrays)}

        for index in range(count):  # which also checks an .npz's checksums
            batch = read(index)
            try:
                step.feeds(batch)
            except UserError as error:
                raise UserError(
                    f"does not fit the graph, which {error.cause}", path, hint=error.hint
                ) from None
            sums.append(zlib.crc32(b"".join(each.tobytes() for each in batch.values()), sums[-1]))
            emit(events.Progress("checking the batches", index + 1, count, "steps"))
        # The run goes on in a file that begins with the batches that it has had. Any other file is new to it.
        done, had = at.get("batches", np.zeros(2, int)).tolist()
        if sums[done : done + 1] != [had]:
            emit(events.Note(f"{as_given(path)} has other batches than before; they are read from the first"))
            done = 0
        items = (
            (read(index), {"batches": np.array([index + 1, sums[index + 1]])}) for index in range(done, count)
        )
        yield Source(items, count - done)


@contextlib.contextmanager
def _through_host(
    step: Step, feeds: Mapping[str, Any], path: Path, data: Data, at: Positions, emit: events.Emit
) -> Iterator[Source]:
    """Batches that TensorFlow must still parse or look up, as a program's own text."""
    fed = hosting.before_host(step)
    reader = pipelines.Reader(find_pipeline(step, feeds, batched=fed.inputs), {}, data, "", emit)
    with reader, _from_file(fed, path, at, emit) as source, runners.sealed_tf1(emit) as child:
        transform = reader.transformer(child)
        yield replace(
            source, items=((transform(fed.feeds(batch)[0]), place) for batch, place in source.items)
        )


def _names(step: Step, keys: Collection[str], path: Path, emit: events.Emit) -> dict[str, str]:
    """What the step calls each array that it takes."""
    features = {each.feature for each in step.inputs}
    odd = [key for key in keys if key not in features and node_name(key) not in step.graph.nodes]
    names = {key: key for key in keys if key not in odd and tensor_name(key) not in step.constants}
    given = {*keys, *map(tensor_name, keys)}
    absent = [each.name for each in step.inputs if each.name not in given and each.feature not in given]
    if len(odd) == len(absent) == 1:
        emit(events.Note(f"{as_given(path)}: {odd[0]} goes to {absent[0]}, the only input that is left"))
        return names | {odd[0]: absent[0]}
    if odd and not absent and (unfed := [name for name in step.defaults if name not in given]):
        hint = f"rename it if it is for {some(unfed)}, or else leave it out"
        raise UserError(f"has {some(odd)}, which the graph lacks", path, hint=hint)
    if odd:
        emit(events.Note(f"{as_given(path)}: the graph has no {some(odd)}"))
    return names


def _from_tokens(step: Step, data: Data, dataset: str, at: Positions, emit: events.Emit) -> Source:
    graph, wanted = step.graph, _only_input(step, "--dataset")
    shape = wanted.shape or (None, None)
    if len(shape) != 2 or wanted.shape == () or (wanted.dtype and wanted.dtype.kind not in "iu"):
        raise UserError(
            f"takes {wanted.name} as {wanted.dtype} {wanted.shape}, not as rows of tokens", graph.path
        )
    folder = graph.path.parent
    if data.model_name:
        folder = models.gpt2_vocabulary(buckets.local_model(data.model_name, emit), emit)
    shards = graph.shards if graph.node(wanted.name).replicated else 1
    for flag, given, fixed in (
        ("--batch_size", data.batch_size, shape[0] and shape[0] * shards),
        ("--sample_ctx", data.sample_ctx, shape[1]),
    ):
        if fixed and given not in (None, fixed):
            raise UserError(f"was built for {flag}={fixed}, not {given}", graph.path)
    rows = shape[0] * shards if shape[0] else data.batch_size or shards
    length = shape[1] or data.sample_ctx or _stated_context([graph.path.parent, folder])
    if not length:
        raise UserError(
            f"does not say how many tokens a row of {wanted.name} has", graph.path, hint="give --sample_ctx"
        )
    files = datasets.prepare(
        buckets.local_dataset(dataset, emit),
        folder if all((folder / name).is_file() for name in OPENAI_FILES) else None,
        n_vocab=_table_size(step, wanted),
        combine=data.combine,
        encoding=data.encoding,
        emit=emit,
    )
    corpus, calls = Corpus.open(files), _readers(step, wanted)
    corpus.check_holds(length, dataset)
    windows = RandomBatches(corpus, Shape(calls, rows, length, length), data.seed)
    windows.seek(at.get("dataset", np.zeros(0, np.int64)))

    def items() -> Iterator[tuple[Batch, Positions]]:
        while True:
            tokens = np.asarray(windows.next(0))
            yield {wanted.name: tokens if calls > 1 else tokens[0]}, {"dataset": windows.position()}

    return Source(items(), None, calls * rows * length, {"--dataset": datasets.digest(files)})


def _stated_context(folders: Sequence[Path]) -> int | None:
    file = next((file for folder in folders if (file := folder / "hparams.json").is_file()), None)
    stated = file and textfiles.read_json(file).get("n_ctx")
    return stated if isinstance(stated, int) and stated > 0 else None


def _table_size(step: Step, tokens: Input) -> int:
    """The rows of the smallest variable in which the tokens are looked up."""
    graph, sizes = step.graph, [_ANY_TOKEN]
    same = {*ALIASES, "Reshape", "StridedSlice", "Cast", "ExpandDims"}
    for node in step.nodes:
        if (
            node.op in ("Gather", "GatherV2", "ResourceGather")
            and graph.origin(node.inputs[1], same) == tokens.name
        ):
            table = graph.variables.get(node_name(graph.origin(node.inputs[0])))
            sizes += [table.shape[0]] if table and table.shape and table.shape[0] else []
    return min(sizes)


@contextlib.contextmanager
def _from_pipeline(
    step: Step, reader: pipelines.Reader, data: Data, at: Positions, number: int, emit: events.Emit
) -> Iterator[Source]:
    done = 0 if data.sloppy else int(at.get("pipeline", np.zeros(1, int))[0])
    with reader, runners.sealed_tf1(emit) as child:
        batches = reader.batches(child, step, number - done, done)
        if (first := next(batches, None)) is None and not done:
            hint = "are its files empty? --data=OLD=NEW moves their paths"
            raise UserError("has a pipeline that gives no batch", step.graph.path, hint=hint)
        with contextlib.closing(pipelines.ahead(batches)) as coming:
            counted = enumerate(itertools.chain([first], coming) if first else (), done + 1)
            items = ((batch, {} if data.sloppy else {"pipeline": np.array([n])}) for n, batch in counted)
            yield Source(items, None if first else 0)
