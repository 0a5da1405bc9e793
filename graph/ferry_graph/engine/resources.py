"""Constants, variables, and the ops through which a TPU's shards talk."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph import calling, opsets
from ferry_graph.engine.context import SHARD_AXIS, Context, Ref
from ferry_graph.engine.dynamic.bounds import plain
from ferry_graph.engine.interpreter import compute, special
from ferry_graph.values import Tensor, Unsupported, static

_ENDLESS = 1 << 62  # from here on, an int64 stands for "to the end"


@special("Const", "HostConst")
def const(context: Context) -> list[Any]:
    value = context.attrs["value"]
    if value.dtype == np.int64 and calling.narrowed(value.dtype) != np.int64:
        clipped = value.clip(np.iinfo(np.int32).min, np.iinfo(np.int32).max)
        if ((clipped != value) & (value > -_ENDLESS) & (value < _ENDLESS)).any():
            raise Unsupported("its value needs 64 bits, so call it under jax.enable_x64()")
        return [clipped]
    return [value]


@special(*opsets.VARIABLES)
def variable(context: Context) -> list[Any]:
    return [Ref(context.node.name, resource=context.node.op == "VarHandleOp")]


@special("ReadVariableOp")
def read(context: Context, handle: Ref) -> list[Any]:
    return [context.value(handle, resources=True)]


@special("ResourceGather")
def gather(context: Context, handle: Ref, indices: Tensor) -> list[Any]:
    return _as(context, "GatherV2", handle, indices)


@special("ResourceGatherNd")
def gather_nd(context: Context, handle: Ref, indices: Tensor) -> list[Any]:
    return _as(context, "GatherNd", handle, indices)


def _as(context: Context, op: str, handle: Ref, indices: Tensor) -> list[Any]:
    context.node = replace(context.node, op=op)
    return compute(context, [context.value(handle, resources=True), indices])


@special("VariableShape")
def variable_shape(context: Context, handle: Ref) -> list[Any]:
    return [np.array(context.value(handle, resources=True).shape, context.attrs.get("out_type", np.int32))]


@special("IsVariableInitialized", "VarIsInitializedOp", refs=True)
def is_initialized(context: Context, handle: Ref) -> list[Any]:
    return [np.bool_(context.memory.read(handle.name) is not None)]


# The whole graph is traced under one `vmap` over the shards. What does not depend on a shard is computed once.
def _shard(context: Context) -> Tensor:
    return jax.lax.axis_index(SHARD_AXIS) if context.trace.shards > 1 else np.int32(0)


def _of_each_shard(context: Context, value: Tensor) -> Tensor:
    value = jnp.asarray(plain(value))
    return jax.lax.all_gather(value, SHARD_AXIS) if context.trace.shards > 1 else value[None]


def _groups(context: Context, assignment: Tensor) -> np.ndarray:
    """For each shard, the shards of its group."""
    groups = static(assignment)
    if sorted(groups.flat) != list(range(context.trace.shards)):
        raise Unsupported(f"its groups are not a division of {context.trace.shards} shards")
    return groups[np.argsort(groups, axis=None) // groups.shape[1]]


@special("TPUReplicatedInput", refs=True)
def replicated_input(context: Context, *values: Any) -> list[Any]:
    if all(value is values[0] for value in values):
        return [values[0]]
    return [jnp.stack([plain(context.value(value)) for value in values])[_shard(context)]]


@special("TPUReplicatedOutput")
def replicated_output(context: Context, value: Tensor) -> list[Any]:
    return list(_of_each_shard(context, value))


@special("XlaReplicaId")
def replica_id(context: Context) -> list[Any]:
    return [_shard(context)]


@special("CrossReplicaSum")
def cross_replica_sum(context: Context, value: Tensor, assignment: Tensor) -> list[Any]:
    if context.trace.shards == 1:
        return [value]
    groups = _groups(context, assignment)
    if groups.shape[1] == context.trace.shards:
        return [jax.lax.psum(jnp.asarray(plain(value)), SHARD_AXIS)]
    return [_of_each_shard(context, value)[jnp.asarray(groups)[_shard(context)]].sum(0, value.dtype)]


@special("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")
def filter_gradient(context: Context, x: Any, shape: Any, dy: Any) -> list[Any]:
    """Under `vmap` this is one grouped convolution, which takes a CPU five times as long as one for each shard."""
    is_plain = isinstance(x, jax.Array) and isinstance(dy, jax.Array)
    if (
        context.trace.shards == 1
        or context.trace.differentiable
        or jax.default_backend() != "cpu"
        or not is_plain
    ):
        return compute(context, [x, shape, dy])

    @jax.custom_batching.custom_vmap
    def gradient(x: Tensor, dy: Tensor) -> Tensor:
        return context.call([x, shape, dy])[0]

    @gradient.def_vmap
    def shard_by_shard(count: int, batched: list[bool], *inputs: Tensor) -> tuple[Tensor, bool]:
        shards = (
            [x[at] if own else x for x, own in zip(inputs, batched, strict=True)] for at in range(count)
        )
        return jnp.stack([gradient(*each) for each in shards]), True

    return [gradient(x, dy)]


@special("AllToAll")
def all_to_all(context: Context, value: Tensor, assignment: Tensor) -> list[Any]:
    groups, shard = _groups(context, assignment), _shard(context)
    places = jnp.asarray([list(group).index(own) for own, group in enumerate(groups)])
    received = [
        jnp.stack(jnp.split(sent, context.attrs["split_count"], context.attrs["split_dimension"]))[
            places[shard]
        ]
        for sent in _of_each_shard(context, value)[jnp.asarray(groups)[shard]]
    ]
    return [jnp.concatenate(received, context.attrs["concat_dimension"])]


@special("CollectivePermute")
def collective_permute(context: Context, value: Tensor, pairs: Tensor) -> list[Any]:
    """A shard to which nothing is sent gets zeros."""
    sources = {target: source for source, target in static(pairs).tolist()}
    source = jnp.asarray([sources.get(shard, -1) for shard in range(context.trace.shards)])[_shard(context)]
    return [jnp.where(source < 0, jnp.zeros_like(value), _of_each_shard(context, value)[source])]
