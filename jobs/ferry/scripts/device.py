"""The device's side of one `tf.Session`: it holds the variables, and runs its stage of each call."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ferry.scripts.planning import Part, Planner
from ferry.scripts.stores import Store
from ferry_convert.checkpoint import Tensors, without_bfloat16
from ferry_core.errors import JobFailed, UserError
from ferry_core.scripts import Computed, Growth, HostStage, Plan, Signature
from ferry_graph import Computation, opsets
from ferry_graph.analysis import calls
from ferry_graph.engine import loops
from ferry_graph.passes import streams, tpu_feeds
from ferry_graph.runner import Result
from ferry_graph.staging import stages

# An input that decides a shape is compiled in. Past this many values, the engine pads for it if it can.
MOST_FIXED_VALUES = 4
# On a CPU a compilation costs hundreds of steps, so a call gets this many, and one more for each hundred runs.
FREE_COMPILATIONS, RUNS_FOR_A_COMPILATION = 8, 100
# Iterations of a loop that the engine cannot keep as one. TensorFlow runs a longer one sooner.
MOST_UNROLLED = 8
LARGEST_SHAPE = 8  # elements
QUIET_NODES = 300  # a smaller computation compiles before anyone wonders


class User(Protocol):
    def note(self, text: str) -> None: ...

    def patiently(self, work: Callable[[], Result]) -> Result:
        """Do what may take minutes, so that it can be stopped."""


@dataclass
class _History:
    """Of one computation."""

    deciding: set[str]  # its inputs that may decide a shape
    is_seeded: bool  # whether the program gave all its random ops their seeds
    runs: int = 0
    compiled: set[Any] = field(default_factory=set)
    fixed: set[Any] = field(default_factory=set)
    can_pad: bool = True


class Device:
    """The script's process calls the public methods."""

    def __init__(self, planner: Planner, store: Store, seed: int, user: User) -> None:
        self.planner, self._store, self._seed, self._user = planner, store, seed, user
        self._histories: dict[Computation, _History] = {}

    def grow(self, growth: Growth) -> list[str]:
        lost = self.planner.grow(growth)
        self._store.expect(self.planner.graph)
        return lost

    def plan(self, signature: Signature, prefers_host: bool) -> Plan:
        return self.planner.plan(signature, prefers_host)

    def plan_in_parts(self, signature: Signature) -> Plan:
        return self.planner.plan_in_parts(signature)

    def on_host(self, number: int) -> HostStage | None:
        return self.planner.on_host(number)

    def learning_rate(self, train_op: str) -> str | None:
        return calls.learning_rate(self.planner.graph, train_op)

    def shard_copies(self) -> tuple[str, list[str]]:
        return tpu_feeds.shard_copies(self.planner.graph)

    def assign(self, values: Tensors) -> None:
        variables = self.planner.graph.variables
        self._store.assign({name: x.astype(variables[name].dtype, copy=False) for name, x in values.items()})

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        return {name: without_bfloat16(value) for name, value in self._store.read(names).items()}

    def run(self, number: int, inputs: Sequence[np.ndarray], call: int, counters: Sequence[str]) -> Computed:
        """`call` and the seed decide the random draws. The `counters` are read afterwards."""
        part = self.planner.parts[number]
        try:
            result = self._execute(part, part.batch(inputs), call)
            values = {name: self._first_shard(part, name, result[name]) for name in part.stage.outputs}
        except _KeepsChanging:
            return Computed(
                failure="its shapes keep changing, and each would be compiled anew", is_final=True
            )
        except UserError as error:  # what only tracing finds
            return Computed(failure=f"in JAX it {error.cause}", is_final=True)
        except NotImplementedError as error:  # a dtype or a layout that this device lacks
            return Computed(failure=f"JAX cannot compile it ({str(error).splitlines()[0]})", is_final=True)
        except KeyError as error:
            return Computed(failure=f"{error.args[0]} is in a branch that is not taken")
        except JobFailed as error:
            return Computed(failure=str(error).removeprefix(f"{part.computation.graph.path}: "))
        return Computed(values, self.read(counters))

    def _execute(self, part: Part, batch: Tensors, call: int) -> Result:
        history = self._history(part.computation)
        flags = {name: x for name, x in batch.items() if x.dtype == bool and not x.ndim}
        sizes = self._sizes(part, batch)
        history.runs += 1
        if sizes and history.can_pad and len(history.fixed | {_key(sizes)}) > MOST_FIXED_VALUES:
            try:
                return self._compiled(part, batch, flags, call)
            except UserError:
                history.can_pad = False
        history.fixed.add(_key(sizes))
        return self._compiled(part, batch, flags | sizes, call)

    def _sizes(self, part: Part, batch: Tensors) -> dict[str, np.ndarray]:
        deciding = self._history(part.computation).deciding
        return {name: x for name, x in batch.items() if name in deciding and x.size <= LARGEST_SHAPE}

    def _compiled(self, part: Part, batch: Tensors, fixed: Tensors, call: int) -> Result:
        history = self._histories[part.computation]
        variant = _key(fixed), tuple(x.shape for x in batch.values())
        is_new = variant not in history.compiled
        is_spent = len(history.compiled) >= FREE_COMPILATIONS + history.runs // RUNS_FOR_A_COMPILATION
        if is_new and is_spent and self._store.is_cpu and self.planner.can_leave(part):
            raise _KeepsChanging
        if is_new and len(part.computation.nodes) > QUIET_NODES:
            shapes = ", ".join(str(list(x.shape)) for x in batch.values() if x.ndim)
            again = f" again, for the shapes {shapes[:80]}" if history.compiled else ""
            self._user.note(f"Compiling {part.label} ({len(part.computation.nodes):,} nodes){again}")
        history.compiled.add(variant)
        rest = {name: x for name, x in batch.items() if name not in fixed}
        seed = 0 if history.is_seeded else self._seed
        execute: Callable[[], Result] = functools.partial(
            self._store.execute, part.computation, rest, fixed, seed, call
        )
        if not is_new:
            return execute()
        execute = _unrolling_little(execute) if self.planner.can_leave(part) else execute
        result, shards = self._user.patiently(execute), part.computation.graph.shards
        self._user.note(
            f"Running on {self._store.describe()}" + (f", as {shards} shards" if shards > 1 else "")
        )
        return result

    def _history(self, computation: Computation) -> _History:
        if computation not in self._histories:
            nodes = computation.graph.with_functions(computation.nodes)
            is_seeded = all(streams.seeds_of(node) for node in nodes if opsets.is_random(node.op))
            self._histories[computation] = _History(stages.deciding_shapes(computation), is_seeded)
        return self._histories[computation]

    def _first_shard(self, part: Part, name: str, value: np.ndarray) -> np.ndarray:
        graph = part.computation.graph
        return without_bfloat16(value[0] if graph.shards > 1 and graph.node(name).replicated else value)


class _KeepsChanging(Exception): ...


def _unrolling_little(execute: Callable[[], Result]) -> Callable[[], Result]:
    context = contextvars.copy_context()
    context.run(loops.MAX_UNROLLED.set, MOST_UNROLLED)
    return lambda: context.run(execute)


def _key(values: Tensors) -> tuple[Any, ...]:
    return tuple((name, value.tobytes()) for name, value in values.items())
