"""Where a session's variables live."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ferry_graph.values import Tensor

Group = tuple[str, ...]  # a variable for each shard


class Layout(Protocol):
    """As `ferry_jax.layout.Layout`. The mesh has one axis."""

    mesh: Mesh

    def state(self, shape: Sequence[int]) -> NamedSharding: ...


LayoutFor = Callable[[Sequence[Any]], Layout]  # given the devices


class Replicated:
    """Each device has every variable."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.mesh = Mesh(np.array(devices), ("data",))

    def state(self, shape: Sequence[int]) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())


@functools.lru_cache(1024)
def rows(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """Split along the first axis, if the devices divide it."""
    divides = bool(shape) and shape[0] > 0 and shape[0] % mesh.size == 0
    return NamedSharding(mesh, PartitionSpec(*mesh.axis_names) if divides else PartitionSpec())


def put(value: Tensor, sharding: NamedSharding, may_alias: bool | None = None) -> jax.Array:
    if sharding.is_fully_addressable or (isinstance(value, jax.Array) and not value.is_fully_addressable):
        return jax.device_put(value, sharding, may_alias=may_alias)
    # On a pod each host takes its own part, where `device_put` would compare them all.
    whole = np.asarray(value)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: np.array(whole[index]))


class Store(Mapping[str, Tensor]):
    """Arrays by name, placed by the layout.

    A group of per-core variables is one array, with a leading axis that is split over the devices as the shards are.
    So a slice of a model lives only on its device. Until a call needs the group, its members wait on the host.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.per_core: set[str] = set()
        self._single: dict[str, Tensor] = {}
        self._stacks: dict[Group, jax.Array] = {}
        self._groups: dict[str, Group] = {}  # of the variables that are in a stack

    def __getitem__(self, name: str) -> Tensor:
        if group := self._groups.get(name):
            with jax.enable_x64(True):
                return self._stacks[group][group.index(name)]
        return self._single[name]

    def __contains__(self, name: object) -> bool:
        return name in self._single or name in self._groups

    def __iter__(self) -> Iterator[str]:
        return iter([*self._single, *self._groups])

    def __len__(self) -> int:
        return len(self._single) + len(self._groups)

    def assign(self, values: Mapping[str, Tensor]) -> None:
        self._unstack(values)
        with jax.enable_x64(True):
            for name, value in values.items():
                self._single[name] = np.array(value) if name in self.per_core else self._placed(value)

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Copies on the host. On a pod, every host must ask."""
        names = list(names)
        values: dict[str, Any] = {}
        for group in dict.fromkeys(self._groups[name] for name in names if name in self._groups):
            values |= dict(zip(group, self._fetch(self._stacks[group]), strict=True))
        return {
            name: np.asarray(values[name]) if name in values else self._fetch(self._single[name])
            for name in names
        }

    def read_later(self, names: Iterable[str]) -> Callable[[], dict[str, np.ndarray]]:
        """Their present values, without waiting for the call that is computing them."""
        with jax.enable_x64(True):
            copies = {name: self[name].copy() for name in names}
        return lambda: {name: self._fetch(value) for name, value in copies.items()}

    def take(self, names: Sequence[str], groups: Iterable[Group]) -> dict[str, jax.Array]:
        """Those that have a value, on the devices. A group goes by its first member's name."""
        taken = {}
        for group in groups:
            if group not in self._stacks and all(name in self for name in group):
                self._unstack(group)
                stack = np.stack([self._fetch(self._single.pop(name)) for name in group])
                self.keep({group[0]: put(stack, rows(self.layout.mesh, stack.shape))}, [group])
            if group in self._stacks:
                taken[group[0]] = self._stacks[group]
        self._unstack(names)
        for name in names:
            if isinstance(value := self._single.get(name), np.ndarray):
                value = self._single[name] = self._placed(value)
            if value is not None:
                taken[name] = value
        return taken

    def keep(self, values: Mapping[str, jax.Array], groups: Iterable[Group]) -> None:
        """What a call made of the arrays that it took."""
        values = dict(values)
        for group in (group for group in groups if group[0] in values):
            self._stacks[group] = values.pop(group[0])
            self._groups |= dict.fromkeys(group, group)
            for name in group:
                self._single.pop(name, None)
        self._single |= values

    def move(self, layout: Layout) -> None:
        self._unstack(self)
        self._single = {name: self._fetch(self._single.pop(name)) for name in list(self._single)}
        self.layout = layout

    def _placed(self, value: Tensor) -> jax.Array:
        return put(value, self.layout.state(np.shape(value)), may_alias=False).block_until_ready()

    def _unstack(self, names: Iterable[str]) -> None:
        if not self._groups:
            return
        for group in dict.fromkeys(self._groups[name] for name in names if name in self._groups):
            self._single |= {name: np.asarray(x) for name, x in self.read(group).items()}
            del self._stacks[group]
            for name in group:
                del self._groups[name]

    def _fetch(self, array: Tensor) -> np.ndarray:
        if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
            with jax.enable_x64(True):
                array = jax.device_put(array, rows(self.layout.mesh, ()))
        return np.array(array)
