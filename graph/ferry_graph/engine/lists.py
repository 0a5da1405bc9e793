"""TensorArrays and stacks, which live in memory behind a handle, and TensorLists, which are values.

All three hold `Items`: the elements stacked in an array of static capacity, and a size.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.calling import narrowed
from ferry_graph.engine import bounds, merging, reshaping
from ferry_graph.engine.bounds import plain
from ferry_graph.engine.interpreter import special
from ferry_graph.engine.masking import Dim, dims, masked, padded, past_the_end
from ferry_graph.engine.merging import Items, freeze, thaw
from ferry_graph.engine.site import Handle, Site
from ferry_graph.protos import OPAQUE
from ferry_graph.values import Padded, Tensor, Unsupported, ints, is_static

FLOW = np.float32(0)  # TensorFlow orders a TensorArray's ops by passing this along


def _new(site: Site, size: Tensor, shape: Any = None, dtype: np.dtype = OPAQUE) -> Items:
    items = Items(None, freeze(plain(size).astype(np.int32)), site.capacity(size), len(site.loops))
    return _with_blank_rows(items, shape, dtype)


def _with_blank_rows(items: Items, shape: Any, dtype: np.dtype) -> Items:
    """If nothing has been written and the shape is fully known, each element is zeros."""
    if shape is not None and not isinstance(shape, tuple):
        shape = ints(shape) if is_static(shape) and shape.ndim else None
    if (
        items.rows is not None
        or dtype.kind == "O"
        or dtype == OPAQUE
        or shape is None
        or {None, -1} & set(shape)
    ):
        return items
    return replace(items, rows=jnp.zeros((items.capacity, *shape), narrowed(dtype)))


def _size(items: Items) -> Tensor:
    size = thaw(items.size)
    return size if is_static(size) else bounds.bounded(size, 0, items.capacity)


def _grown(site: Site, items: Items, end: Tensor, once_an_iteration: bool = False) -> Items:
    """`items` with room up to `end`. In a loop that is an element for each iteration, or else a guess."""
    loops = site.loops[items.depth :]
    wanted = math.prod(loop.most for loop in loops)
    if np.isfinite(high := bounds.interval(end)[1]):
        wanted = max(wanted if loops else 0, int(high))
    elif not (once_an_iteration and all(loop.proven for loop in loops)):
        wanted *= site.trace.room if all(loop.proven for loop in loops) else 1
        site.fit(plain(end) <= max(wanted, items.capacity))
    size, end = thaw(items.size), plain(end)
    size = (np if is_static(size) and is_static(end) else jnp).maximum(size, end).astype(np.int32)
    capacity = max(wanted, items.capacity)
    return Items(merging.unify_rows(items.rows, None, capacity)[0], freeze(size), capacity, items.depth)


def _put(items: Items, indices: Tensor, elements: Any, add: bool = False) -> Items:
    """One element, or as many as `indices` has. An index that is out of range is dropped."""
    many = np.ndim(indices)
    blank = jax.tree.map(lambda x: jnp.zeros((items.capacity, *x.shape[many:]), narrowed(x.dtype)), elements)
    rows, _ = merging.unify_rows(items.rows, blank, items.capacity)
    if not merging.alike(rows, blank):
        row = merging.zeros(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows))
        elements, _ = (jax.vmap(merging.unify, (0, None)) if many else merging.unify)(elements, row)

    def put(rows: Tensor, new: Tensor) -> Tensor:
        if not many and items.capacity:
            old = (
                jax.lax.dynamic_index_in_dim(rows, indices, keepdims=False)
                if add and new.dtype.kind != "i"
                else 0
            )
            return jax.lax.dynamic_update_index_in_dim(
                rows, jnp.asarray(new + old if add else new), indices, 0
            )
        place = jnp.asarray(rows).at[indices]
        return place.add(new, mode="drop") if add and new.dtype.kind != "i" else place.set(new, mode="drop")

    return replace(items, rows=jax.tree.map(put, rows, elements))


def _arrays(items: Items) -> Any:
    """The rows, where they are all one static value too."""
    if isinstance(items.rows, merging.Frozen):
        return jnp.broadcast_to(items.rows.value, (items.capacity, *items.rows.value.shape))
    return plain(items.rows)


def _take(items: Items, index: Tensor) -> Any:
    if items.rows is None:
        raise Unsupported(
            "it reads an element that was never written, and whose shape the graph does not give"
        )
    rows = merging.unify_rows(items.rows, None, max(items.capacity, 1))[0]
    return thaw(jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, plain(index), keepdims=False), rows))


def _check_index(site: Site, items: Items, index: Tensor) -> None:
    (low, high), size = bounds.interval(index), thaw(items.size)
    if not (is_static(size) and low >= 0 and high < size):
        site.check((plain(index) >= 0) & (plain(index) < size), "its index is out of range")


def _gather(items: Items, indices: Tensor) -> Tensor:
    if items.rows is None:
        raise Unsupported(
            "it stacks elements that were never written, and whose shape the graph does not give"
        )
    rows, index = _arrays(items), masked(indices, 0)
    data = rows.data if isinstance(rows, Padded) else rows
    if not (is_static(index) and np.array_equal(index, np.arange(items.capacity))):
        data = (
            jnp.take(data, index, 0, mode="fill", fill_value=0)
            if items.capacity
            else merging.resized(data, (len(index), *data.shape[1:]))
        )
    inner = (
        [None if size is None else jnp.take(size, index).max(initial=0) for size in rows.sizes]
        if isinstance(rows, Padded)
        else []
    )
    return padded(data, [dims(indices)[0].size, *(inner or [None] * (data.ndim - 1))])


def _scatter(items: Items, indices: Tensor, value: Tensor, add: bool = False) -> Items:
    index, (_, *inner) = past_the_end(indices), dims(value)
    data = merging.resized(masked(value, 0), (len(index), *(dim.capacity for dim in inner)))
    sizes = [None if dim.size is None else jnp.broadcast_to(dim.size, index.shape) for dim in inner]
    return _put(items, index, padded(data, sizes), add)


def _end_of(indices: Tensor) -> Tensor:
    index = masked(indices, -1)
    return (
        index.max(initial=-1) + 1
        if is_static(index)
        else bounds.bounded(index.max(initial=-1) + 1, 0, np.inf)
    )


def _stack(site: Site, items: Items) -> Tensor:
    size = _size(items)
    indices = np.arange(site.capacity(size), dtype=np.int32)
    return _gather(items, indices if is_static(size) else Padded.rows(indices, plain(size)))


def _concat(site: Site, items: Items) -> list[Tensor]:
    stacked = _stack(site, items)
    count, each, *rest = dims(stacked)
    if each.size is not None:
        raise Unsupported("it joins elements whose lengths depend on the data")
    total = Dim(count.capacity * each.capacity, None if count.size is None else count.size * each.capacity)
    lengths = padded(np.full(count.capacity, each.capacity, np.int64), [count.size])
    return [reshaping.reshape_to(site, stacked, [total, *rest]), lengths]


def _split(site: Site, value: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The indices, and the rows for them."""
    (count,), sizes = dims(lengths), set(ints(lengths.data if isinstance(lengths, Padded) else lengths))
    if len(sizes) != 1:
        raise Unsupported("it splits into elements of different lengths")
    rows = reshaping.reshape_to(site, value, [count, Dim(sizes.pop()), *dims(value)[1:]])
    return padded(np.arange(count.capacity, dtype=np.int32), [count.size]), rows


@special("StackV2")
def stack(site: Site, _: Tensor) -> list[Any]:
    handle = Handle(site.path + site.node.name, len(site.loops))
    site.store(handle, _new(site, np.int32(0)))
    return [handle]


def _pushed(site: Site, items: Items, value: Any, once_an_iteration: bool) -> Items:
    size = thaw(items.size)
    return _put(_grown(site, items, size + 1, once_an_iteration), size, freeze(value))


def _popped(items: Items) -> tuple[Items, Any]:
    size = thaw(items.size) - 1
    return replace(items, size=freeze(size)), _take(items, size)


@special("StackPushV2")
def push(site: Site, handle: Handle, value: Any) -> list[Any]:
    items = site.memory.read(handle)
    pushed = _pushed(site, items, value, once_an_iteration=True)
    # What lies beyond the size does not matter, so only the size is subject to the guard.
    site.store(handle, replace(pushed, size=_guarded(site, pushed.size, items.size)))
    return [value]


@special("StackPopV2")
def pop(site: Site, handle: Handle) -> list[Any]:
    items = site.memory.read(handle)
    popped, value = _popped(items)
    site.store(handle, replace(popped, size=_guarded(site, popped.size, items.size)))
    return [value]


def _guarded(site: Site, new: Any, old: Any) -> Any:
    return merging.choose(site.holds(site.guard), new, old) if site.guard else new


@special("TensorArrayV3")
def array(site: Site, size: Tensor) -> list[Any]:
    handle = Handle(site.path + site.node.name, len(site.loops), site.attrs.get("dynamic_size", False))
    _keep(site, handle, _new(site, size), guarded=False)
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
    items = _with_blank_rows(_held(site, handle), site.attrs.get("element_shape"), site.attrs["dtype"])
    return _with_blank_rows(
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
    return _grown(site, items, end) if handle.grows and not handle.gradient_of else items


@special("TensorArrayWriteV3")
def array_write(site: Site, handle: Handle, index: Tensor, value: Tensor, _: Tensor) -> list[Any]:
    low, high = bounds.interval(index)
    items = _writable(site, handle, bounds.bounded(plain(index) + 1, low + 1, high + 1))
    _check_index(site, items, index)
    return _keep(site, handle, _put(items, plain(index), plain(value), add=bool(handle.gradient_of)))


@special("TensorArrayReadV3")
def array_read(site: Site, handle: Handle, index: Tensor, _: Tensor) -> list[Any]:
    _check_index(site, items := _readable(site, handle), index)
    return [_take(items, index)]


@special("TensorArrayScatterV3")
def array_scatter(site: Site, handle: Handle, indices: Tensor, value: Tensor, _: Tensor) -> list[Any]:
    end = _end_of(indices)
    if isinstance(indices, Padded) and is_static(indices.data):
        end = bounds.bounded(plain(end), 0, indices.data.max(initial=-1) + 1)
    items = _writable(site, handle, end)
    return _keep(site, handle, _scatter(items, indices, value, add=bool(handle.gradient_of)))


@special("TensorArrayGatherV3")
def array_gather(site: Site, handle: Handle, indices: Tensor, _: Tensor) -> list[Any]:
    return [_gather(_readable(site, handle), indices)]


@special("TensorArraySizeV3")
def array_size(site: Site, handle: Handle, _: Tensor) -> list[Any]:
    return [_size(_held(site, handle))]


@special("TensorArrayConcatV3")
def array_concat(site: Site, handle: Handle, _: Tensor) -> list[Any]:
    return _concat(site, _readable(site, handle))


@special("TensorArraySplitV3")
def array_split(site: Site, handle: Handle, value: Tensor, lengths: Tensor, flow: Tensor) -> list[Any]:
    return array_scatter(site, handle, *_split(site, value, lengths), flow)


@special("EmptyTensorList")
def empty_list(site: Site, *_: Tensor) -> list[Any]:
    return [_new(site, np.int32(0))]


@special("TensorListReserve")
def reserve(site: Site, shape: Tensor, size: Tensor) -> list[Any]:
    return [_new(site, size, shape, site.attrs["element_dtype"])]


@special("TensorListFromTensor")
def list_from_tensor(site: Site, value: Tensor, _: Tensor) -> list[Any]:
    count = dims(value)[0]
    indices = padded(np.arange(count.capacity, dtype=np.int32), [count.size])
    return [_scatter(_new(site, count.value), indices, value)]


@special("TensorListScatter", "TensorListScatterV2")
def list_scatter(site: Site, value: Tensor, indices: Tensor, _: Tensor, size: Tensor = None) -> list[Any]:
    is_given = size is not None and not (is_static(size) and size < 0)
    return [_scatter(_new(site, size if is_given else _end_of(indices)), indices, value)]


@special("TensorListScatterIntoExistingList")
def list_scatter_into(site: Site, items: Items, value: Tensor, indices: Tensor) -> list[Any]:
    return [_scatter(_grown(site, items, _end_of(indices)), indices, value)]


@special("TensorListPushBack")
def push_back(site: Site, items: Items, value: Any) -> list[Any]:
    return [_pushed(site, items, value, once_an_iteration=False)]


@special("TensorListPopBack")
def pop_back(site: Site, items: Items, shape: Tensor) -> list[Any]:
    items = _with_blank_rows(items, shape, site.attrs["element_dtype"])
    return (
        [items, None]
        if items.rows is None and site.attrs["element_dtype"] == OPAQUE
        else list(_popped(items))
    )


@special("TensorListSetItem")
def set_item(site: Site, items: Items, index: Tensor, value: Tensor) -> list[Any]:
    _check_index(site, items, index)
    return [_put(items, plain(index), plain(value))]


@special("TensorListGetItem")
def get_item(site: Site, items: Items, index: Tensor, shape: Tensor) -> list[Any]:
    _check_index(site, items, index)
    return [_take(_with_blank_rows(items, shape, site.attrs["element_dtype"]), index)]


@special("TensorListGather")
def list_gather(site: Site, items: Items, indices: Tensor, shape: Tensor) -> list[Any]:
    return [_gather(_with_blank_rows(items, shape, site.attrs["element_dtype"]), indices)]


@special("TensorListStack")
def list_stack(site: Site, items: Items, shape: Tensor) -> list[Any]:
    if (count := site.attrs.get("num_elements", -1)) >= 0:
        items = replace(items, size=freeze(np.int32(count)))
    return [_stack(site, _with_blank_rows(items, shape, site.attrs["element_dtype"]))]


@special("TensorListConcat", "TensorListConcatV2")
def list_concat(site: Site, items: Items, *_: Tensor) -> list[Any]:
    return _concat(site, items)


@special("TensorListSplit")
def list_split(site: Site, value: Tensor, shape: Tensor, lengths: Tensor) -> list[Any]:
    return list_from_tensor(site, _split(site, value, lengths)[1], shape)


@special("TensorListResize")
def list_resize(site: Site, items: Items, size: Tensor) -> list[Any]:
    return [replace(_grown(site, items, size), size=freeze(plain(size).astype(np.int32)))]


@special("TensorListLength")
def list_length(_: Site, items: Items) -> list[Any]:
    return [_size(items)]


@special("TensorListElementShape")
def element_shape(site: Site, items: Items) -> list[Any]:
    rows = _arrays(items)
    return [np.array(rows.shape[1:] if hasattr(rows, "shape") else -1, site.attrs["shape_type"])]


@special("ZerosLike of a variant")
def zero_list(_: Site, items: Any) -> list[Any]:
    if not isinstance(items, Items):
        return [None]
    rows = _arrays(items)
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
