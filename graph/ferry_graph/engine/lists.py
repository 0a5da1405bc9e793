"""TensorArrays and stacks, which live in memory behind a handle, and TensorLists, which are values.

All three hold `Items`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.engine import bounds, merging
from ferry_graph.engine.bounds import plain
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
    rows_of,
    scatter,
    size_of,
    split_rows,
    stacked,
    take,
    with_blank_rows,
)
from ferry_graph.engine.masking import dims, padded
from ferry_graph.engine.merging import Items, freeze
from ferry_graph.engine.site import Handle, Site
from ferry_graph.protos import OPAQUE
from ferry_graph.values import Padded, Tensor, is_static

FLOW = np.float32(0)  # TensorFlow orders a TensorArray's ops by passing this along


@special("StackV2")
def stack(site: Site, _: Tensor) -> list[Any]:
    handle = Handle(site.path + site.node.name, len(site.loops))
    site.store(handle, new_items(site, np.int32(0)))
    return [handle]


@special("StackPushV2")
def push(site: Site, handle: Handle, value: Any) -> list[Any]:
    items = site.memory.read(handle)
    after = pushed(replace(site, guard=frozenset()), items, value, once_an_iteration=True)
    # What lies beyond the size does not matter, so only the size is subject to the guard.
    site.store(handle, replace(after, size=_guarded(site, after.size, items.size)))
    return [value]


@special("StackPopV2")
def pop(site: Site, handle: Handle) -> list[Any]:
    items = site.memory.read(handle)
    after, value = popped(items)
    site.store(handle, replace(after, size=_guarded(site, after.size, items.size)))
    return [value]


def _guarded(site: Site, new: Any, old: Any) -> Any:
    return merging.choose(site.holds(site.guard), new, old) if site.guard else new


@special("TensorArrayV3")
def array(site: Site, size: Tensor) -> list[Any]:
    handle = Handle(site.path + site.node.name, len(site.loops), site.attrs.get("dynamic_size", False))
    _keep(site, handle, new_items(site, size), guarded=False)
    site.trace.blanks[handle, "declared"] = site.attrs.get("element_shape"), site.attrs["dtype"]
    return [handle, FLOW]


@special("TensorArrayGradV3")
def array_gradient(site: Site, handle: Handle, _: Tensor) -> list[Any]:
    return [replace(handle, name=f"{handle.name}@{site.attrs['source']}", gradient_of=handle), FLOW]


def _held(site: Site, handle: Handle) -> Items:
    """A gradient starts as zeros, in the shape of what its TensorArray came to hold."""
    if (items := site.memory.read(handle)) is not None:
        return items
    blank = merging.zeros(site.trace.blanks[handle.gradient_of])
    return replace(blank, size=freeze(np.int32(blank.capacity)))


def _readable(site: Site, handle: Handle) -> Items:
    items = with_blank_rows(_held(site, handle), site.attrs.get("element_shape"), site.attrs["dtype"])
    return with_blank_rows(
        items, *site.trace.blanks.get((handle.gradient_of or handle, "declared"), (None, OPAQUE))
    )


def _keep(site: Site, handle: Handle, items: Items, guarded: bool = True) -> list[Any]:
    (site.write if guarded and site.memory.read(handle) is not None else site.store)(handle, items)
    site.trace.blanks[handle] = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), items)
    return [FLOW]


def _writable(site: Site, handle: Handle, end: Tensor) -> Items:
    items = _held(site, handle)
    if handle.gradient_of:
        site.store(handle, items)
    return grown(site, items, end) if handle.grows and not handle.gradient_of else items


@special("TensorArrayWriteV3")
def array_write(site: Site, handle: Handle, index: Tensor, value: Tensor, _: Tensor) -> list[Any]:
    low, high = bounds.interval(index)
    items = _writable(site, handle, bounds.bounded(plain(index) + 1, low + 1, high + 1))
    check_index(site, items, index)
    return _keep(site, handle, put(items, plain(index), plain(value), add=bool(handle.gradient_of)))


@special("TensorArrayReadV3")
def array_read(site: Site, handle: Handle, index: Tensor, _: Tensor) -> list[Any]:
    check_index(site, items := _readable(site, handle), index)
    return [take(items, index)]


@special("TensorArrayScatterV3")
def array_scatter(site: Site, handle: Handle, indices: Tensor, value: Tensor, _: Tensor) -> list[Any]:
    end = end_of(indices)
    if isinstance(indices, Padded) and is_static(indices.data):
        end = bounds.bounded(plain(end), 0, indices.data.max(initial=-1) + 1)
    items = _writable(site, handle, end)
    return _keep(site, handle, scatter(items, indices, value, add=bool(handle.gradient_of)))


@special("TensorArrayGatherV3")
def array_gather(site: Site, handle: Handle, indices: Tensor, _: Tensor) -> list[Any]:
    return [gather(_readable(site, handle), indices)]


@special("TensorArraySizeV3")
def array_size(site: Site, handle: Handle, _: Tensor) -> list[Any]:
    return [size_of(_held(site, handle))]


@special("TensorArrayConcatV3")
def array_concat(site: Site, handle: Handle, _: Tensor) -> list[Any]:
    return joined(site, _readable(site, handle))


@special("TensorArraySplitV3")
def array_split(site: Site, handle: Handle, value: Tensor, lengths: Tensor, flow: Tensor) -> list[Any]:
    return array_scatter(site, handle, *split_rows(site, value, lengths), flow)


@special("EmptyTensorList")
def empty_list(site: Site, *_: Tensor) -> list[Any]:
    return [new_items(site, np.int32(0))]


@special("TensorListReserve")
def reserve(site: Site, shape: Tensor, size: Tensor) -> list[Any]:
    return [new_items(site, size, shape, site.attrs["element_dtype"])]


@special("TensorListFromTensor")
def list_from_tensor(site: Site, value: Tensor, _: Tensor) -> list[Any]:
    count = dims(value)[0]
    indices = padded(np.arange(count.capacity, dtype=np.int32), [count.size])
    return [scatter(new_items(site, count.value), indices, value)]


@special("TensorListScatter", "TensorListScatterV2")
def list_scatter(site: Site, value: Tensor, indices: Tensor, _: Tensor, size: Tensor = None) -> list[Any]:
    is_given = size is not None and not (is_static(size) and size < 0)
    return [scatter(new_items(site, size if is_given else end_of(indices)), indices, value)]


@special("TensorListScatterIntoExistingList")
def list_scatter_into(site: Site, items: Items, value: Tensor, indices: Tensor) -> list[Any]:
    return [scatter(grown(site, items, end_of(indices)), indices, value)]


@special("TensorListPushBack")
def push_back(site: Site, items: Items, value: Any) -> list[Any]:
    return [pushed(site, items, value, once_an_iteration=False)]


@special("TensorListPopBack")
def pop_back(site: Site, items: Items, shape: Tensor) -> list[Any]:
    items = with_blank_rows(items, shape, site.attrs["element_dtype"])
    return (
        [items, None] if items.rows is None and site.attrs["element_dtype"] == OPAQUE else list(popped(items))
    )


@special("TensorListSetItem")
def set_item(site: Site, items: Items, index: Tensor, value: Tensor) -> list[Any]:
    check_index(site, items, index)
    return [put(items, plain(index), plain(value))]


@special("TensorListGetItem")
def get_item(site: Site, items: Items, index: Tensor, shape: Tensor) -> list[Any]:
    check_index(site, items, index)
    return [take(with_blank_rows(items, shape, site.attrs["element_dtype"]), index)]


@special("TensorListGather")
def list_gather(site: Site, items: Items, indices: Tensor, shape: Tensor) -> list[Any]:
    return [gather(with_blank_rows(items, shape, site.attrs["element_dtype"]), indices)]


@special("TensorListStack")
def list_stack(site: Site, items: Items, shape: Tensor) -> list[Any]:
    if (count := site.attrs.get("num_elements", -1)) >= 0:
        items = replace(items, size=freeze(np.int32(count)))
    return [stacked(site, with_blank_rows(items, shape, site.attrs["element_dtype"]))]


@special("TensorListConcat", "TensorListConcatV2")
def list_concat(site: Site, items: Items, *_: Tensor) -> list[Any]:
    return joined(site, items)


@special("TensorListSplit")
def list_split(site: Site, value: Tensor, shape: Tensor, lengths: Tensor) -> list[Any]:
    return list_from_tensor(site, split_rows(site, value, lengths)[1], shape)


@special("TensorListResize")
def list_resize(site: Site, items: Items, size: Tensor) -> list[Any]:
    return [replace(grown(site, items, size), size=freeze(plain(size).astype(np.int32)))]


@special("TensorListLength")
def list_length(_: Site, items: Items) -> list[Any]:
    return [size_of(items)]


@special("TensorListElementShape")
def element_shape(site: Site, items: Items) -> list[Any]:
    rows = rows_of(items)
    return [np.array(rows.shape[1:] if hasattr(rows, "shape") else -1, site.attrs["shape_type"])]


@special("ZerosLike of a variant")
def zero_list(_: Site, items: Any) -> list[Any]:
    if not isinstance(items, Items):
        return [None]
    rows = rows_of(items)
    return [
        replace(
            items,
            rows=replace(rows, data=merging.zeros(rows.data))
            if isinstance(rows, Padded)
            else merging.zeros(rows),
        )
    ]


@special("AddN of a variant")
def add_lists(_: Site, total: Items, *others: Items) -> list[Any]:
    for other in others:
        total, other = merging.unify(total, other)
        rows = jax.tree.map(
            lambda a, b: jnp.maximum(a, b) if a.dtype.kind == "i" else a + b, total.rows, other.rows
        )
        total = replace(total, rows=rows)
    return [total]
