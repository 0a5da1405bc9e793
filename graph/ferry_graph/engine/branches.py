"""One side of a cond as XLA's conditional, which skips it when it is not taken.

The side is traced as it would be without one, under its guard. All that it computes leaves the conditional, as zeros if
it was skipped, since a Merge or the gradient may ask for any of it later. JAX drops what nothing asks for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ferry_graph.engine import merging
from ferry_graph.engine.context import Context, Key, Memory
from ferry_graph.values import Tensor

Tree = TypeVar("Tree")
Write = tuple[Key, int]  # what was written, and the write's bit


def only_if(context: Context, predicate: Tensor, side: bool, run: Callable[[], Tree]) -> Tree:
    """`run()`, all of whose nodes have this side of `predicate` in their guards. It may write to memory."""
    if context.trace.shard.count > 1:  # which may go different ways, and wait for each other inside
        return run()
    memory, predicates = context.memory, context.trace.predicates
    lengths = {key: len(writes) for key, writes in memory.writes.items()}
    made: list[Any] = []

    def traced() -> tuple[list[Tensor], list[Any]]:
        predicates[id(predicate)] = np.bool_(side)
        try:
            leaves, structure = jax.tree.flatten(run())
        finally:
            predicates[id(predicate)] = predicate
        guards = {each for each in leaves if isinstance(each, frozenset)}
        arrays = {id(each): each for each in leaves if isinstance(each, jax.Array)}
        writes = _taken_back(memory, lengths)
        made.extend([leaves, structure, guards, arrays, list(writes)])
        return list(arrays.values()), [
            merging.unify(new, memory.read(key))[0] for (key, _), new in writes.items()
        ]

    closed, types = jax.make_jaxpr(traced, return_shape=True)()
    leaves, structure, guards, arrays, writes = made

    def skipped() -> list[Tensor]:
        blanks, written = merging.zeros(types)
        kept = [
            merging.unify(memory.read(key), blank)[0] for (key, _), blank in zip(writes, written, strict=True)
        ]
        return jax.tree.leaves((blanks, kept))

    results = jax.lax.cond(jnp.reshape(predicate, ()) == side, core.jaxpr_as_fun(closed), skipped)
    outputs, written = jax.tree.unflatten(jax.tree.structure(types), results)
    for (key, bit), value in zip(writes, written, strict=True):
        memory.writes.setdefault(key, []).append((bit, value))

    # What came from outside need not pass through, which would copy it.
    given = {id(name): value for name, value in zip(closed.jaxpr.constvars, closed.consts, strict=True)}
    outside = {
        identity: given.get(id(name), value)
        for identity, name, value in zip(arrays, closed.jaxpr.outvars, outputs, strict=False)
    }
    # The guards of nested conds name predicates that were computed inside.
    moved = {each: outside[each] for each in predicates if each in outside}
    predicates.update({id(value): value for value in moved.values()})
    renamed = {
        guard: frozenset((id(moved[x]) if x in moved else x, value) for x, value in guard) for guard in guards
    }
    return jax.tree.unflatten(
        structure, [renamed[x] if isinstance(x, frozenset) else outside.get(id(x), x) for x in leaves]
    )


def _taken_back(memory: Memory, lengths: dict[Key, int]) -> dict[Write, Any]:
    """Remove the writes that came after these many to each key."""
    taken = {
        (key, bit): value
        for key, writes in memory.writes.items()
        for bit, value in writes[lengths.get(key, 0) :]
    }
    memory.writes = {
        key: memory.writes[key][:length] for key, length in lengths.items() if key in memory.writes
    }
    return taken
