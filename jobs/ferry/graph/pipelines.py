"""Batches from the graph's own pipeline, which a TF1 child runs on the files where they are now."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from ferry import backends
from ferry.graph.options import Data
from ferry.runs import buckets
from ferry_core import events
from ferry_core.errors import UserError, some
from ferry_graph import Graph, Step
from ferry_graph.analysis import queues
from ferry_graph.passes import paths, seeding
from ferry_graph.passes.pipeline import CHECKPOINT, OTHER_SOURCES, Pipeline, as_batched, to_definition
from ferry_graph.runner import Batch

T = TypeVar("T")
Draw = Mapping[str, np.ndarray]  # the pipeline's tensors, from one run

AHEAD = 2  # steps for which the pipeline's batches are ready
_REPLAYED_AT_ONCE = 256


class Reader(contextlib.ExitStack):
    """Making one finds the pipeline's files, and refuses what it lacks. `arrays` are fed to its initializers."""

    def __init__(
        self, pipeline: Pipeline, arrays: Mapping[str, np.ndarray], data: Data, run: str, emit: events.Emit
    ) -> None:
        super().__init__()
        self._pipeline, self._data, self._emit, graph = pipeline, data, emit, pipeline.graph
        given: dict[str, Any] = {**arrays, CHECKPOINT: os.path.abspath(graph.checkpoint or "")}
        if unfed := [name.removesuffix(":0") for name in pipeline.placeholders if name not in given]:
            hint = (
                f"give it with --feed={unfed[0]}=VALUE or as a whole array in --batches, or {OTHER_SOURCES}"
            )
            raise UserError(f"has a pipeline that needs a value for {some(unfed)}", graph.path, hint=hint)
        self._feeds = {name: given[name] for name in pipeline.placeholders}
        moves = {
            _folder(old): _folder(new if paths.is_remote(new) else os.path.abspath(os.path.expanduser(new)))
            for old, new in data.moves().items()
        }
        named = pipeline.files
        idle = [old for old in moves if all(paths.moved(path, {old: ""}) == path for path in named)]
        if idle and not paths.computes_any(graph):
            hint = f"OLD in --data=OLD=NEW is the start of a path that it names: {some(named) or 'there is none'}"
            raise UserError(f"reads no file at {idle[0]}", graph.path, hint=hint)
        places = {path: _place(graph, path, moves, run) for path in named}
        together = set(paths.opened_together(graph))
        in_turn = {path: url for path, url in places.items() if buckets.is_url(url) and path not in together}
        with contextlib.ExitStack() as stack:
            self._stream = stack.enter_context(buckets.streamed(list(in_turn.values()), emit))
            self._local = dict(zip(in_turn, self._stream.paths, strict=True))
            for path, place in places.items():
                if path not in in_turn:
                    self._local[path] = buckets.local_dataset(place, emit) if buckets.is_url(place) else place
                paths.check_exists(graph, path, self._local[path])
            self.push(stack.pop_all())
        self._moves = {old: new for old, new in moves.items() if not paths.is_remote(new)}

    def batches(self, child: backends.Backend, step: Step, first: int, done: int) -> Iterator[Batch]:
        """The pipeline began after step `first`. TensorFlow cannot save every iterator, so `done` are drawn again."""
        # Each call of a step that reads the pipeline gets a batch of its own.
        readers = {each.name: sum(each in call.inputs for call in step.calls) for each in step.inputs}
        count, tensors = max(readers.values()), self._pipeline.tensors
        draws = self._draws(child, first, done * count)
        while True:
            with self._stream.explaining():
                if len(drawn := list(itertools.islice(draws, count))) < count:
                    return
            yield {
                name: _stacked([_stacked([draw[x] for x in tensors[name]]) for draw in drawn[:calls]])
                for name, calls in readers.items()
            }

    def transformer(self, child: backends.Backend) -> Callable[[Batch], Batch]:
        """For a pipeline that is fed each batch."""
        running = self._start(child, 0, 0)

        def transform(batch: Batch) -> Batch:
            draw = running.next(
                {as_batched(name): x.tolist() if x.dtype == object else x for name, x in batch.items()}
            )
            return {name: draw[tensor] for name, (tensor,) in self._pipeline.tensors.items()}

        return transform

    def _draws(self, child: backends.Backend, first: int, skipped: int) -> Iterator[Draw]:
        left = skipped
        for epoch in range(self._data.epochs):
            running = self._start(child, first, epoch)
            while left and (count := running.skip(min(left, _REPLAYED_AT_ONCE))):
                left -= count
                self._emit(
                    events.Progress("finding the run's place in its data", skipped - left, skipped, "batches")
                )
            while (draw := running.next()) is not None:
                yield draw
            running.close()

    def _start(self, child: backends.Backend, first: int, epoch: int) -> Any:
        pipeline, graph, data = self._pipeline, self._pipeline.graph, self._data
        seed = seeding.number_for(data.seed, first, epoch) if epoch else seeding.number_for(data.seed, first)
        definition, slowed = to_definition(pipeline, self._local, self._moves, None if data.sloppy else seed)
        if self._stream.address:
            definition = child.call(child.find("graph.streaming:asking"), definition, self._stream.address)
        if not epoch and not data.sloppy and (slowed or pipeline.runners):
            cause = f"{slowed[0]} draws random numbers, so it runs" if slowed else "Its queue runners run"
            self._emit(events.Note(f"{cause} in one thread, for exact resumes; see --sloppy"))
        tensors = list(dict.fromkeys(name for each in pipeline.tensors.values() for name in each))
        running = child.create(
            "graph.pipeline:Pipeline", definition, graph.path, pipeline.set_up, self._feeds, tensors
        )
        runners = [
            (each.queue, [(op, queues.taken_by(graph, [op])) for op in each.enqueues], each.close)
            for each in pipeline.runners
        ]
        running.start_runners(runners, queues.taken_by(graph, tensors), data.sloppy)
        return running


def ahead(items: Iterator[T], depth: int = AHEAD) -> Generator[T, None, None]:
    """The same items, which a thread takes early. An error comes in its turn."""
    pool = ThreadPoolExecutor(1)
    try:
        waiting = deque(pool.submit(next, items, None) for _ in range(depth))
        while (item := waiting.popleft().result()) is not None:
            waiting.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    if len({part.shape for part in parts}) > 1:
        raise UserError("the pipeline gives batches of several shapes for one step", hint="give --batches")
    return np.stack(parts) if len(parts) > 1 else parts[0]


def _folder(path: str) -> str:
    return path.rstrip("/\\") or path


def _place(graph: Graph, given: str, moves: Mapping[str, str], run: str) -> str:
    """A bucket is contacted only if the user has named it: in `moves`, or as the place of the run."""
    path = paths.moved(given, moves).removeprefix("file://")
    if not paths.is_remote(path):
        return path if os.path.exists(path) else paths.slashed(path)
    bucket = "/".join(path.split("/")[:3])
    if buckets.is_url(path) and any(f"{each}/".startswith(f"{bucket}/") for each in (*moves.values(), run)):
        return path
    hint = f"say where the files are now with --data={bucket}=NEW"
    if buckets.is_url(path):
        hint += f"; --data={bucket}={bucket} reads them from there"
    raise UserError(f"reads {path}, which is not on this machine", graph.path, hint=hint)
