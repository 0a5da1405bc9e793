"""What each value of a tape depends on, and where each weight first meets the data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp

from ferry.port.tape import LAYOUTS, PRODUCTS, Op, Tape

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
