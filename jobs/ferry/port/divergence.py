"""The first place in the graph, and in the port, that has no partner.

Two programs for one model share only some of their values, so lacking a partner proves nothing. But a value that agrees
clears everything that it was computed from. The first operation that nothing clears is where the two part.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ferry.port.flow import Flow
from ferry.port.matching import Pair
from ferry.port.tape import LAYOUTS, PRODUCTS, Op
from ferry.port.weightmap import Sources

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
