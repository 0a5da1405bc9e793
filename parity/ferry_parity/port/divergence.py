"""The first place in the graph, and in the port, that has no partner.

Two programs for one model share only some of their values, so lacking a partner proves nothing. But a value that agrees
clears everything that it was computed from. The first operation that nothing clears is where the two part.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ferry_parity.port.matching import Pair, Sample, as_numbers, rms
from ferry_parity.port.tape import LAYOUTS, PRODUCTS, Flow, Op
from ferry_parity.port.weightmap import Sources

EXACT = ("same", "transposed")
_LEAST_SHARE = 0.1  # of rows. Fewer may be missed by a sample, which would look like the end of an agreement.


@dataclass(frozen=True)
class Parting:
    ours: int  # the place of the graph's operation
    theirs: int
    last: Pair | None  # the last agreement that leads to it
    evidence: Sequence[Pair]


def near_misses(pairs: Sequence[Pair], port: Flow) -> list[Pair]:
    """Layers' inputs that are nearly right. Later layers can dilute such an error until the output hides it."""
    agreeing, inputs = {pair.ours for pair in pairs if pair.kind != "near"}, port.layer_inputs()
    inputs |= {port.tape.source(slot) for slot in inputs}
    near = [x for x in pairs if x.kind == "near" and x.ours not in agreeing and x.theirs in inputs]
    return sorted(near, key=lambda pair: (pair.ours, pair.error))


def find(graph: Flow, port: Flow, ends: tuple[int, int], pairs: Sequence[Pair], sources: Sources) -> Parting:
    """`ends` are two slots that should agree, and do not."""
    needed, their_needed = graph.tape.above(ends[:1]), port.tape.above(ends[1:])
    pairs = [
        x for x in pairs if graph.tape.makers[x.ours] in needed and x.ours != ends[0] and x.kind != "near"
    ]
    ours = _first(graph, needed, (pair.ours for pair in pairs))
    if ours is None or not _outlasts_padding(graph, ours, needed, _last(graph, ours, pairs)):
        pairs = [pair for pair in pairs if pair.kind in EXACT]
        ours = _first(graph, needed, (pair.ours for pair in pairs))
    ours = max(needed) if ours is None else ours
    last = _last(graph, ours, pairs)

    def variables(at: int) -> set[str]:
        names = port.weights(port.tape.ops[at].outputs[0])
        return {variable for name in names if (source := sources.get(name)) for variable in source.variables}

    mapped = {variable for source in sources.values() if source for variable in source.variables}
    passed = graph.weights(last.ours) & mapped if last else set()
    beyond = [at for at in their_needed if passed <= variables(at)]
    theirs = _first(port, beyond, (pair.theirs for pair in pairs))
    return Parting(ours, max(their_needed, default=0) if theirs is None else theirs, last, pairs)


def _last(graph: Flow, at: int, pairs: Sequence[Pair]) -> Pair | None:
    before = graph.tape.above(graph.tape.ops[at].inputs)
    leading = (pair for pair in pairs if graph.tape.makers[pair.ours] in before)
    return max(leading, key=lambda pair: (pair.ours, pair.share, -pair.theirs), default=None)


def _outlasts_padding(graph: Flow, at: int, needed: Collection[int], last: Pair | None) -> bool:
    """Rows of padding may differ harmlessly, so values that agree in the other rows are trusted.

    They are not if the agreement ends where rows are mixed, or lasts to the end: then the rows that differ matter.
    """
    op = graph.tape.ops[at]
    mixes = op.name in PRODUCTS and not (op.name == "dot_general" and graph.applies_weight(op))
    if last and last.kind not in EXACT and (mixes or last.share < _LEAST_SHARE):
        return False
    return _has_layers_after(graph, at, needed)


def _first(flow: Flow, places: Collection[int], agreeing: Iterable[int]) -> int | None:
    ops, cleared = flow.tape.ops, flow.tape.above(agreeing)
    open_ = (at for at in places if at not in cleared and not _only_moves(ops[at]))
    return min((at for at in open_ if flow.is_activation(ops[at].outputs[0])), default=None)


def _only_moves(op: Op) -> bool:
    """A loop's bookkeeping is spelt differently on each side, and is nobody's mistake."""
    is_kept = op.name in ("row", "stack", "dynamic_update_slice") or any(
        "TensorArray" in x for x in op.scopes
    )
    return is_kept or op.name in LAYOUTS


def _has_layers_after(flow: Flow, start: int, needed: Collection[int]) -> bool:
    reached = set(flow.tape.ops[start].outputs)
    for op in (flow.tape.ops[at] for at in sorted(needed) if at > start):
        if not reached.isdisjoint(op.inputs):
            if flow.applies_weight(op):
                return True
            reached.update(op.outputs)
    return False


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
