"""`ferry.load_graph`: a TF1 graph as pure JAX functions of its variables."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_core.errors import JobFailed, UserError
from ferry_graph import engine, feeding
from ferry_graph.analysis.step import Computation, Step, find_step
from ferry_graph.engine.coverage import check_runnable
from ferry_graph.feeding import Call
from ferry_graph.graph import Graph, tensor_name
from ferry_graph.inputs import find_inputs
from ferry_graph.reading import read_graph

STEPS = "_steps"  # no TensorFlow name starts with an underscore

State = dict[str, jax.Array]
Batch = Mapping[str, Any]
Run = Callable[[State, list[dict[str, Any]]], tuple[Any, engine.Outcome]]

_SIZES = ("Shape", "ShapeN", "Size", "Rank")
_MAY_OVERFLOW = ("Mul", "Square", "Pow", "Prod", "Cumprod", "LeftShift")


def load_graph(
    run: str | os.PathLike[str],
    *,
    loss: str | None = None,
    train_op: str | Sequence[str] | None = None,
    update_ops: str | Sequence[str] | None = None,
    carry: str | Mapping[str, str] | None = None,
    feed: Mapping[str, Any] | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    room: int = 1,
) -> LoadedGraph:
    """Read a run's folder, a checkpoint, a `.meta`, a frozen `.pb` or a TF1 SavedModel. See docs/api.md."""
    graph = read_graph(run)
    train_ops, others = (
        each.split(",") if isinstance(each, str) else each for each in (train_op, update_ops)
    )
    find = partial(find_step, graph, loss, train_ops, feed, learning_rate, update_ops=others, carry=carry)
    # What is carried is a part of the state.
    variables = find().graph if carry else graph
    return LoadedGraph(graph, variables, find, feeding.as_constants(graph, feed or {}), seed, room)


class LoadedGraph:
    def __init__(
        self,
        graph: Graph,
        with_state: Graph,
        find: Callable[..., Step],
        constants: Mapping[str, np.ndarray],
        seed: int,
        room: int,
    ) -> None:
        self._graph, self._with_state, self._find = graph, with_state, find
        self._constants, self._seed, self._room = constants, seed, room
        self._names = _signature(graph)
        self._planned: dict[Any, list[Call]] = {}
        self._steps: dict[frozenset[str], tuple[Step, Run]] = {}
        self.trainable = tuple(name for name, variable in graph.variables.items() if variable.trainable)

    @cached_property
    def state(self) -> State:
        """Each variable by name, and under `_steps` how many steps have been taken, which decides the random draws."""
        values = engine.initial_state(self._with_state, seed=self._seed)
        return self._as_state({STEPS: np.zeros((), np.uint32), **values})

    def step(self, state: State, batch: Batch) -> tuple[State, jax.Array]:
        """The next state, and the loss."""
        given = self._by_tensor(batch)
        if (names := frozenset(given)) not in self._steps:
            self._steps[names] = self._compile_step(names)
        step, run = self._steps[names]
        after, loss = self._call(run, step, state, given)
        return self._as_state(after), loss

    def function(self, *tensors: str) -> Callable[[State, Batch], Any]:
        """`function(state, batch)` gives that tensor, or a tuple of several. What the graph writes is dropped."""
        names = tuple(self._names.get(name) or tensor_name(name) for name in tensors)
        for name in names:
            self._graph.node(name)
        computation = Computation(self._graph, (Call((), names, ()),), self._constants)

        @jax.jit
        def run(state: State, feeds: list[dict[str, Any]]) -> tuple[Any, engine.Outcome]:
            outcome = self._run(computation, state, feeds)
            values = tuple(map(outcome.filled().get, names))
            return values[0] if len(names) == 1 else values, outcome.checks()

        return lambda state, batch: self._call(run, computation, state, self._by_tensor(batch))

    def _compile_step(self, batched: Collection[str]) -> tuple[Step, Run]:
        step = self._find(batched=batched)
        check_runnable(step.graph, step.nodes)

        @jax.jit
        def run(state: State, feeds: list[dict[str, Any]]) -> tuple[Any, engine.Outcome]:
            outcome = self._run(step, state, feeds)
            loss = outcome.filled()[step.loss]
            is_sharded = self._graph.shards > 1 and self._graph.node(step.loss).replicated
            after = outcome.updated(state, outcome.ok) | {STEPS: state[STEPS] + jnp.uint32(outcome.ok)}
            return (after, jnp.mean(loss[0] if is_sharded else loss)), outcome.checks()

        return step, run

    def _call(self, run: Run, computation: Computation, state: State, given: Batch) -> Any:
        """In 64-bit mode, as TensorFlow computes. A transformation decides the mode itself."""
        feeds = self._deal(computation, given)
        is_transformed = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves((state, feeds)))
        if is_transformed and not _has_64_bits():
            _check_32_bits(computation, feeds)
            result, checks = run(state, feeds)
        else:
            with jax.enable_x64(True):
                declared = {name: each.dtype for name, each in computation.graph.variables.items()}
                wide = {name: jnp.asarray(value, declared.get(name)) for name, value in state.items()}
                result, checks = run(wide, feeds)
        self._raise_failure(checks)
        return result

    def _as_state(self, values: Mapping[str, Any]) -> State:
        """Outside 64-bit mode integers have 32 bits, so that transformations take them. Floats keep their width."""
        state, narrows = {}, not _has_64_bits()
        with jax.enable_x64(True):
            for name, value in values.items():
                state[name] = jnp.asarray(value)
                if narrows and value.dtype in (np.int64, np.uint64):
                    state[name] = state[name].astype(f"{value.dtype.kind}4")
                    if not isinstance(state[name], jax.core.Tracer) and not np.array_equal(
                        state[name], value
                    ):
                        raise _needs_64_bits(self._graph, name)
        return state

    def _by_tensor(self, batch: Batch) -> Batch:
        return {
            self._names.get(key) or self._features.get(key) or tensor_name(key): value
            for key, value in batch.items()
        }

    def _deal(self, computation: Computation, given: Batch) -> list[dict[str, Any]]:
        """A key that names a tensor inside the graph replaces it, so the inputs above it are not needed."""
        graph = computation.graph
        inner = frozenset(name for name in given if not feeding.is_input(graph.node(name)))
        if (key := (computation, inner)) not in self._planned:
            fed = {*computation.constants, *inner}
            self._planned[key] = [
                replace(call, inputs=find_inputs(graph, [*call.targets, *call.fetches], fed))
                for call in computation.calls
            ]
        return feeding.deal(graph, self._planned[key], given)

    @cached_property
    def _features(self) -> dict[str | None, str]:
        return feeding.features(self._graph)

    def _run(self, computation: Computation, state: State, feeds: list[dict[str, Any]]) -> engine.Outcome:
        key = jax.random.fold_in(jax.random.key(self._seed), state.get(STEPS, 0))
        graph, calls, constants = computation.graph, computation.calls, computation.constants
        return engine.run_calls(
            graph, calls, state, feeds, key, constants, room=self._room, differentiable=True
        )

    def _raise_failure(self, checks: engine.Outcome) -> None:
        """Under a transformation nothing can be raised, and the results are NaN."""
        if isinstance(checks.failure, jax.core.Tracer) or isinstance(checks.overflow, jax.core.Tracer):
            return
        if checks.overflow:
            hint = f"pass room={2 * self._room} to load_graph"
            raise JobFailed(
                f"{self._graph.path}: a size that depends on the data is over ferry's guess; {hint}"
            )
        checks.raise_failure(self._graph)


def _has_64_bits() -> bool:
    return jax.dtypes.canonicalize_dtype(np.int64) == np.int64


def _needs_64_bits(graph: Graph, name: str) -> UserError:
    return UserError(f"needs 64 bits for {name}", graph.path, hint="use jax.enable_x64()")


def _check_32_bits(computation: Computation, feeds: Sequence[Batch]) -> None:
    """Refuse what would have other values than in TensorFlow: large ids, their products, and any float64."""
    graph = computation.graph
    for name, value in (item for fed in feeds for item in fed.items()):
        is_wide = isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.itemsize > 4
        if is_wide and not np.array_equal(value, value.astype(f"{value.dtype.kind}4")):
            raise _needs_64_bits(graph, name)
    varying: set[str] = set()
    for node in computation.nodes:
        is_source = feeding.is_input(node) or node.name in graph.variables
        if is_source or (node.op not in _SIZES and not varying.isdisjoint(node.parents)):
            varying.add(node.name)
            dtype = getattr(node.attrs.get("T"), "name", None)
            if dtype in ("float64", "complex128") or (dtype == "int64" and node.op in _MAY_OVERFLOW):
                raise _needs_64_bits(graph, node.name)


def _signature(graph: Graph) -> dict[str, str]:
    """The keys of a SavedModel's signatures, with their tensors. Those of the default signature win."""
    signatures = sorted(
        graph.meta.signature_def.items(), key=lambda item: (item[0] == "serving_default", item[0])
    )
    return {
        key: info.name
        for _, each in signatures
        for key, info in (*each.outputs.items(), *each.inputs.items())
    }
