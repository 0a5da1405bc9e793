"""Give an ejected project the run's state, and hold its own `train_step` to the graph.

Only one side's variables are in memory at a time. Of their changes, a `fold` is kept.
"""

from __future__ import annotations

import contextlib
import gc
import math
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from ferry_core import events
from ferry_core.errors import UserError
from ferry_core.traces import ROUNDING, fold, nudge
from ferry_graph import Call, Step, engine
from ferry_graph.analysis.model.layers import Weight
from ferry_graph.analysis.model.recipe import Recipe
from ferry_graph.eject import settling
from ferry_graph.eject.project import Project
from ferry_graph.inputs import find_inputs
from ferry_parity.comparison import DIFFERS, Row
from ferry_parity.floors import MARGIN, agrees
from ferry_parity.port import weightmap
from ferry_parity.port.candidate import filled, name_of
from ferry_parity.port.check import Port, check
from ferry_parity.port.matching import rms
from ferry_parity.port.reference import Reference, narrowed
from ferry_parity.port.weightmap import Piece, Source

Arrays = Mapping[str, np.ndarray]

LOSS_TOLERANCE = 1e-4  # as a share of a loss above 1
# Two spellings of one formula round differently, which a nudge of the weights does not bring out. With the margin,
# a tensor's change may be off by 0.1% of itself, or by 0.01% of the largest change of its kind.
_OWN_SHARE, _LARGEST_SHARE = 1e-4, 1e-5
# For the graph's twins, in last bits. A ReLU whose input is next to 0 flips under one of two opposite nudges.
_NUDGES = (1, 16, -16)
_MODULES = ("model", "data", "checkpoints", "train", "test_model")
_SLOT = re.compile(
    r"optimizer/(?P<turn>\w+/)?opt_state/(\d+/|inner_state/)*(slots/)?(?P<field>\w+)/?(?P<of>.*)"
)


@dataclass(frozen=True)
class Findings:
    tensors: int  # weights, moving statistics and slots whose changes were compared
    losses: Sequence[float]  # the project's
    expected: Sequence[float]
    tolerance: float  # for a loss
    failure: str | None


@dataclass(frozen=True)
class _Origin:
    """Where one of the project's arrays comes from."""

    variable: str
    weight: Weight  # whose layout it has
    shape: tuple[int, ...]
    sign: int = 1

    def of(self, variables: Mapping[str, Any]) -> np.ndarray:
        value = np.asarray(variables[self.variable])
        if not value.shape:  # a state starts as one zero
            return np.broadcast_to(value, self.shape)
        return self.sign * (value.T if self.weight.transposed else value).reshape(self.shape)


@dataclass
class _Run:
    losses: list[float] = field(default_factory=list)
    changes: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)  # by step and array, folded


class Ejected:
    """The project in `folder`, imported without a trace in `sys.modules` or on disk."""

    def __init__(self, project: Project, folder: Path, step: Step, state: Arrays, number: int) -> None:
        self._project, self._folder = project, folder
        self._step, self._state, self._number = step, state, number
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
        self._train, self._test = modules["train"], modules["test_model"]
        self._checkpoints = modules["checkpoints"]
        self._shapes = self._arrays(*nnx.eval_shape(self._train.create))
        self._origins = {name: origin for name in self._shapes if (origin := self._origin(name))}

    def _arrays(self, model: nnx.Module, optimizer: Any) -> dict[str, Any]:
        state = nnx.as_pure(self._checkpoints.state_of(model, optimizer))
        return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}

    def _blank(self) -> tuple[nnx.Module, Any]:
        """The model and its optimizer, with shapes in place of their arrays."""
        gc.collect()  # modules are cycles, which would keep the arrays of the last ones
        model, optimizer = nnx.eval_shape(self._train.create)
        keys, counts = (nnx.state(model, kind) for kind in (nnx.RngKey, nnx.RngCount))
        nnx.update(model, jax.tree.map(lambda _: self._train.key_for(0, 0), keys))
        nnx.update(model, jax.tree.map(lambda _: jax.numpy.uint32(0), counts))
        self._test.turn_off_dropout(model)
        return model, optimizer

    def _origin(self, name: str) -> _Origin | None:
        weights, shape = self._project.weights, self._shapes[name].shape
        if name.startswith("model/") and (weight := weights.get(name.removeprefix("model/"))):
            return _Origin(weight.variable, weight, shape)
        if not (slot := _SLOT.fullmatch(name)) or not slot["of"]:
            return None
        update = self._recipe(slot).updates[weights[slot["of"]].variable]
        sign = -1 if slot["field"] in update.negated else 1
        return _Origin(update.slots[slot["field"]], weights[slot["of"]], shape, sign)

    def _recipe(self, slot: re.Match[str]) -> Recipe:
        return self._project.recipes[(slot["turn"] or "").rstrip("/")]

    def _start(self, name: str) -> Any:
        if origin := self._origins.get(name):
            values = next(x for x in (self._project.constants, self._state) if origin.variable in x)
            return origin.of(values)
        if name.startswith("model/"):  # a probe
            return 0
        if not (count := _SLOT.fullmatch(name)):
            return self._number
        first = f"{name.removesuffix('count')}mu/"
        adams = (self._origins[x].weight.variable for x in self._origins if x.startswith(first))
        return self._number + next((self._recipe(count).updates[x].adam_offset for x in adams), 0)

    def save(self) -> None:
        """The start, and the map from which `ferry parity port` can check the project after it is edited."""
        model, optimizer = self._blank()
        state = jax.tree.map_with_path(
            lambda path, like: jax.numpy.array(np.asarray(self._start(name_of(path)), like.dtype)),
            nnx.as_pure(self._checkpoints.state_of(model, optimizer)),
        )
        nnx.update(model, state["model"])
        nnx.update(optimizer, state["optimizer"])
        with self._checkpoints.open_saves(self._checkpoints.START) as saves:
            self._checkpoints.save(saves, model, optimizer, [0, 0])
        held = {path: x for path, x in self._project.weights.items() if x.variable in self._state}
        shapes = {x.variable: self._state[x.variable].shape for x in held.values()}
        sources: weightmap.Sources = {
            name.removeprefix("model/"): None for name in self._shapes if name.startswith("model/")
        }
        for path, weight in held.items():
            whole = Piece.whole(weight.variable, shapes[weight.variable])
            sources[path] = Source((whole,), None, (1, 0) if weight.transposed else None)
        weightmap.write(self._folder / weightmap.FILE, sources, shapes, [])

    def batch(self, given: Arrays) -> dict[str, np.ndarray]:
        """One of the graph's batches, as the project takes it."""
        dealt, found = self._step.feeds(given), {}
        for name, wanted in self._project.inputs.items():
            parts = [np.asarray(feeds[wanted.name]) for feeds in dealt if wanted.name in feeds]
            if self._step.graph.shards > 1 and self._step.graph.node(wanted.name).replicated:
                parts = [part.reshape(-1, *part.shape[2:]) for part in parts]
            found[name] = np.stack(parts) if self._project.calls[name] > 1 else parts[0]
        return self._train.data.as_batch(found)

    def _for_one_call(self, given: Arrays) -> dict[str, np.ndarray]:
        fed = settling.one_call(self._step, given)
        return {name: narrowed(fed[wanted.name]) for name, wanted in self._project.inputs.items()}

    def _loss(self, model: nnx.Module, batch: Arrays) -> Any:
        result = getattr(self._train, self._project.loss_fn)(model, {**batch, "step": np.int32(self._number)})
        return result[1] if isinstance(result, tuple) else result

    def takes_any_rows(self, given: Arrays) -> bool:
        """A size that the graph had as a constant may have stayed one."""
        tripled = {
            name: np.concatenate([x] * 3) if self._project.shapes[name][:1] == (None,) else x
            for name, x in self._for_one_call(given).items()
        }
        try:
            nnx.eval_shape(self._loss, self._blank()[0], tripled)
        except (TypeError, ValueError):
            return False
        return True

    @contextlib.contextmanager
    def _steady(self) -> Iterator[None]:
        without_noise = getattr(self._test, "without_noise", contextlib.nullcontext)
        with jax.default_matmul_precision("highest"), without_noise():
            yield

    def compare_layers(self, batch: Arrays, emit: events.Emit) -> tuple[str, str | None]:
        """What agrees, and what differs. The step must be without dropout and noise."""
        step, project, own = self._step, self._project, self._for_one_call(batch)
        inputs = find_inputs(step.graph, [project.loss], step.constants)
        forward = Step(step.graph, (Call((), (project.loss,), inputs),), step.constants, loss=project.loss)
        fed = {name: value for feeds in step.feeds(batch) for name, value in feeds.items()}
        names = {*forward.variables, *(each.variable for each in project.weights.values())}
        weights = {name: self._state[name] for name in self._state if name in names}

        def loss(model: nnx.Module, given: Arrays) -> Any:
            shared = {name: given[x.name] for name, x in project.inputs.items() if x.name in given}
            return self._loss(model, own | shared)

        # The graph's large constants are no variables, so the map does not bring them in.
        model = self._blank()[0]
        constants = {
            x: self._start(f"model/{x}") for x, y in project.weights.items() if y.variable not in weights
        }
        nnx.update(model, filled(nnx.as_pure(nnx.state(model)), constants))
        reference, file = Reference(forward, None, 0, weights, averaged=True), self._folder / weightmap.FILE

        def compared(loss_fn: Any) -> Sequence[Row]:
            with self._steady():
                return check(
                    reference, Port(model, loss, loss_fn), [fed], self._number, "", file, emit=emit
                ).rows

        try:
            rows = compared(loss if project.has_true_gradients else None)
        except (
            UserError
        ):  # JAX cannot differentiate the graph's loop. Its own gradients are compared in the steps.
            rows = compared(None)
        # A variable that holds one constant number is written as that number.
        first = next((x for x in rows if x.status == DIFFERS and (x.kind != "weight" or x.shape)), None)
        count, has_gradients = (
            sum(x.kind == "activation" for x in rows),
            any(x.kind == "gradient" for x in rows),
        )
        agreeing = (
            f"{count:,} activations{', the loss and the gradients' if has_gradients else ' and the loss'}"
        )
        return agreeing, f"they first differ at {first}. {first.explain()}" if first else None

    def compare_training(
        self, batches: Sequence[Arrays], recorded: Sequence[float] | None, emit: events.Emit
    ) -> Findings:
        """Each side runs freely. While they differ, nudged twins of the graph show how far rounding carries."""
        found = self._train_project(batches, emit)
        gc.collect()
        session, twins = engine.Session(self._step.graph, {}), list[_Run]()
        expected = self._train_graph(session, 0, batches, emit)
        losses, floors = list(recorded or expected.losses), self._least_floors(expected)
        tolerance = LOSS_TOLERANCE * max(1.0, *map(abs, losses))
        while True:
            failure = self._failure(found, expected, floors)
            if not (failure or np.allclose(found.losses, losses, rtol=0, atol=tolerance)):
                failure = f"its losses are {found.losses}, and the graph's are {losses}"
            if not failure or len(twins) == len(_NUDGES):
                return Findings(len({name for _, name in floors}), found.losses, losses, tolerance, failure)
            twins.append(twin := self._train_graph(session, _NUDGES[len(twins)], batches, emit))
            floors = {key: max(x, self._gap(twin, expected, key)) for key, x in floors.items()}
            tolerance = max(tolerance, MARGIN * np.abs(np.subtract(twin.losses, expected.losses)).max())

    def _train_project(self, batches: Sequence[Arrays], emit: events.Emit) -> _Run:
        """From its own saved start."""
        model, optimizer = self._blank()
        self._checkpoints.restore(model, optimizer)

        def step(at: int, batch: Arrays) -> float:
            key = self._train.key_for(0, at)
            return float(self._train.train_step(model, optimizer, self.batch(batch), key)["loss"])

        def changes() -> Iterator[tuple[str, np.ndarray]]:
            arrays = self._arrays(model, optimizer)
            return ((name, np.array(arrays[name]) - self._start(name)) for name in self._compared)

        with self._steady():
            return _run("the project", step, changes, batches, emit)

    def _train_graph(
        self, session: engine.Session, bits: int, batches: Sequence[Arrays], emit: events.Emit
    ) -> _Run:
        """From a start whose numbers are each moved by so many last bits."""

        def start(name: str) -> Arrays:
            old = self._state[name]
            is_nudged = bits and old.dtype.kind == "f" and old.ndim
            return {name: old + bits * (nudge(old) - old) if is_nudged else old}

        def step(at: int, batch: Arrays) -> float:
            return session.train(self._step, batch, self._number + at).scalar(self._step.loss)

        def changes() -> Iterator[tuple[str, np.ndarray]]:
            for name, origin in self._compared.items():
                yield name, origin.of(session.read([origin.variable])) - origin.of(start(origin.variable))

        for name in self._state:
            session.assign(start(name))
        return _run("a twin of the graph" if bits else "the graph", step, changes, batches, emit)

    @property
    def _compared(self) -> dict[str, _Origin]:
        skipped = {*self._project.constants, *self._project.racing}
        return {name: origin for name, origin in self._origins.items() if origin.variable not in skipped}

    def _gap(self, run: _Run, other: _Run | None, key: tuple[int, str]) -> float:
        """The root mean square of an array's change, or of its difference from another run's."""
        gaps = run.changes[key] - (other.changes[key] if other else 0)
        return float(np.linalg.norm(gaps)) / math.sqrt(max(self._shapes[key[1]].size, 1))

    def _least_floors(self, expected: _Run) -> dict[tuple[int, str], float]:
        def kind(number: int, name: str) -> Any:
            return number, slot["field"] if (slot := _SLOT.fullmatch(name)) else name.endswith(
                ("/mean", "/var")
            )

        sizes = {key: self._gap(expected, None, key) for key in expected.changes}
        largest = {kind(*key): sizes[key] for key in sorted(sizes, key=sizes.__getitem__)}
        starts = {name: rms(self._start(name)) for name in self._compared}
        return {
            (number, name): max(
                _OWN_SHARE * size,
                _LARGEST_SHARE * largest[kind(number, name)],
                ROUNDING * starts[name] * math.sqrt(number),
            )
            for (number, name), size in sizes.items()
        }

    def _failure(self, found: _Run, expected: _Run, floors: Mapping[tuple[int, str], float]) -> str | None:
        for key, floor in floors.items():
            if not agrees(error := self._gap(found, expected, key), floor):
                origin, size = self._origins[key[1]], self._gap(expected, None, key)
                row = Row(
                    "free", key[0], "update", origin.variable, origin.shape, size, error, floor, DIFFERS, ""
                )
                return f"step {row.step} changes {row.name} by another amount: {row.explain()}"
        return None


def _run(
    title: str,
    step: Callable[[int, Arrays], float],
    changes: Callable[[], Iterator[tuple[str, np.ndarray]]],
    batches: Sequence[Arrays],
    emit: events.Emit,
) -> _Run:
    """The changes are taken after the first step and after the last."""
    run = _Run()
    for at, batch in enumerate(batches):
        emit(events.Progress(f"training {title}", at, len(batches), "steps"))
        run.losses.append(step(at, batch))
        if at in (0, len(batches) - 1):
            run.changes |= {(at + 1, name): fold(change) for name, change in changes()}
    return run
