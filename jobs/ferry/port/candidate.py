"""The port's side of a check: its functions traced, and its parameters under the names that a weight map uses."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ferry.port import models, places, tape
from ferry.port.flow import Flow
from ferry.port.layouts import squeezed
from ferry.port.models import Arrays, Function
from ferry.port.tape import Op, Tape
from ferry.port.weightmap import Shape, Source, Sources
from ferry_core.errors import UserError


class Batch(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise UserError(f"the port asks for batch[{key!r}]", hint=f"the batch has {', '.join(self)}")


class Candidate:
    """A parameter that stacks layers, for `scan`, counts as one for each: `name[0]`, `name[1]` and so on."""

    def __init__(
        self, model: Any, functions: Sequence[Function], batch: Arrays, known: Collection[Shape]
    ) -> None:
        self.functions = functions
        with _traceable():
            self.model = models.wrap(model, functions[-1], Batch(batch))
        self._traces: dict[Any, Any] = {}
        self._rows: dict[str, tuple[str, int]] = {}
        whole, arrays = self.tape(batch, self.model.arrays), self.model.arrays
        self.shapes: dict[str, Shape] = {}
        for name, array in arrays.items():
            if squeezed(array.shape) not in known and (rows := _rows(whole, name)):
                self._rows |= {f"{name}[{row}]": (name, row) for row in rows}
                self.shapes |= {f"{name}[{row}]": array.shape[1:] for row in sorted(rows)}
            else:
                self.shapes[name] = array.shape
        self.first_tape = self._unstacked(whole)

    def array_of(self, name: str) -> str:
        return self._rows.get(name, (name,))[0]

    def part(self, arrays: Arrays, name: str) -> np.ndarray:
        array = np.asarray(arrays[self.array_of(name)])
        return array[self._rows[name][1]] if name in self._rows else array

    def load(self, name: str, source: Source | None, variables: Arrays, offsets: bool = True) -> np.ndarray:
        own = self.model.arrays
        if source is None:
            return self.part(own, name)
        return source.make(variables, self.shapes[name], offsets).astype(
            own[self.array_of(name)].dtype, copy=False
        )

    def joined(self, parts: Arrays) -> dict[str, np.ndarray]:
        arrays = {name: part for name, part in parts.items() if name not in self._rows}
        for name in dict.fromkeys(self.array_of(each) for each in parts if each in self._rows):
            arrays[name] = np.stack([parts[f"{name}[{row}]"] for row in range(len(self.model.arrays[name]))])
        return arrays

    def arrays(self, sources: Sources, variables: Arrays) -> dict[str, np.ndarray]:
        return self.joined({name: self.load(name, sources.get(name), variables) for name in self.shapes})

    def result(self, function: Function, arrays: Arrays, batch: Arrays) -> Any:
        """Of a tuple, the first counts, as with `has_aux`."""
        result = self.model.call(function, arrays, Batch(batch))
        result = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(result, jax.Array):
            raise UserError(f"the port's function must return a JAX array, not {type(result).__name__}")
        return result

    def tape(self, batch: Arrays, arrays: Arrays) -> Tape:
        if (key := tuple(value.shape for value in batch.values())) not in self._traces:
            with _traceable():
                self._traces[key] = tape.trace(
                    lambda *given: [self.result(function, *given) for function in self.functions],
                    arrays,
                    batch,
                )
        return self._unstacked(tape.record(self._traces[key], arrays, batch))

    def _unstacked(self, whole: Tape) -> Tape:
        weights, ops, types = dict(whole.weights), {op: op for op in whole.ops}, list(whole.types)
        for name in dict.fromkeys(name for name, _ in self._rows.values()):
            for row, readers in _rows(whole, name).items():
                weights[f"{name}[{row}]"] = slot = len(types)
                types.append(
                    jax.ShapeDtypeStruct(self.shapes[f"{name}[{row}]"], types[whole.weights[name]].dtype)
                )
                for op in readers:
                    params = {"new_sizes": types[op.outputs[0]].shape, "dimensions": None}
                    ops[op] = replace(op, name="reshape", function=_reshape, params=params, inputs=(slot,))
            del weights[name]
        return replace(whole, ops=list(ops.values()), types=types, weights=weights)


def _reshape(array: Any, new_sizes: Shape, dimensions: None) -> Any:
    return array.reshape(new_sizes)


def _rows(whole: Tape, name: str) -> dict[int, list[Op]]:
    """If this parameter is only ever read a row at a time: the operations that read each row."""
    slot, rows = whole.weights[name], dict[int, list[Op]]()
    shape = whole.types[slot].shape
    for op in whole.readers[slot]:
        if op.name == "row":
            rows.setdefault(op.params["row"], []).append(op)
        elif op.name == "slice" and whole.types[op.outputs[0]].shape == (1, *shape[1:]):
            rows.setdefault(op.params["start_indices"][0], []).append(op)
        else:
            return {}
    return rows if len(shape) > 1 and len(rows) == shape[0] else {}


@contextlib.contextmanager
def _traceable() -> Iterator[None]:
    try:
        yield
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        hint = "use jax.numpy on the batch and the weights, as under jax.jit"
        raise UserError(f"the port cannot be traced: {str(error).splitlines()[0]}", hint=hint) from error


def place(flow: Flow, at: int) -> Mapping[str, Any]:
    """The module, file and line of an operation. A port without modules is placed by the nearest parameter."""
    op = flow.tape.ops[at]
    file, line, function = places.line_of(op) or (None, None, "")
    module = _module(op)
    if not module and flow.uses:
        name, use = min(flow.uses.items(), key=lambda pair: abs(pair[1].at - at))
        is_last = (
            at > max(each.at for each in flow.uses.values() if each.role == "product" or each is use) + 2
        )
        module = function if is_last or _module(flow.tape.ops[use.at]) else name.rpartition("/")[0] or name
    return {"module": module, "file": file, "line": line}


def _module(op: Op) -> str:
    own = [scope.removeprefix(models.MODULE) for scope in op.scopes if scope.startswith(models.MODULE)]
    # Linen names scopes after its modules, and einsum after its formula.
    return own[-1] if own else "/".join(scope for scope in op.scopes if not {*",<>"} & {*scope})
