"""Give an ejected project the run's state, and hold its own `train_step` to the graph."""

from __future__ import annotations

import contextlib
import math
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from ferry_core import events
from ferry_core.traces import ROUNDING
from ferry_graph import Call, Step, engine
from ferry_graph.analysis.model.layers import Weight
from ferry_graph.eject.project import Project
from ferry_graph.inputs import find_inputs
from ferry_parity.comparison import DIFFERS, Row, status_of
from ferry_parity.floors import MARGIN
from ferry_parity.port import weightmap
from ferry_parity.port.candidate import name_of
from ferry_parity.port.check import Port, check
from ferry_parity.port.matching import rms
from ferry_parity.port.reference import Reference, nudged
from ferry_parity.port.weightmap import Piece, Source

Arrays = Mapping[str, np.ndarray]

LOSS_TOLERANCE = 1e-4  # as a share of a loss above 1
# Two spellings of one formula round differently, which a nudge of the weights does not bring out. With the margin,
# a tensor's change may be off by 0.1% of itself, or by 0.01% of the largest change of its kind.
_OWN_SHARE, _LARGEST_SHARE = 1e-4, 1e-5
_MODULES = ("model", "data", "checkpoints", "train", "test_model")
_SLOT = re.compile(r"optimizer/opt_state/((?:\d+/|inner_state/)*)(\w+)/?(.*)")


@dataclass(frozen=True)
class Findings:
    layers: int  # the graph's activations that have a partner in the project
    tensors: int  # weights, moving statistics and slots whose changes were compared
    losses: Sequence[float]  # the project's
    engine_losses: Sequence[float]
    tolerance: float  # for a loss
    failure: str | None


class Ejected:
    """The project in `folder`, imported without a trace in `sys.modules` or on disk."""

    def __init__(self, project: Project, folder: Path, step: Step, state: Arrays, number: int) -> None:
        self._project, self._folder, self._step, self._state, self._number = (
            project,
            folder,
            step,
            state,
            number,
        )
        modules = {name: types.ModuleType(name) for name in _MODULES}
        before = {name: sys.modules.get(name) for name in modules}
        sys.modules.update(modules)
        try:
            for name, module in modules.items():
                module.__file__ = str(path := folder / f"{name}.py")
                exec(compile(path.read_text("utf-8"), path, "exec", dont_inherit=True), vars(module))
        finally:
            for name, old in before.items():
                del sys.modules[name]
                sys.modules.update({name: old} if old else {})
        self._train, self._checkpoints, self._test = (
            modules["train"],
            modules["checkpoints"],
            modules["test_model"],
        )
        self._model, self._optimizer = self._train.create()
        self._sources: dict[
            str, tuple[str, Weight, int]
        ] = {}  # for each array: its variable, its layout and its sign
        self._load()

    def _arrays(self) -> dict[str, Any]:
        state = nnx.as_pure(self._checkpoints.state_of(self._model, self._optimizer))
        return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}

    def _load(self) -> None:
        weights, updates, arrays = self._project.weights, self._project.recipe.updates, self._arrays()
        counts = {"optimizer/step": self._number}
        for name in arrays:
            if (weight := weights.get(name.removeprefix("model/"))) and name.startswith("model/"):
                self._sources[name] = weight.variable, weight, 1
            elif (slot := _SLOT.fullmatch(name)) and slot[2] == "count":
                moments = (
                    _SLOT.fullmatch(other)
                    for other in arrays
                    if other.startswith(f"{name.removesuffix('count')}mu/")
                )
                counts[name] = self._number + next(
                    (updates[weights[x[3]].variable].adam_offset for x in moments if x), 0
                )
            elif slot:
                update = updates[weights[slot[3]].variable]
                self._sources[name] = (
                    update.slots[slot[2]],
                    weights[slot[3]],
                    -1 if slot[2] in update.negated else 1,
                )
        values = self._laid_out({**self._project.constants, **self._state}) | counts
        state = self._checkpoints.state_of(self._model, self._optimizer)
        pure = jax.tree.map_with_path(
            lambda path, old: jax.numpy.array(values.get(name_of(path), old), old.dtype), nnx.as_pure(state)
        )
        nnx.update(self._model, pure["model"])
        nnx.update(self._optimizer, pure["optimizer"])

    def _laid_out(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for name, (variable, weight, sign) in self._sources.items():
            if variable in variables:
                value = np.asarray(variables[variable])
                value = (
                    value if value.shape else np.broadcast_to(value, weight.shape)
                )  # a state starts as one zero
                found[name] = sign * (value.T if weight.transposed else value).reshape(weight.shape)
        return found

    def save(self) -> None:
        """The start, and the map from which `ferry parity port` can check the project after it is edited."""
        with self._checkpoints.open_saves(self._checkpoints.START) as saves:
            self._checkpoints.save(saves, self._model, self._optimizer, [0, 0])
        shapes = {name: value.shape for name, value in self._state.items()}
        sources: weightmap.Sources = {
            name.removeprefix("model/"): None for name in self._arrays() if name.startswith("model/")
        }
        for path, weight in self._project.weights.items():
            if weight.variable in shapes:
                sources[path] = Source(
                    (Piece.whole(weight.variable, shapes[weight.variable]),),
                    None,
                    (1, 0) if weight.transposed else None,
                )
        weightmap.write(self._folder / weightmap.FILE, sources, shapes, [])

    def batch(self, given: Arrays) -> dict[str, np.ndarray]:
        """One of the graph's batches, as the project takes it."""
        dealt, found = self._step.feeds(given), {}
        for name, wanted in self._project.inputs.items():
            parts = [np.asarray(feeds[wanted.name]) for feeds in dealt if wanted.name in feeds]
            if self._step.graph.shards > 1 and self._step.graph.node(wanted.name).replicated:
                parts = [part.reshape(-1, *part.shape[2:]) for part in parts]
            found[name] = np.stack(parts) if self._project.recipe.micro_batches > 1 else parts[0]
        return self._train.data.as_batch(found)

    def takes_any_rows(self, given: Arrays) -> bool:
        """A size that the graph had as a constant may have stayed one."""
        first = (0,) if self._project.recipe.micro_batches > 1 else ()
        batch = {name: x[first] for name, x in self.batch(given).items()}
        shards = self._step.graph.shards
        tripled = {
            name: np.concatenate([x[: len(x) // shards]] * 3)
            if self._project.shapes[name][:1] == (None,)
            else x
            for name, x in batch.items()
        }
        try:
            nnx.eval_shape(self._train.loss_fn, self._model, tripled | {"step": np.int32(0)})
        except (TypeError, ValueError):
            return False
        return True

    @contextlib.contextmanager
    def _steady(self) -> Iterator[None]:
        self._test.turn_off_dropout(self._model)
        with (
            jax.default_matmul_precision("highest"),
            getattr(self._test, "without_noise", contextlib.nullcontext)(),
        ):
            yield

    def compare(self, batches: Sequence[Arrays], emit: events.Emit) -> Findings:
        """The step must be without dropout and noise. The project's state is spent afterwards."""
        with self._steady():
            layers, failure = self._compare_layers(batches[0], emit)
            if failure:
                return Findings(layers, 0, [], [], 0.0, failure)
            return self._compare_training(batches, layers, emit)

    def _compare_layers(self, batch: Arrays, emit: events.Emit) -> tuple[int, str | None]:
        """On the first micro-batch. Gradients are compared if the reported loss is the one that is minimized."""
        step, project = self._step, self._project
        call = next(call for call in step.calls if call.inputs)
        first = next(feeds for each, feeds in zip(step.calls, step.feeds(batch), strict=True) if each is call)
        inputs = find_inputs(step.graph, [project.loss], step.constants)
        forward = Step(step.graph, (Call((), (project.loss,), inputs),), step.constants, loss=project.loss)

        def loss(model: Any, given: Mapping[str, Any]) -> Any:
            own = {
                name: given[wanted.name] for name, wanted in project.inputs.items() if wanted.name in given
            }
            result = self._train.loss_fn(model, own | {"step": np.int32(self._number)})
            return result[1] if isinstance(result, tuple) else result

        reference = Reference(forward, None, 0, self._state, averaged=True)
        port = Port(self._model, loss, loss)
        result = check(reference, port, [first], self._number, "", self._folder / weightmap.FILE, emit=emit)
        # A variable that holds one constant number is written as that number.
        differing = [
            row for row in result.rows if row.status == DIFFERS and (row.kind != "weight" or row.shape)
        ]
        agreeing = sum(row.kind == "activation" for row in result.rows)
        return (
            agreeing,
            f"they first differ at {differing[0]}. {differing[0].explain()}" if differing else None,
        )

    def _compare_training(self, batches: Sequence[Arrays], layers: int, emit: events.Emit) -> Findings:
        """Each side runs freely. A twin of the graph, nudged by a last bit, shows how far rounding carries."""
        step, start = self._step, self._laid_out(self._state)
        session, runs = engine.Session(step.graph, {}), list[Any]()
        for state in (self._state, nudged(self._state)):
            session.assign(state)
            begun, losses, changes = self._laid_out(state), [], []
            for at, batch in enumerate(batches):
                emit(
                    events.Progress(
                        "training the graph", len(runs) * len(batches) + at, 2 * len(batches), "steps"
                    )
                )
                losses.append(session.train(step, batch, self._number + at).scalar(step.loss))
                if at in (0, len(batches) - 1):
                    changes.append(
                        {name: x - begun[name] for name, x in self._laid_out(session.variables).items()}
                    )
            runs.append((losses, changes))
        del session
        (expected, changes), (twin_losses, twin_changes) = runs
        losses, rows = [], list[Row]()
        for at, batch in enumerate(batches):
            emit(events.Progress("training the project", at, len(batches), "steps"))
            metrics = self._train.train_step(
                self._model, self._optimizer, self.batch(batch), jax.random.key(0)
            )
            losses.append(float(metrics["loss"]))
            if at in (0, len(batches) - 1):
                found = {
                    name: np.array(x) - start[name] for name, x in self._arrays().items() if name in start
                }
                rows += self._rows(
                    at + 1, start, found, changes[-1 if at else 0], twin_changes[-1 if at else 0]
                )
        drift = max(abs(one - other) for one, other in zip(expected, twin_losses, strict=True))
        tolerance = max(LOSS_TOLERANCE * max(1.0, *map(abs, expected)), MARGIN * drift)
        failure = next(
            (
                f"step {row.step} changes {row.name} by another amount. {row.explain()}"
                for row in rows
                if row.status == DIFFERS
            ),
            None,
        )
        return Findings(layers, len(start), losses, expected, tolerance, failure)

    def _rows(
        self, number: int, start: Arrays, found: Arrays, expected: Arrays, twin: Arrays
    ) -> Iterator[Row]:
        kinds = {
            name: slot[2] if (slot := _SLOT.fullmatch(name)) else name.endswith(("/mean", "/var"))
            for name in found
        }
        largest = {
            kind: max(rms(expected[x]) for x in found if kinds[x] == kind) for kind in set(kinds.values())
        }
        for name, change in found.items():
            size, error = rms(expected[name]), rms(change - expected[name])
            least = max(
                _OWN_SHARE * size,
                _LARGEST_SHARE * largest[kinds[name]],
                ROUNDING * rms(start[name]) * math.sqrt(number),
            )
            floor = max(rms(twin[name] - expected[name]), least)
            yield Row(
                "free",
                number,
                "update",
                self._sources[name][0],
                change.shape,
                size,
                error,
                floor,
                status_of(error, floor),
                "",
            )
