"""A JAX function as a flat list of primitive operations, which can be run one at a time.

Calls are inlined, loops unrolled and branches chosen, so a tape holds for the inputs that it was made with. A value is
known by its slot, and lives only until its last use.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_core.errors import UserError

MAX_OPS = 500_000
PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
# These hand on the same numbers.
LAYOUTS = frozenset(
    {"reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type", "copy", "stop_gradient"}
)

_CALLS = ("jit", "pjit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")
# XLA compiles each operation for each shape, which for small arrays takes far longer than NumPy needs in all.
_SMALL = 1 << 16
_NUMPY: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, **_: x + y,
    "sub": lambda x, y, **_: x - y,
    "mul": lambda x, y, **_: x * y,
    "div": lambda x, y, **_: x / y,
    "max": lambda x, y, **_: np.maximum(x, y),
    "neg": lambda x, **_: -x,
    "square": lambda x, **_: x * x,
    "stop_gradient": lambda x: x,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(
        new_sizes
    ),
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]), shape
    ),
}

Values = dict[int, Any]


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    function: Callable[..., Any]
    params: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    origins: tuple[Any, ...]  # JAX's source info: of the calls around it, outermost first, and then its own
    iteration: int  # the furthest of the loops around it

    @property
    def scopes(self) -> list[str]:
        stacks = (origin.name_stack.stack for origin in self.origins)
        return [each.name for stack in stacks for each in stack if type(each).__name__ == "Scope"]

    def __call__(self, values: Values) -> Sequence[Any]:
        inputs = [values[slot] for slot in self.inputs]
        if self.name in _NUMPY and all(x.dtype == np.float32 and x.size <= _SMALL for x in inputs):
            with np.errstate(all="ignore"):
                return [np.asarray(_NUMPY[self.name](*map(np.asarray, inputs), **self.params))]
        results = self.function(*inputs, **self.params)
        return results if isinstance(results, list | tuple) else [results]


@dataclass(eq=False)
class Tape:
    ops: list[Op] = field(default_factory=list)
    types: list[Any] = field(default_factory=list)  # the shape and dtype in each slot
    given: Values = field(default_factory=dict)  # constants and the batch
    weights: dict[str, int] = field(default_factory=dict)
    batch: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)

    @functools.cached_property
    def makers(self) -> dict[int, int]:
        """The place in `ops` of the operation that fills each slot."""
        return {slot: at for at, op in enumerate(self.ops) for slot in op.outputs}

    @functools.cached_property
    def readers(self) -> dict[int, list[Op]]:
        readers: dict[int, list[Op]] = {slot: [] for slot in range(len(self.types))}
        for op in self.ops:
            for slot in op.inputs:
                readers[slot].append(op)
        return readers

    def maker(self, slot: int) -> Op | None:
        return self.ops[self.makers[slot]] if slot in self.makers else None

    def size(self, slot: int) -> int:
        return math.prod(self.types[slot].shape)

    def source(self, slot: int) -> int:
        """The slot whose numbers this one holds, in whatever layout."""
        while (op := self.maker(slot)) and op.name in LAYOUTS:
            slot = op.inputs[0]
        return slot

    def scalar(self, slot: int) -> float | None:
        value = self.given.get(self.source(slot))
        is_number = value is not None and value.size == 1 and getattr(value.dtype, "kind", "") in ("f", "i")
        return float(np.asarray(value).item()) if is_number else None

    def above(self, slots: Iterable[int]) -> set[int]:
        """The places of the operations that these slots need."""
        found: set[int] = set()
        todo = list(slots)
        while todo:
            if (at := self.makers.get(todo.pop())) is not None and at not in found:
                found.add(at)
                todo += self.ops[at].inputs
        return found

    def only(self, results: Sequence[int]) -> Tape:
        return replace(self, ops=[self.ops[at] for at in sorted(self.above(results))], results=list(results))

    def start(self, weights: Mapping[str, Any]) -> Values:
        return self.given | {slot: weights[name] for name, slot in self.weights.items()}

    def run(
        self,
        values: Values,
        keep: Collection[int],
        places: Iterable[int] | None = None,
        watch: Callable[[int, Any], None] = lambda slot, value: None,
        skip: Callable[[Op], bool] = lambda op: False,
    ) -> Values:
        """Run the operations at `places`, by default all. `skip` must also hold for all that follows a skipped one."""
        ops = self.ops if places is None else [self.ops[at] for at in sorted(places)]
        last = {slot: op for op in ops for slot in (*op.outputs, *op.inputs)}
        values = dict(values)
        for op in ops:
            if not skip(op):
                for slot, value in zip(op.outputs, op(values), strict=True):
                    values[slot] = value
                    watch(slot, value)
            for slot in (*op.inputs, *op.outputs):
                if last[slot] is op and slot not in keep:
                    values.pop(slot, None)
        return {slot: values[slot] for slot in keep if slot in values}


def trace(function: Callable[..., Any], weights: Mapping[str, Any], batch: Mapping[str, Any]) -> Any:
    """The jaxpr of `function(weights, batch)`, which returns a list of arrays."""
    with jax.default_matmul_precision("float32"):
        return jax.make_jaxpr(function)(dict(weights), dict(batch))


def record(traced: Any, weights: Mapping[str, Any], batch: Mapping[str, Any]) -> Tape:
    recorder = _Recorder()
    tape = recorder.tape
    tape.weights = {name: recorder.slot(weights[name]) for name in sorted(weights)}
    tape.batch = [recorder.constant(batch[name]) for name in sorted(batch)]
    recorder.known |= {slot: weights[name] for name, slot in tape.weights.items()}
    return tape.only(recorder.inline(traced, [*tape.weights.values(), *tape.batch], (), 0))


class _Recorder:
    def __init__(self) -> None:
        self.tape = Tape()
        self.known: Values = {}
        self._makers: dict[int, Op] = {}

    def slot(self, like: Any) -> int:
        self.tape.types.append(
            jax.ShapeDtypeStruct(like.shape, like.dtype) if hasattr(like, "item") else like
        )
        return len(self.tape.types) - 1

    def constant(self, value: Any, dtype: Any = None) -> int:
        value = value if isinstance(value, jax.Array) else np.asarray(value, dtype)
        slot = self.slot(value)
        self.tape.given[slot] = self.known[slot] = value
        return slot

    def add(self, op: Op, types: Iterable[Any]) -> list[int]:
        if len(self.tape.ops) >= MAX_OPS:
            hint = "give --batches with shorter sequences"
            raise UserError(f"a forward pass takes over {MAX_OPS:,} operations, loops unrolled", hint=hint)
        op = replace(op, outputs=tuple(map(self.slot, types)))
        self.tape.ops.append(op)
        self._makers |= dict.fromkeys(op.outputs, op)
        return list(op.outputs)

    def value(self, slot: int) -> Any:
        """For a predicate. Only what it needs is computed."""
        todo = [slot]
        while todo:
            if todo[-1] in self.known:
                todo.pop()
            elif missing := [x for x in self._makers[todo[-1]].inputs if x not in self.known]:
                todo += missing
            else:
                op = self._makers[todo.pop()]
                self.known.update(zip(op.outputs, op(self.known), strict=True))
        return self.known[slot]

    def inline(
        self, called: Any, inputs: Sequence[int], around: tuple[Any, ...], iteration: int
    ) -> list[int]:
        jaxpr = getattr(called, "jaxpr", called)
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(called, "consts", ()), strict=True):
            slots[variable] = self.constant(value, variable.aval.dtype)

        def read(atom: Any) -> int:
            return self.constant(atom.val, atom.aval.dtype) if hasattr(atom, "val") else slots[atom]

        for eqn in jaxpr.eqns:
            origins, arguments = (*around, eqn.source_info), tuple(map(read, eqn.invars))
            op = Op(eqn.primitive.name, eqn.primitive.bind, eqn.params, arguments, (), origins, iteration)
            slots.update(zip(eqn.outvars, self._expand(op, [x.aval for x in eqn.outvars]), strict=True))
        return list(map(read, jaxpr.outvars))

    def _expand(self, op: Op, types: Sequence[Any]) -> list[int]:
        params = op.params
        if op.name in _CALLS:
            return self.inline(
                params.get("jaxpr") or params["call_jaxpr"], op.inputs, op.origins, op.iteration
            )
        if op.name == "cond":
            branch = params["branches"][int(self.value(op.inputs[0]))]
            return self.inline(branch, op.inputs[1:], op.origins, op.iteration)
        if op.name == "while":
            return self._while(op)
        return self._scan(op, types) if op.name == "scan" else self.add(op, types)

    def _while(self, op: Op) -> list[int]:
        first, second = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
        carry, number = list(op.inputs[second:]), 0
        while True:
            inside = op.origins, max(number, op.iteration)
            (again,) = self.inline(op.params["cond_jaxpr"], [*op.inputs[:first], *carry], *inside)
            if not np.any(self.value(again)):
                return carry
            carry = self.inline(op.params["body_jaxpr"], [*op.inputs[first:second], *carry], *inside)
            number += 1

    def _scan(self, op: Op, types: Sequence[Any]) -> list[int]:
        body, order = op.params["jaxpr"], -1 if op.params["reverse"] else 1
        carried = sum(x.shape == y.shape for x, y in zip(types, body.out_avals, strict=True))
        whole = sum(
            self.tape.types[x].shape == y.shape for x, y in zip(op.inputs, body.in_avals, strict=True)
        )
        constants, carry, rows = op.inputs[: whole - carried], list(op.inputs[whole - carried : whole]), []
        for number, row in enumerate(range(op.params["length"])[::order]):
            taken = [
                self.add(replace(op, name="row", function=_row, params={"row": row}, inputs=(slot,)), [like])[
                    0
                ]
                for slot, like in zip(op.inputs[whole:], body.in_avals[whole:], strict=True)
            ]
            results = self.inline(body, [*constants, *carry, *taken], op.origins, max(number, op.iteration))
            carry = results[:carried]
            rows.append(results[carried:])
        return carry + [
            self.add(replace(op, name="stack", function=_stack, params={}, inputs=parts), [like])[0]
            for parts, like in zip(zip(*rows[::order], strict=True), types[carried:], strict=True)
        ]


def _row(array: Any, row: int) -> Any:
    return np.asarray(array)[row] if isinstance(array.dtype, np.dtype) else array[row]


def _stack(*rows: Any) -> Any:
    return np.stack(rows) if isinstance(rows[0].dtype, np.dtype) else jax.numpy.stack(rows)


_MOVES = LAYOUTS | {"slice", "dynamic_slice", "split", "concatenate", "row"}
_ROLES = {
    **dict.fromkeys(PRODUCTS, "product"),
    **dict.fromkeys(("mul", "div"), "scale"),
    **dict.fromkeys(("add", "sub"), "shift"),
}


@dataclass(frozen=True)
class Use:
    """A weight's first meeting with the data."""

    at: int  # the operation's place
    upstream: frozenset[str]  # the weights that the data has passed by then
    operand: int  # the data's slot
    role: str  # product, scale, shift or other
    sums_last_axis: bool  # as a kernel of [out, in] does


class Flow:
    def __init__(self, tape: Tape) -> None:
        self.tape, self._names = tape, list(tape.weights)
        self._masks = {slot: 1 << bit for bit, slot in enumerate(tape.weights.values())}
        self._data = set(tape.batch)
        self.uses: dict[str, Use] = {}  # in order
        met = 0
        for at, op in enumerate(tape.ops):
            own = passed = 0
            for slot in op.inputs:
                if slot in self._data:
                    passed |= self._masks.get(slot, 0)
                else:
                    own |= self._masks.get(slot, 0)
            # A recurrent kernel first meets a state of zeros.
            operands = [x for x in op.inputs if x in self._data] or [
                x for x in op.inputs if own and op.name in PRODUCTS and not self._masks.get(x)
            ]
            self._masks |= dict.fromkeys(op.outputs, own | passed)
            if operands:
                self._data.update(op.outputs)
                for name in self._named(own & ~met):
                    upstream = frozenset(self._named(passed))
                    self.uses[name] = Use(at, upstream, tape.source(operands[0]), *self._role(name))
                met |= own

    def weights(self, slot: int) -> frozenset[str]:
        return frozenset(self._named(self._masks.get(slot, 0)))

    def is_activation(self, slot: int) -> bool:
        """Whether it holds real numbers that depend on both the data and the weights."""
        is_computed = slot in self._data and bool(self._masks.get(slot))
        return is_computed and jnp.issubdtype(self.tape.types[slot].dtype, jnp.floating)

    def applies_weight(self, op: Op) -> bool:
        return op.name in PRODUCTS and any(x not in self._data and self._masks.get(x) for x in op.inputs)

    def layer_inputs(self) -> set[int]:
        """The activations that are multiplied by a kernel. Any port has these, however it spells a layer."""
        products = filter(self.applies_weight, self.tape.ops)
        return {slot for op in products for slot in op.inputs if self.is_activation(slot)}

    def _named(self, mask: int) -> Iterator[str]:
        while mask:
            yield self._names[(mask & -mask).bit_length() - 1]
            mask &= mask - 1

    def _role(self, name: str) -> tuple[str, bool]:
        tape, slot, is_last = self.tape, self.tape.weights[name], True
        while (readers := tape.readers[slot]) and readers[0].name in _MOVES:
            if readers[0].name == "transpose":
                is_last ^= readers[0].params["permutation"][-1] != len(tape.types[slot].shape) - 1
            slot = readers[0].outputs[0]
        if not readers or readers[0].name != "dot_general":
            return _ROLES.get(readers[0].name if readers else "", "other"), False
        summed = readers[0].params["dimension_numbers"][0][readers[0].inputs.index(slot)]
        return "product", (len(tape.types[slot].shape) - 1 in summed) == is_last
