"""Ops that join, split, pad and reorder tensors, or hand them on, perhaps after a check."""

from __future__ import annotations

import itertools
import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.ops.maths import conjugate
from ferry_graph.ops.registry import op
from ferry_graph.values import Check, Tensor, Unsupported, ints, is_static, static


@op("Pack")
def pack(*tensors: Tensor, xp: ModuleType, axis: int = 0) -> Tensor:
    return xp.stack(tensors, axis)


@op("Unpack")
def unpack(x: Tensor, *, xp: ModuleType, axis: int = 0) -> list[Tensor]:
    return [part.squeeze(axis) for part in xp.split(x, x.shape[axis], axis)] if x.shape[axis] else []


@op("ConcatV2")
def concat_v2(*inputs: Tensor, xp: ModuleType) -> Tensor:
    return xp.concatenate(inputs[:-1], *ints(inputs[-1]))


@op("Concat")
def concat(axis: Tensor, *tensors: Tensor, xp: ModuleType) -> Tensor:
    return xp.concatenate(tensors, *ints(axis))


@op("ParallelConcat")
def parallel_concat(*tensors: Tensor, xp: ModuleType) -> Tensor:
    return xp.concatenate(tensors)


@op("Split")
def split(axis: Tensor, x: Tensor, *, xp: ModuleType, num_split: int) -> list[Tensor]:
    return xp.split(x, num_split, *ints(axis))


@op("SplitV")
def split_v(x: Tensor, sizes: Tensor, axis: Tensor, *, xp: ModuleType) -> list[Tensor]:
    (along,) = ints(axis)
    rest = x.shape[along] - sum(size for size in ints(sizes) if size != -1)
    if rest < 0 or (rest and -1 not in ints(sizes)):
        raise Unsupported(f"its sizes do not add up to {x.shape[along]}")
    ends = itertools.accumulate(rest if size == -1 else size for size in ints(sizes)[:-1])
    return xp.split(x, list(ends), along)


@op("Transpose")
def transpose(x: Tensor, permutation: Tensor) -> Tensor:
    return x.transpose(ints(permutation))


@op("ConjugateTranspose")
def conjugate_transpose(x: Tensor, permutation: Tensor) -> Tensor:
    return conjugate(x).transpose(ints(permutation))


@op("Tile")
def tile(x: Tensor, multiples: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.tile(x, ints(multiples))


@op("ReverseV2")
def reverse_v2(x: Tensor, axes: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.flip(x, ints(axes))


@op("Reverse")
def reverse(x: Tensor, flags: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.flip(x, ints(np.flatnonzero(static(flags))))


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, check: Check, seq_dim: int, batch_dim: int = 0) -> Tensor:
    if seq_dim == batch_dim:
        raise Unsupported(f"batch_dim == seq_dim == {seq_dim}")
    check(
        ((lengths >= 0) & (lengths <= x.shape[seq_dim])).all(),
        f"seq_lens is not in [0, input.dims({seq_dim})]",
    )

    def one(sequence: Tensor, length: Tensor) -> Tensor:
        steps = jnp.arange(x.shape[seq_dim], dtype=np.int32)
        order = jnp.where(steps < length, length - 1 - steps, steps)
        return jnp.take(sequence, order, seq_dim - (batch_dim < seq_dim), mode="clip")

    return jax.vmap(one, (batch_dim, 0), batch_dim)(x, lengths)


@op("Roll")
def roll(x: Tensor, shifts: Tensor, axes: Tensor, *, xp: ModuleType) -> Tensor:
    for shift, axis in zip(shifts.reshape(-1), ints(axes), strict=True):
        x = xp.roll(x, shift, axis)
    return x


def pairs(paddings: Tensor) -> list[tuple[int, int]]:
    """A static matrix of what goes before and after each axis."""
    return [(before, after) for before, after in static(paddings).tolist()]


@op("Pad", "PadV2")
def pad(x: Tensor, paddings: Tensor, value: Tensor = 0, *, xp: ModuleType) -> Tensor:
    return xp.pad(x, pairs(paddings), constant_values=value) if x.ndim else x


@op("MirrorPad")
def mirror_pad(x: Tensor, paddings: Tensor, *, xp: ModuleType, mode: str) -> Tensor:
    if any(
        max(pair) > size - (mode == "REFLECT") and max(pair)
        for size, pair in zip(x.shape, pairs(paddings), strict=True)
    ):
        raise Unsupported("its paddings are more than there is to mirror")
    return xp.pad(x, pairs(paddings), mode.lower()) if x.ndim else x


@op("MirrorPadGrad")
def mirror_pad_grad(dy: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    sizes = [size - sum(pair) for size, pair in zip(dy.shape, pairs(paddings), strict=True)]
    _, backward = jax.vjp(lambda x: mirror_pad(x, paddings, xp=jnp, mode=mode), jnp.zeros(sizes, dy.dtype))
    return backward(dy)[0]


@op("SpaceToBatchND")
def space_to_batch_nd(x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    blocks = ints(block_shape)
    rank, rest = len(blocks), x.shape[1 + len(blocks) :]
    x = jnp.pad(x, [(0, 0), *pairs(paddings), *[(0, 0)] * len(rest)])
    counts = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    tiled = x.reshape(len(x), *itertools.chain(*zip(counts, blocks, strict=True)), *rest)
    moved = jnp.moveaxis(tiled, range(2, 2 * rank + 1, 2), range(rank))
    return moved.reshape(len(x) * math.prod(blocks), *counts, *rest)


@op("BatchToSpaceND")
def batch_to_space_nd(x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    blocks = ints(block_shape)
    rank, batch = len(blocks), len(x) // math.prod(blocks)
    sizes = [count * block for count, block in zip(x.shape[1:], blocks, strict=False)]
    tiled = jnp.moveaxis(x.reshape(*blocks, batch, *x.shape[1:]), range(rank), range(2, 2 * rank + 1, 2))
    kept = [slice(before, size - after) for size, (before, after) in zip(sizes, pairs(crops), strict=True)]
    return tiled.reshape(batch, *sizes, *x.shape[1 + rank :])[:, *kept]


@op("SpaceToBatch")
def space_to_batch(x: Tensor, paddings: Tensor, *, block_size: int) -> Tensor:
    return space_to_batch_nd(x, np.full(2, block_size), paddings)


@op("BatchToSpace")
def batch_to_space(x: Tensor, crops: Tensor, *, block_size: int) -> Tensor:
    return batch_to_space_nd(x, np.full(2, block_size), crops)


def channel_axis(data_format: str) -> int:
    if data_format not in ("NHWC", "NCHW", "NDHWC", "NCDHW"):
        raise Unsupported(f"its data_format is {data_format}")
    return 1 if data_format.startswith("NC") else -1


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, block_size: int, data_format: str = "NHWC") -> Tensor:
    x = jnp.moveaxis(x, channel_axis(data_format), -1)
    batch, height, width, depth = x.shape
    rows, columns = height // block_size, width // block_size
    x = x.reshape(batch, rows, block_size, columns, block_size, depth).swapaxes(2, 3)
    return jnp.moveaxis(x.reshape(batch, rows, columns, block_size**2 * depth), -1, channel_axis(data_format))


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, block_size: int, data_format: str = "NHWC") -> Tensor:
    x = jnp.moveaxis(x, channel_axis(data_format), -1)
    (batch, rows, columns), depth = x.shape[:3], x.shape[3] // block_size**2
    x = x.reshape(batch, rows, columns, block_size, block_size, depth).swapaxes(2, 3)
    x = x.reshape(batch, rows * block_size, columns * block_size, depth)
    return jnp.moveaxis(x, -1, channel_axis(data_format))


@op("Identity", "Snapshot", "DeepCopy", "GuaranteeConst", "PreventGradient")
def identity(x: Tensor) -> Tensor:
    return x


@op("EnsureShape")
def ensure_shape(x: Tensor, *, check: Check, shape: tuple[int | None, ...] | None) -> Tensor:
    if shape is not None:
        fits = len(shape) == x.ndim and all(
            size in (None, own) for size, own in zip(shape, x.shape, strict=True)
        )
        check(np.bool_(fits), f"Shape of tensor {x.shape} is not compatible with expected shape {shape}")
    return x


@op("IdentityN")
def identity_n(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


@op("StopGradient")
def stop_gradient(x: Tensor) -> Tensor:
    return x if is_static(x) else jax.lax.stop_gradient(x)


@op("CheckNumerics")
def check_numerics(x: Tensor, *, xp: ModuleType, check: Check, message: str) -> Tensor:
    check(~xp.isnan(x).any(), f"{message} : Tensor had NaN values")
    check(~xp.isinf(x).any(), f"{message} : Tensor had Inf values")
    return x
