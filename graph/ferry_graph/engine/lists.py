"""TensorArrays and stacks, which live in memory behind a handle, and TensorLists, which are values.

All three hold `TensorList`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.engine import bounds, merging
from ferry_graph.engine.bounds import plain
from ferry_graph.engine.context import Context, Handle, Ref
from ferry_graph.engine.dynamic.masking import dims
from ferry_graph.engine.interpreter import special
from ferry_graph.engine.items import (
    check_index,
    end_of,
    gather,
    grown,
    joined,
    new_items,
    popped,
    pushed,
    put,
    row_numbers,
    rows_of,
    scatter,
    size_of,
    split,
    stacked,
    take,
    with_blank_rows,
)
from ferry_graph.engine.merging import TensorList, freeze
from ferry_graph.protos import OPAQUE
from ferry_graph.values import Padded, Tensor, Unsupported, is_static

FLOW = np.float32(0)  # TensorFlow orders a TensorArray's ops by passing this along


def _versions(op: str) -> tuple[str, ...]:
    """Those before V3, which came with TensorFlow 1.0, differ only in the type of their handle."""
    return op, f"{op}V2", f"{op}V3"


@special("StackClose", "StackCloseV2", *_versions("TensorArrayClose"))
def close(*_: Any) -> list[Any]:
    return []


@special("Stack", "StackV2")
def stack(context: Context, *_: Tensor) -> list[Any]:
    handle = Handle(context.path + context.node.name, len(context.loops))
    context.store(handle, new_items(context, np.int32(0)))
    return [handle]


@special("StackPush", "StackPushV2")
def push(context: Context, handle: Handle, value: Any) -> list[Any]:
    items = context.memory.read(handle)
    after = pushed(replace(context, guard=frozenset()), items, value, once_an_iteration=True)
    # What lies beyond the size does not matter, so only the size is subject to the guard.
    context.store(handle, replace(after, size=_guarded(context, after.size, items.size)))
    return [value]


@special("StackPop", "StackPopV2")
def pop(context: Context, handle: Handle) -> list[Any]:
    items = context.memory.read(handle)
    after, value = popped(items)
    context.store(handle, replace(after, size=_guarded(context, after.size, items.size)))
    return [value]


def _guarded(context: Context, new: Any, old: Any) -> Any:
    return merging.choose(context.holds(context.guard), new, old) if context.guard else new


@special(*_versions("TensorArray"))
def array(context: Context, size: Tensor) -> list[Any]:
    handle = Handle(
        context.path + context.node.name, len(context.loops), context.attrs.get("dynamic_size", False)
    )
    _keep(context, handle, new_items(context, size), guarded=False)
    context.trace.blanks[handle, "declared"] = context.attrs.get("element_shape"), context.attrs["dtype"]
    return [handle, FLOW]


@special(*_versions("TensorArrayGrad"))
def array_gradient(context: Context, handle: Handle, _: Tensor) -> list[Any]:
    return [replace(handle, name=f"{handle.name}@{context.attrs['source']}", gradient_of=handle), FLOW]


def _held(context: Context, handle: Handle) -> TensorList:
    """A gradient starts as zeros, in the shape of what its TensorArray came to hold."""
    if (items := context.memory.read(handle)) is not None:
        return items
    blank = merging.zeros(context.trace.blanks[handle.gradient_of])
    return replace(blank, size=freeze(np.int32(blank.capacity)))


def _readable(context: Context, handle: Handle) -> TensorList:
    items = with_blank_rows(
        _held(context, handle), context.attrs.get("element_shape"), context.attrs["dtype"]
    )
    shape, dtype = context.trace.blanks.get((handle.gradient_of or handle, "declared"), (None, OPAQUE))
    if dtype not in (OPAQUE, context.attrs["dtype"]):
        raise Unsupported(f"its TensorArray holds {dtype}, and not {context.attrs['dtype']}")
    return with_blank_rows(items, shape, dtype)


def _keep(context: Context, handle: Handle, items: TensorList, guarded: bool = True) -> list[Any]:
    (context.write if guarded and context.memory.read(handle) is not None else context.store)(handle, items)
    context.trace.blanks[handle] = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), items)
    return [FLOW]


def _writable(context: Context, handle: Handle, end: Tensor) -> TensorList:
    items = _held(context, handle)
    if handle.gradient_of:
        context.store(handle, items)
    return grown(context, items, end) if handle.grows and not handle.gradient_of else items


@special(*_versions("TensorArrayWrite"))
def array_write(context: Context, handle: Handle, index: Tensor, value: Tensor, _: Tensor) -> list[Any]:
    low, high = bounds.interval(index)
    items = _writable(context, handle, bounds.bounded(plain(index) + 1, low + 1, high + 1))
    check_index(context, items, index)
    return _keep(context, handle, put(items, plain(index), plain(value), add=bool(handle.gradient_of)))


@special(*_versions("TensorArrayRead"))
def array_read(context: Context, handle: Handle, index: Tensor, _: Tensor) -> list[Any]:
    check_index(context, items := _readable(context, handle), index)
    return [take(items, index)]


@special(*_versions("TensorArrayScatter"))
def array_scatter(context: Context, handle: Handle, indices: Tensor, value: Tensor, _: Tensor) -> list[Any]:
    end = end_of(indices)
    if isinstance(indices, Padded) and is_static(indices.data):
        end = bounds.bounded(plain(end), 0, indices.data.max(initial=-1) + 1)
    items = _writable(context, handle, end)
    return _keep(context, handle, scatter(items, indices, value, add=bool(handle.gradient_of)))


@special(*_versions("TensorArrayGather"))
def array_gather(context: Context, handle: Handle, indices: Tensor, _: Tensor) -> list[Any]:
    return [gather(context, _readable(context, handle), indices)]


@special("TensorArrayPack")
def array_pack(context: Context, handle: Handle, _: Tensor) -> list[Any]:
    return [stacked(context, _readable(context, handle))]


@special("TensorArrayUnpack")
def array_unpack(context: Context, handle: Handle, value: Tensor, flow: Tensor) -> list[Any]:
    return array_scatter(context, handle, row_numbers(value), value, flow)


@special(*_versions("TensorArraySize"))
def array_size(context: Context, handle: Handle, _: Tensor) -> list[Any]:
    return [size_of(_held(context, handle))]


@special(*_versions("TensorArrayConcat"))
def array_concat(context: Context, handle: Handle, _: Tensor) -> list[Any]:
    """As the gradient of a split, it leaves out the elements that were written after that."""
    items, count = _readable(context, handle), context.trace.blanks.get((handle.gradient_of, "split into"))
    return joined(context, items if count is None else replace(items, size=freeze(count)))


@special(*_versions("TensorArraySplit"))
def array_split(context: Context, handle: Handle, value: Tensor, lengths: Tensor, _: Tensor) -> list[Any]:
    items = _writable(context, handle, count := dims(lengths)[0].value)
    context.trace.blanks[handle, "split into"] = count if is_static(count) else None
    return _keep(context, handle, split(context, items, value, lengths, add=bool(handle.gradient_of)))


@special("EmptyTensorList")
def empty_list(context: Context, *_: Tensor) -> list[Any]:
    return [new_items(context, np.int32(0))]


@special("TensorListReserve")
def reserve(context: Context, shape: Tensor, size: Tensor) -> list[Any]:
    return [new_items(context, size, shape, context.attrs["element_dtype"])]


@special("TensorListFromTensor")
def list_from_tensor(context: Context, value: Tensor, _: Tensor) -> list[Any]:
    return [scatter(new_items(context, dims(value)[0].value), row_numbers(value), value)]


@special("TensorListScatter", "TensorListScatterV2")
def list_scatter(
    context: Context, value: Tensor, indices: Tensor, _: Tensor, size: Tensor = None
) -> list[Any]:
    is_given = size is not None and not (is_static(size) and size < 0)
    return [scatter(new_items(context, size if is_given else end_of(indices)), indices, value)]


@special("TensorListScatterIntoExistingList")
def list_scatter_into(context: Context, items: TensorList, value: Tensor, indices: Tensor) -> list[Any]:
    return [scatter(grown(context, items, end_of(indices)), indices, value)]


@special("TensorListPushBack")
def push_back(context: Context, items: TensorList, value: Any) -> list[Any]:
    return [pushed(context, items, value, once_an_iteration=False)]


@special("TensorListPopBack")
def pop_back(context: Context, items: TensorList, shape: Tensor) -> list[Any]:
    items = with_blank_rows(items, shape, context.attrs["element_dtype"])
    return (
        [items, None]
        if items.rows is None and context.attrs["element_dtype"] == OPAQUE
        else list(popped(items))
    )


@special("TensorListSetItem")
def set_item(context: Context, items: TensorList, index: Tensor, value: Tensor) -> list[Any]:
    check_index(context, items, index)
    return [put(items, plain(index), plain(value))]


@special("TensorListGetItem")
def get_item(context: Context, items: TensorList, index: Tensor, shape: Tensor) -> list[Any]:
    check_index(context, items, index)
    return [take(with_blank_rows(items, shape, context.attrs["element_dtype"]), index)]


@special("TensorListGather")
def list_gather(context: Context, items: TensorList, indices: Tensor, shape: Tensor) -> list[Any]:
    return [gather(context, with_blank_rows(items, shape, context.attrs["element_dtype"]), indices)]


@special("TensorListStack")
def list_stack(context: Context, items: TensorList, shape: Tensor) -> list[Any]:
    if (count := context.attrs.get("num_elements", -1)) >= 0:
        items = replace(items, size=freeze(np.int32(count)))
    return [stacked(context, with_blank_rows(items, shape, context.attrs["element_dtype"]))]


@special("TensorListConcat", "TensorListConcatV2")
def list_concat(context: Context, items: TensorList, *_: Tensor) -> list[Any]:
    return joined(context, items)


@special("TensorListSplit")
def list_split(context: Context, value: Tensor, shape: Tensor, lengths: Tensor) -> list[Any]:
    return [split(context, new_items(context, dims(lengths)[0].value), value, lengths)]


@special("TensorListResize")
def list_resize(context: Context, items: TensorList, size: Tensor) -> list[Any]:
    return [replace(grown(context, items, size), size=freeze(plain(size).astype(np.int32)))]


@special("TensorListLength")
def list_length(_: Context, items: TensorList) -> list[Any]:
    return [size_of(items)]


@special("TensorListElementShape")
def element_shape(context: Context, items: TensorList) -> list[Any]:
    rows = rows_of(items)
    return [np.array(rows.shape[1:] if hasattr(rows, "shape") else -1, context.attrs["shape_type"])]


@special("ZerosLike of a variant")
def zero_list(_: Context, items: Any) -> list[Any]:
    def zeroed(value: Any) -> Any:
        if isinstance(value, TensorList):
            return replace(value, rows=zeroed(rows_of(value)))
        return (
            replace(value, data=merging.zeros(value.data))
            if isinstance(value, Padded)
            else merging.zeros(value)
        )

    return [zeroed(items) if isinstance(items, TensorList) else None]


@special("AddN of a variant")
def add_lists(_: Context, total: TensorList, *others: TensorList) -> list[Any]:
    for other in others:
        total, other = merging.unify(total, other)
        rows = jax.tree.map(
            lambda a, b: jnp.maximum(a, b) if a.dtype.kind == "i" else a + b, total.rows, other.rows
        )
        total = replace(total, rows=rows)
    return [total]


@special("TemporaryVariable")
def temporary(context: Context) -> list[Any]:
    """Old versions of `accumulate_n` add into one of these."""
    return [Ref(context.path + context.node.name, resource=False)]


@special("DestroyTemporaryVariable", refs=True)
def destroy_temporary(context: Context, ref: Ref) -> list[Any]:
    value = context.value(ref)
    context.memory.writes.pop(ref.name, None)
    return [value]
