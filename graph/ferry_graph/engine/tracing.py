"""One or more calls of a graph as a pure function of its variables, which JAX can trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_core.errors import JobFailed, UserError
from ferry_graph import blocks, calling
from ferry_graph.analysis.inputs import find_inputs
from ferry_graph.engine import interpreter
from ferry_graph.engine.context import FAILURE, NO_FAILURE, OVERFLOW, SHARD_AXIS, Context, Memory, Trace
from ferry_graph.engine.dynamic.bounds import plain
from ferry_graph.engine.dynamic.masking import masked
from ferry_graph.feeding import Call
from ferry_graph.graph import Graph
from ferry_graph.protos import STRING
from ferry_graph.support import check_runnable
from ferry_graph.values import Padded, Tensor, Unsupported, is_static

_LEAST_GUESS = 16


class CheckFailed(JobFailed):
    """What TensorFlow would have raised at `node`: an assertion, or an index out of range."""

    def __init__(self, graph: Graph, node: str, message: str) -> None:
        super().__init__(f"{graph.path}: {node}: {message}")
        self.node, self.message = node, message


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Outcome:
    """With several shards, a value from inside the TPU's computation has a leading axis for them."""

    names: tuple[str, ...] = field(metadata={"static": True})
    values: list[Tensor | Padded]
    taken: list[Tensor | None]  # for a value inside a cond, whether its branch ran
    variables: dict[str, Tensor]  # those that were written
    failure: (
        Tensor | None
    )  # the first failed check's place in `messages`, or past them; None if there are no checks
    overflow: Tensor | None  # whether it must be traced again with more `room`; None if nothing was guessed
    messages: tuple[str, ...] = field(metadata={"static": True})

    @property
    def ok(self) -> Tensor:
        return (True if self.failure is None else self.failure == NO_FAILURE) & (
            True if self.overflow is None else ~self.overflow
        )

    def updated(self, variables: Mapping[str, Tensor], only_if: Tensor = None) -> dict[str, Tensor]:
        """`variables` after the run. A condition costs a copy of an optimizer's state, in each step."""
        after = {**variables, **self.variables}
        for name in self.variables if only_if is not None else ():
            if name in variables and variables[name].shape == after[name].shape:
                after[name] = jnp.where(only_if, after[name], variables[name])
        return after

    def checks(self) -> Outcome:
        return replace(self, names=(), values=[], taken=[], variables={})

    def raise_failure(self, graph: Graph) -> None:
        if self.failure is not None and (failure := int(self.failure)) < len(self.messages):
            raise CheckFailed(graph, *self.messages[failure].split(": ", 1))

    def filled(self) -> dict[str, Tensor]:
        """The values as plain arrays, for a caller that is itself traced.

        Padding is 0. If a check failed, or a value's branch was not taken, it is NaN, or the lowest integer.
        """

        def fill(value: Tensor, taken: Tensor | None) -> Tensor:
            if isinstance(value, Padded):
                is_sharded = len(value.sizes) < value.data.ndim
                value = jax.vmap(masked, (0, None))(value, 0) if is_sharded else masked(value, 0)
            kind = value.dtype.kind
            blank = False if kind == "b" else np.iinfo(value.dtype).min if kind in "iu" else np.nan
            return jnp.where(self.ok & (taken is None or taken.all()), value, blank)

        return dict(zip(self.names, map(fill, self.values, self.taken), strict=True))


def run_calls(
    graph: Graph,
    calls: Sequence[Call],
    variables: Mapping[str, Tensor],
    feeds: Sequence[Mapping[str, Tensor]],
    key: jax.Array,
    constants: Mapping[str, np.ndarray] | None = None,
    *,
    everything: bool = False,
    room: int = 1,
    differentiable: bool = False,
) -> Outcome:
    """Run the calls in order, each with its own feeds. Any tensor can be fed, and `constants` are folded.

    A tensor that is fed inside a loop has that value in each iteration. With several shards, what is fed inside the
    TPU's computation has a leading axis for them, and the variables are those of the first shard, as on a TPU.
    `everything` also fetches each tensor of numbers outside the loops, in the order in which they are computed.
    `differentiable` gives loops a form that `jax.grad` takes, where their length is bounded.
    """
    constants = constants or {}
    planned = [_plan(graph, call, {*constants, *fed}) for call, fed in zip(calls, feeds, strict=True)]
    is_replicated = any(
        node.replicated for call in calls for node in graph.needed([*call.targets, *call.fetches])
    )
    shards = graph.shards if is_replicated else 1
    longest = max((size for fed in feeds for value in fed.values() for size in value.shape), default=0)
    messages: list[str] = []

    def on_one_shard(feeds: Sequence[Mapping[str, Tensor]]) -> Outcome:
        state: dict[Any, Any] = {**variables, FAILURE: NO_FAILURE, OVERFLOW: np.False_}
        written: set[Any] = set()
        fetched: dict[str, Any] = {}
        for index, (block, fed) in enumerate(zip(planned, feeds, strict=True)):
            own_key, guess = jax.random.fold_in(key, index), max(longest, _LEAST_GUESS)
            trace = Trace(graph, {**constants, **fed}, own_key, shards, guess, room, differentiable, messages)
            context = Context(trace, Memory(state))
            fetched |= _fetch(context, block, everything)
            # TensorArrays and stacks last for one call.
            lasting = [key for key in context.memory.writes if isinstance(key, str) or key in state]
            state = state | {name: context.memory.read(name) for name in lasting}
            written |= context.memory.writes.keys()
        return Outcome(
            tuple(fetched),
            [value for value, _ in fetched.values()],
            [taken for _, taken in fetched.values()],
            {name: jnp.asarray(state[name]) for name in written if isinstance(name, str)},
            state[FAILURE] if FAILURE in written else None,
            state[OVERFLOW] if OVERFLOW in written else None,
            tuple(messages),
        )

    feeds = [{name: _as_fed(graph, name, value) for name, value in fed.items()} for fed in feeds]
    try:
        with jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"] or "float32"):
            return on_one_shard(feeds) if shards == 1 else _on_each_shard(graph, on_one_shard, feeds)
    except Unsupported as error:
        raise UserError(f"cannot be run: {error}", graph.path) from error


def _plan(graph: Graph, call: Call, fed: set[str]) -> blocks.Block:
    wanted = [*call.targets, *call.fetches]
    check_runnable(graph, graph.needed(wanted, fed))
    if absent := [each.name for each in find_inputs(graph, wanted, fed)]:
        raise UserError(f"needs a value for {', '.join(absent)}", graph.path)
    frames = blocks.find_frames(graph.nodes)
    if looped := [each.name for each in find_inputs(graph, wanted) if frames[graph.node(each.name).name]]:
        raise UserError(
            f"reads new data in each iteration of a loop, at {looped[0]}, which ferry cannot feed", graph.path
        )
    try:
        return blocks.schedule(graph.nodes, call.fetches, call.targets, fed)
    except (ValueError, LookupError) as error:
        raise UserError(f"cannot be run: {error}", graph.path) from error


def _as_fed(graph: Graph, name: str, value: Tensor) -> Tensor:
    declared = graph.node(name).attrs.get("dtype")
    return jnp.asarray(value, calling.narrowed(declared) if declared else None)


def _fetch(context: Context, block: blocks.Block, everything: bool) -> dict[str, tuple[Any, Tensor | None]]:
    edges = interpreter.edges_of(block, context)
    fetched = {}
    for name in dict.fromkeys([*(name for name in edges if everything and ":" in name), *block.results]):
        edge = edges[name]
        value: Any = edge and plain(
            replace(context, after=edge.after).value(edge.value, resources=name in block.results)
        )
        if edge and (isinstance(value, Padded | jax.Array) or (is_static(value) and value.dtype != STRING)):
            fetched[name] = (
                jax.tree.map(jnp.asarray, value),
                context.holds(edge.guard) if edge.guard else None,
            )
        elif name in block.results:
            raise Unsupported(
                f"{name} is not a tensor of numbers" if edge else f"{name} is in a branch that is not taken"
            )
    return fetched


def _on_each_shard(graph: Graph, run: Any, feeds: Sequence[Mapping[str, Tensor]]) -> Outcome:
    axes = [{name: 0 if graph.node(name).replicated else None for name in fed} for fed in feeds]
    outcome = jax.vmap(run, (axes,), axis_name=SHARD_AXIS, axis_size=graph.shards)(feeds)

    def first(value: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[0], value)

    def of_tensors(values: list[Any]) -> list[Any]:
        pairs = zip(outcome.names, values, strict=True)
        return [value if graph.node(name).replicated else first(value) for name, value in pairs]

    failure, overflow = jax.tree.map(jnp.min, outcome.failure), jax.tree.map(jnp.any, outcome.overflow)
    values, taken, variables = of_tensors(outcome.values), of_tensors(outcome.taken), first(outcome.variables)
    return Outcome(outcome.names, values, taken, variables, failure, overflow, outcome.messages)
