"""Say why two programs part, where the operations around that place fit a known mistake."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ferry.port.divergence import Parting
from ferry.port.flow import Flow
from ferry.port.matching import Sample, as_numbers, rms
from ferry.port.tape import LAYOUTS, PRODUCTS, Op

_AHEAD, _BEHIND = 14, 5  # operations, layouts aside
_MASKING = 1e3
_GELU_CUBIC = 0.044715
_WINDOWS = ("conv_general_dilated", "reduce_window_max", "reduce_window_sum", "reduce_window")
_FUNCTIONS = {"erf": "erf GELU", "erfc": "erf GELU", "logistic": "sigmoid", "tanh": "tanh", "expm1": "ELU"}


@dataclass(frozen=True)
class Spot:
    """One side's first operation without a partner."""

    flow: Flow
    at: int
    samples: Mapping[int, Sample]

    @property
    def op(self) -> Op:
        return self.flow.tape.ops[self.at]

    @cached_property
    def ahead(self) -> list[Op]:
        """It and what follows, up to the next products."""
        start = (*self.op.outputs, *filter(self.flow.is_activation, self.op.inputs))
        depths, found = dict.fromkeys(start, 0), [self.op]
        for op in self.flow.tape.ops[self.at + 1 :] if self.op.name not in PRODUCTS else ():
            depth = min((depths[x] for x in op.inputs if x in depths), default=_AHEAD) + (
                op.name not in LAYOUTS
            )
            if depth < _AHEAD:
                found.append(op)
                depths |= {} if op.name in PRODUCTS else dict.fromkeys(op.outputs, depth)
        return found

    def behind(self, op: Op, depth: int = _BEHIND) -> Iterator[Op]:
        for slot in op.inputs if depth else ():
            if (maker := self.flow.tape.maker(self.flow.tape.source(slot))) and maker.name not in PRODUCTS:
                yield maker
                yield from self.behind(maker, depth - 1)

    def scalars(self, op: Op) -> list[float]:
        return [value for slot in op.inputs if (value := self.flow.tape.scalar(slot)) is not None]

    def epsilon(self) -> float | None:
        tape = self.flow.tape
        for op in (*self.ahead, *self.behind(self.op, 2)):
            if op.name in ("rsqrt", "sqrt", "pow") and self.flow.weights(op.inputs[0]):
                sums = [x for x in (tape.maker(tape.source(op.inputs[0])), *tape.readers[op.outputs[0]]) if x]
                return next((value for x in sums if x.name == "add" for value in self.scalars(x)), 0.0)
        return None

    def functions(self) -> set[str]:
        size = self.flow.tape.size
        largest = max(size(op.outputs[0]) for op in self.ahead if op.name not in PRODUCTS or op is self.op)
        found = {_FUNCTIONS[op.name] for op in self.ahead if op.name in _FUNCTIONS}
        found |= {
            "ReLU"
            for x in self.ahead
            if x.name == "max" and 0 in self.scalars(x) and size(x.outputs[0]) == largest
        }
        for op in (each for each in self.ahead if each.name == "tanh"):
            if any(
                math.isclose(x, _GELU_CUBIC, rel_tol=1e-3) for y in self.behind(op) for x in self.scalars(y)
            ):
                found = found - {"tanh"} | {"tanh GELU"}
        return found

    def masks(self, reach: int) -> bool:
        """Whether a huge constant goes into one of the next operations."""
        tape, near = self.flow.tape, [op for op in self.ahead if op.name not in LAYOUTS][:reach]
        sums = [op for op in near if op.name in ("add", "sub", "select_n")]
        slots = [slot for op in sums for slot in op.inputs if not self.flow.weights(slot)]
        slots += [slot for at in tape.above(slots) for slot in tape.ops[at].inputs]
        constants = (tape.given[x] for x in slots if x in tape.given and x not in tape.batch)
        return any(x.dtype == np.float32 and (abs(as_numbers(x)) >= _MASKING).any() for x in constants)

    def window(self) -> dict[str, object] | None:
        op = next((op for op in self.ahead[:3] if op.name in _WINDOWS), None)
        if op is None:
            return None
        tape, params = self.flow.tape, op.params
        is_conv = op.name == _WINDOWS[0]
        sizes = zip(params.get("window_dimensions", ()), params["window_strides"], strict=False)
        axes = (
            params["dimension_numbers"].lhs_spec[2:]
            if is_conv
            else [x for x, y in enumerate(sizes) if y != (1, 1)]
        )
        own = range(len(axes)) if is_conv else axes
        padding = np.array([params["padding"][axis] for axis in own], int).reshape(-1, 2)
        if (before := tape.maker(op.inputs[0])) and before.name == "pad":
            padding += np.array([before.params["padding_config"][axis][:2] for axis in axes], int).reshape(
                -1, 2
            )
        return {
            "operation": "convolution" if is_conv else "max pooling" if "max" in op.name else "pooling",
            "padding": padding.tolist(),
            "stride": [params["window_strides"][axis] for axis in own],
            "dilation": list(params.get("rhs_dilation", ())),
        }


def explain(graph: Spot, port: Spot, parting: Parting) -> list[str]:
    found = [*_settings(graph, port), *_windows(graph, port), *_mask(graph, port)]
    return found or [*_constants(graph, port), *_order(graph, parting)][:1]


def _settings(graph: Spot, port: Spot) -> Iterator[str]:
    ours, theirs = graph.epsilon(), port.epsilon()  # TensorFlow's fused batch norm makes 1.001e-5 of 1e-5
    if ours is not None and theirs is not None and not math.isclose(ours, theirs, rel_tol=2e-3):
        yield f"The epsilon is {ours:g} in the graph and {theirs:g} in the port."
    elif (one := graph.functions()) != (other := port.functions()):
        names = [" and ".join(sorted(each)) or "none" for each in (one, other)]
        if _is_activation(graph) or _is_activation(port):
            yield f"The activation is {names[0]} in the graph and {names[1]} in the port."
    types = port.flow.tape.types
    if halves := {types[x].dtype.name for op in port.ahead for x in op.inputs} & {"bfloat16", "float16"}:
        yield f"The port computes in {min(halves)} here. Check it in float32."
    above = port.flow.tape.above(
        slot for op in port.ahead[:4] for slot in op.inputs if not port.flow.weights(slot)
    )
    if any(port.flow.tape.ops[at].name.startswith("random_") for at in above):
        yield "The port draws random numbers here. Turn its dropout off."
    kinds = _statistics(graph), _statistics(port)
    if all(kinds) and kinds[0] != kinds[1]:
        yield f"The graph normalizes by {kinds[0]}, and the port by {kinds[1]}."


def _is_activation(spot: Spot) -> bool:
    """Whether a function of single numbers starts here, before anything else is mixed in."""
    for op in spot.ahead:
        if op.name in _FUNCTIONS or (op.name == "max" and 0 in spot.scalars(op)):
            return True
        if op.name.startswith("reduce") or op.name in PRODUCTS:
            break
    return False


def _statistics(spot: Spot) -> str | None:
    near = (*spot.ahead, *(each for op in spot.ahead[:4] for each in spot.behind(op, 3)))
    root = next(
        (op for op in near if op.name in ("rsqrt", "sqrt") and spot.flow.weights(op.outputs[0])), None
    )
    if root is None:
        return None
    return "the batch's statistics" if spot.flow.is_activation(root.outputs[0]) else "moving averages"


def _windows(graph: Spot, port: Spot) -> Iterator[str]:
    if (ours := graph.window()) and (theirs := port.window()):
        for key in ours:
            if ours[key] != theirs[key]:
                yield f"The {key} is {ours[key]} in the graph and {theirs[key]} in the port."
                return


def _mask(graph: Spot, port: Spot) -> Iterator[str]:
    takes_mask = any(not graph.flow.weights(x) and graph.flow.tape.scalar(x) is None for x in graph.op.inputs)
    if not (takes_mask and graph.masks(2)):
        return
    if not port.masks(3):
        yield "The graph applies a mask here, and the port does not."
    elif any(
        port.samples[x].numbers.max() > _MASKING
        for op in port.ahead[:3]
        for x in op.outputs
        if x in port.samples
    ):
        yield "The mask has the wrong sign: the port raises the scores that the graph lowers."
    else:
        yield "The masks differ: the port hides other positions than the graph, as an inverted mask would."


def _constants(graph: Spot, port: Spot) -> Iterator[str]:
    ours = graph.samples.get(graph.op.outputs[0])
    theirs = port.samples.get(port.op.outputs[0])
    if ours and theirs and math.prod(ours.shape) == math.prod(theirs.shape):
        factor = theirs.size / ours.size
        if abs(factor - 1) > 1e-3 and rms(theirs.numbers - factor * ours.numbers) < 1e-4 * theirs.size:
            yield f"A scale differs: the port's values are {factor:.4g} times the graph's."
    for value in graph.scalars(graph.op):
        if graph.op.name in ("mul", "div") and value and graph.op.outputs[0] in graph.samples:
            factor = value if graph.op.name == "mul" else 1 / value
            yield f"A scale is missing or differs: the graph multiplies by {factor:.4g} here."
        elif graph.op.name == "add":
            yield f"The graph adds {value:g} here, as an LSTM does for its forget bias."


def _order(graph: Spot, parting: Parting) -> Iterator[str]:
    kinds = {pair.kind for pair in parting.evidence if pair.ours in graph.op.inputs}
    if graph.flow.applies_weight(graph.op) and kinds:
        yield "Its input has the right numbers. Check their order (a transpose before a reshape), and its kernel."
