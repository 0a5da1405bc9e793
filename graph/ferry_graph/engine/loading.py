"""`ferry.load_graph`: a TF1 graph as pure JAX functions of its variables."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_core.errors import JobFailed, UserError
from ferry_graph import Call, Graph, Step, check_runnable, engine, feeding, find_step, read_graph
from ferry_graph.analysis.inputs import find_inputs
from ferry_graph.graph import tensor_name

STEPS = "_steps"  # no TensorFlow name starts with an underscore

State = dict[str, jax.Array]
Batch = Mapping[str, Any]


def load_graph(
    run: str | os.PathLike[str],
    *,
    loss: str | None = None,
    train_op: str | Sequence[str] | None = None,
    feed: Mapping[str, Any] | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    room: int = 1,
) -> LoadedGraph:
    """Read a run's folder, a checkpoint, a `.meta`, a frozen `.pb` or a TF1 SavedModel. See docs/api.md."""
    graph = read_graph(run)
    train_ops = train_op.split(",") if isinstance(train_op, str) else train_op
    constants = feeding.as_constants(graph, feed or {})
    return LoadedGraph(
        graph, lambda: find_step(graph, loss, train_ops, feed, learning_rate), constants, seed, room
    )


class LoadedGraph:
    def __init__(
        self,
        graph: Graph,
        find: Callable[[], Step],
        constants: Mapping[str, np.ndarray],
        seed: int,
        room: int,
    ) -> None:
        self._graph, self._find, self._constants, self._seed, self._room = graph, find, constants, seed, room
        self._names = _signature(graph)
        self._planned: dict[Any, list[Call]] = {}
        self.trainable = tuple(name for name, variable in graph.variables.items() if variable.trainable)

    @cached_property
    def state(self) -> State:
        """Each variable by name, and under `_steps` how many steps have been taken, which decides the random draws."""
        state = {STEPS: jnp.zeros((), np.uint32)}
        for name, value in engine.initial_state(self._graph, seed=self._seed).items():
            state[name] = jnp.asarray(value)
            if value.dtype.kind in "iu" and not np.array_equal(state[name], value):
                raise UserError(f"needs 64 bits for {name}", self._graph.path, hint="use jax.enable_x64()")
        return state

    @cached_property
    def step(self) -> Callable[[State, Batch], tuple[State, jax.Array]]:
        """`step(state, batch)` gives the next state, and the loss."""
        step = self._find()
        check_runnable(self._graph, step.nodes)

        @jax.jit
        def run(state: State, feeds: list[dict[str, Any]]) -> tuple[State, jax.Array, engine.Outcome]:
            outcome = self._run(step.calls, state, feeds, step.constants)
            loss = outcome.filled()[step.loss]
            is_sharded = self._graph.shards > 1 and self._graph.node(step.loss).replicated
            after = outcome.updated(state, outcome.ok) | {STEPS: state[STEPS] + jnp.uint32(outcome.ok)}
            return after, jnp.mean(loss[0] if is_sharded else loss), outcome.checks()

        def checked(state: State, batch: Batch) -> tuple[State, jax.Array]:
            state, loss, checks = run(state, self._deal(step.calls, batch, step.constants))
            self._raise_failure(checks)
            return state, loss

        return checked

    def function(self, *tensors: str) -> Callable[[State, Batch], Any]:
        """`function(state, batch)` gives that tensor, or a tuple of several. What the graph writes is dropped."""
        names = tuple(self._names.get(name) or tensor_name(name) for name in tensors)
        for name in names:
            self._graph.node(name)

        @jax.jit
        def run(state: State, feeds: list[dict[str, Any]]) -> tuple[tuple[jax.Array, ...], engine.Outcome]:
            outcome = self._run([Call((), names, ())], state, feeds, self._constants)
            values = outcome.filled()
            return tuple(values[name] for name in names), outcome.checks()

        def checked(state: State, batch: Batch) -> Any:
            values, checks = run(state, self._deal([Call((), names, ())], batch, self._constants))
            self._raise_failure(checks)
            return values[0] if len(names) == 1 else values

        return checked

    def _deal(
        self, calls: Sequence[Call], batch: Batch, constants: Mapping[str, np.ndarray]
    ) -> list[dict[str, Any]]:
        """A key that names a tensor inside the graph replaces it, so the inputs above it are not needed."""
        graph, features = self._graph, self._features
        given = {
            self._names.get(key) or features.get(key) or tensor_name(key): value
            for key, value in batch.items()
        }
        inner = {name for name in given if not feeding.is_input(graph.node(name))}
        if (key := (tuple(calls), frozenset(inner))) not in self._planned:
            self._planned[key] = [
                Call(
                    call.targets,
                    call.fetches,
                    find_inputs(graph, [*call.targets, *call.fetches], {*constants, *inner}),
                )
                for call in calls
            ]
        return feeding.deal(graph, self._planned[key], given)

    @cached_property
    def _features(self) -> dict[str | None, str]:
        return feeding.features(self._graph)

    def _run(
        self,
        calls: Sequence[Call],
        state: State,
        feeds: list[dict[str, Any]],
        constants: Mapping[str, np.ndarray],
    ) -> engine.Outcome:
        key = jax.random.fold_in(jax.random.key(self._seed), state.get(STEPS, 0))
        return engine.run_calls(
            self._graph, calls, state, feeds, key, constants, room=self._room, differentiable=True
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
