"""Runs one shard's computation for every shard of a TPU graph.

The devices each take an equal number of shards, under `shard_map`. A device runs a few small ones abreast, under
`vmap`. Otherwise they run in turn, as far as the next collective, and what they sum is added up on the way. So a
device holds one shard's gradients at a time, as a TPU's core did.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from ferry_graph.values import Tensor

MAX_ABREAST = 8  # shards on one device
MAX_ABREAST_BYTES = 8 << 30  # of all their tensors together, before XLA fuses any

_LOCAL = "shard"  # the axis of one device's shards

Tree = Any


@dataclass(frozen=True)
class Spread:
    """The devices that share the shards. With `automatic`, XLA partitions the work, so shared values may be split."""

    mesh: Mesh
    automatic: bool = False


@dataclass(frozen=True)
class Shard:
    """What a computation knows of its shard, and its collectives."""

    index: Tensor = 0
    spread: Spread | None = None  # if there are several devices
    local: int = 1  # shards on each device

    @property
    def count(self) -> int:
        return self.local * (self.spread.mesh.size if self.spread else 1)

    @property
    def _axes(self) -> list[str]:
        return [*([_LOCAL] if self.local > 1 else []), *(self.spread.mesh.axis_names if self.spread else ())]

    @property
    def device_axis(self) -> str | None:
        """If each shard is a device, the axis over which any of XLA's own collectives can run."""
        return self._axes[0] if self.spread and not self.spread.automatic and self.local == 1 else None

    def sum(self, value: Tensor) -> Tensor:
        return functools.reduce(jax.lax.psum, self._axes, value)

    def gather(self, value: Tensor) -> Tensor:
        """Every shard's value, along a new first axis."""
        return functools.reduce(jax.lax.all_gather, self._axes, value).reshape(self.count, *value.shape)

    def on_own_device(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """For what XLA cannot partition by itself."""
        if not self.spread or not self.spread.automatic:
            return function
        return jax.shard_map(function, mesh=self.spread.mesh, in_specs=P(), out_specs=P(), check_vma=False)


def on_each_shard(
    function: Callable[[Shard, Tree, Tree], tuple[Tree, Tree]],
    own: Tree,
    shared: Tree,
    shards: int,
    spread: Spread | None = None,
) -> tuple[Tree, Tree]:
    """`function(shard, own, shared)` returns the same pair: what is each shard's own, and what is alike on all.

    Outside it, what is their own has a leading axis for the shards.
    """
    spread = spread if spread and spread.mesh.size > 1 else None
    local = shards // (spread.mesh.size if spread else 1)

    def on_device(own: Tree, shared: Tree) -> tuple[Tree, Tree]:
        stacked, alike = _on_one_device(
            lambda index, own: function(Shard(index, spread, local), own, shared), own, local
        )
        return stacked, first(alike)

    own = jnp.arange(shards, dtype=np.int32), own
    if not spread:
        return on_device(own, shared)
    (axis,) = spread.mesh.axis_names
    if not spread.automatic:
        specs = P(axis), P()
        return jax.shard_map(on_device, mesh=spread.mesh, in_specs=specs, out_specs=specs, check_vma=False)(
            own, shared
        )
    own = jax.tree.map(lambda x: x.reshape(shards // local, local, *x.shape[1:]), own)
    own = jax.lax.with_sharding_constraint(own, jax.NamedSharding(spread.mesh, P(axis)))
    stacked, alike = jax.vmap(on_device, (0, None), axis_name=axis, spmd_axis_name=axis)(own, shared)
    return jax.tree.map(lambda x: x.reshape(shards, *x.shape[2:]), stacked), first(alike)


def first(stacked: Tree) -> Tree:
    return jax.tree.map(lambda x: x[0], stacked)


def _on_one_device(function: Callable[..., Tree], arguments: tuple[Tree, ...], count: int) -> Tree:
    """Like `vmap`, with `_LOCAL` as the name of the axis."""
    if count == 1:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], function(*first(arguments)))
    traced, shapes = jax.make_jaxpr(function, axis_env=[(_LOCAL, count)], return_shape=True)(
        *first(arguments)
    )
    results = (x.aval for equation in traced.jaxpr.eqns for x in equation.outvars)
    size = sum(x.size * x.dtype.itemsize for x in results)
    if count <= MAX_ABREAST and count * size <= MAX_ABREAST_BYTES:
        leaves = jax.vmap(core.jaxpr_as_fun(traced), axis_name=_LOCAL)(*jax.tree.leaves(arguments))
    else:
        leaves = _in_turn(traced, jax.tree.leaves(arguments), count)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


# The kinds of stage, which follow each other in this order, round after round.
_ONCE, _IN_TURN, _ABREAST = _KINDS = range(3)


def _in_turn(traced: core.ClosedJaxpr, arguments: Sequence[Tensor], count: int) -> list[Tensor]:
    """Each equation runs in the first stage that can take it: once if no shard has its own inputs to it, abreast
    if the shards talk in it, and otherwise in turn. A sum over the shards ends a stage that is run in turn.
    """
    jaxpr = traced.jaxpr
    own, ready = set(jaxpr.invars), defaultdict[core.Var, int](int)
    stages: dict[int, list[core.JaxprEqn]] = defaultdict(list)
    last_use: dict[core.Var, float] = defaultdict(int)
    for equation in jaxpr.eqns:
        inputs, is_sum = _variables(equation.invars), _is_sum(equation)
        kind = (
            _IN_TURN
            if is_sum
            else _ABREAST
            if _talks(equation)
            else _ONCE
            if own.isdisjoint(inputs)
            else _IN_TURN
        )
        stage = max((ready[each] for each in inputs), default=0)
        stage += (kind - stage) % len(_KINDS)
        stages[stage].append(equation)
        ready.update(dict.fromkeys(equation.outvars, stage + is_sum))
        last_use.update({each: max(last_use[each], stage) for each in inputs})
        own.update(() if is_sum or kind == _ONCE else equation.outvars)
    last_use.update(dict.fromkeys(_variables(jaxpr.outvars), np.inf))

    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))
    for stage, equations in sorted(stages.items()):
        sums = [each for each in equations if _is_sum(each)]
        others = [each for each in equations if not _is_sum(each)]
        inputs = [x for x in _variables(x for each in equations for x in each.invars) if x in values]
        kept = [x for each in others for x in each.outvars if last_use[x] > stage]
        terms = [x for each in sums for x in each.invars]
        stacked, shared = [x for x in inputs if x in own], [x for x in inputs if x not in own]
        part = jaxpr.replace(constvars=shared, invars=stacked, outvars=kept + terms, eqns=others)
        run = core.jaxpr_as_fun(core.ClosedJaxpr(part, [values[x] for x in shared]))
        given = [values[x] for x in stacked]
        if stage % len(_KINDS) == _ONCE:
            results = run()
        elif stage % len(_KINDS) == _ABREAST:
            results = jax.vmap(run, axis_name=_LOCAL, axis_size=count)(*given)
        else:
            results = _scan(run, given, [x.aval for x in terms], count)
        values.update(zip([*kept, *(x for each in sums for x in each.outvars)], results, strict=True))

    def stack(x: Any) -> Tensor:
        is_variable = bool(_variables([x]))
        value = values[x] if is_variable else jnp.asarray(x.val, x.aval.dtype)
        return value if is_variable and x in own else jnp.broadcast_to(value, (count, *value.shape))

    return list(map(stack, jaxpr.outvars))


def _scan(
    run: Callable[..., list[Tensor]], stacked: list[Tensor], terms: list[Any], count: int
) -> list[Tensor]:
    """The results of `run`, stacked. But the last, whose types are `terms`, are summed."""

    def turn(totals: list[Tensor], arguments: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = run(*arguments)
        kept = len(results) - len(terms)
        return [total + term for total, term in zip(totals, results[kept:], strict=True)], results[:kept]

    # Half precision would lose the later terms.
    zeros = [
        jnp.zeros(x.shape, np.float32 if x.dtype in (jnp.bfloat16, np.float16) else x.dtype) for x in terms
    ]
    totals, kept = jax.lax.scan(turn, zeros, stacked, count)
    return [*kept, *(total.astype(x.dtype) for total, x in zip(totals, terms, strict=True))]


def _variables(atoms: Iterable[Any]) -> list[core.Var]:
    return list(dict.fromkeys(each for each in atoms if isinstance(each, core.Var)))


def _is_sum(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name == "psum" and equation.params["axes"] == (_LOCAL,)


def _talks(equation: core.JaxprEqn) -> bool:
    return any(_is_sum(each) or each.params.get("axis_name") == (_LOCAL,) for each in _within(equation))


def _within(equation: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield equation
    for jaxpr in core.jaxprs_in_params(equation.params):
        for each in jaxpr.eqns:
            yield from _within(each)
