"""Where the variables of one `tf.Session` lie while its calls run on the device. All its calls share them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ferry.graph import runners
from ferry_convert.checkpoint import Tensors
from ferry_core.errors import UserError
from ferry_graph import Computation, Graph, engine, live
from ferry_graph.engine.store import put
from ferry_graph.runner import Result
from ferry_jax import pod
from ferry_jax.devices import describe, describe_products
from ferry_jax.layout import Layout


class Store(Protocol):
    """Variables, and computations on them."""

    is_cpu: bool

    def describe(self) -> str: ...

    def expect(self, graph: Graph) -> None:
        """The graph has grown."""

    def assign(self, values: Tensors) -> None: ...

    def read(self, names: Sequence[str]) -> Mapping[str, np.ndarray]: ...

    def execute(
        self, computation: Computation, batch: Tensors, fixed: Tensors, seed: int, number: int
    ) -> Result: ...


class JaxStore:
    def __init__(self, devices: Sequence[Any], precision: str, fsdp: bool = False) -> None:
        self._devices, self._precision = devices, precision
        self._session = engine.Session(
            live.empty(Path()),
            {},
            0,
            devices,
            precision,
            atomic=True,
            layout=functools.partial(Layout, fsdp=fsdp),
            feed=_feed,
        )
        self.is_cpu = devices[0].platform == "cpu"
        warnings.filterwarnings(
            "ignore", "Some donated buffers were not usable"
        )  # a variable has changed its shape

    def expect(self, graph: Graph) -> None:
        self._session.expect(graph)

    def assign(self, values: Tensors) -> None:
        self._session.assign(values)

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        return self._session.read(names)

    def describe(self) -> str:
        used = self._session.devices
        return f"{describe(used)}, {describe_products(used[0], 'float32', self._precision)}"

    def execute(
        self, computation: Computation, batch: Tensors, fixed: Tensors, seed: int, number: int
    ) -> Result:
        self._session.seed = seed
        result = self._session.execute(computation.graph, computation.calls, [dict(batch)], fixed, number)
        hosts, used = (
            {each.process_index for each in some} for some in (self._devices, self._session.devices)
        )
        if used != hosts:
            cause = f"has {computation.graph.shards} shards, which do not divide among {len(hosts)} hosts"
            raise UserError(cause, computation.graph.path, hint="use a smaller TPU")
        len(result)  # raises what a check found
        return result


def is_scattered(value: np.ndarray) -> bool:
    """Whether on a pod only the first host has this input. The others know its shape."""
    return value.nbytes >= 1 << 12


def _feed(value: np.ndarray, sharding: Any) -> Any:
    if sharding.num_devices == 1:
        return value  # the compiled call takes it sooner than `device_put` would
    return (
        pod.scatter(value, sharding)
        if not sharding.is_fully_addressable and is_scattered(value)
        else put(value, sharding)
    )


class Tf1Store:
    """A TPU's shards side by side on TensorFlow's CPU, in a process of their own."""

    is_cpu = True

    def __init__(self, start_child: Callable[[], Any]) -> None:
        self._child = functools.cache(start_child)
        self._values: dict[str, np.ndarray] = {}  # unless the last runner has newer ones
        self._runners: dict[Computation, runners.Tf1Runner] = {}
        self._last: Computation | None = None

    def describe(self) -> str:
        return runners.Tf1Runner.description

    def expect(self, graph: Graph) -> None:
        pass

    def assign(self, values: Tensors) -> None:
        self._values |= values
        if self._last:
            self._runners[self._last].assign({x: values[x] for x in self._last.variables if x in values})

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        if self._last and (held := [name for name in names if name in self._last.variables]):
            self._values |= self._runners[self._last].session.read(held)
        return {name: self._values[name] for name in names}

    def execute(
        self, computation: Computation, batch: Tensors, fixed: Tensors, seed: int, number: int
    ) -> Result:
        if computation is not self._last:
            self.read(list(self._values))
            values = {name: self._values[name] for name in computation.variables}
            if computation in self._runners:
                self._runners[computation].assign(values)
            else:
                self._runners[computation] = runners.Tf1Runner(self._child(), computation, values, seed)
            self._last = computation
        return self._runners[computation].train({**batch, **fixed}, number)
