"""Rules that give a kernel back its plain product, where an einsum, an RNN or a sampled loss had taken it apart."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ferry_graph.analysis.model import terms
from ferry_graph.analysis.model.layers import Dense, layer_of
from ferry_graph.analysis.model.lifts import call
from ferry_graph.analysis.model.sizes import (
    is_one,
    same,
)
from ferry_graph.analysis.model.terms import Term, elementwise, reshape, transpose


def kernel_order(term: Term) -> Term | None:
    """An einsum shuffles the features around its product. The kernel can take that over, and its shuffles cancel."""
    if term.op == "transpose" and (split := term.args[0]).op == "reshape" and _applies_kernel(split.args[0]):
        x, kernel = split.args[0].args
        if (axes := _trailing(term["axes"], split.shape, x.shape[:-1])) is not None:
            parts = reshape(kernel, (kernel.shape[0], *split.shape[x.rank - 1 :]))
            moved = reshape(transpose(parts, [0, *(at + 1 for at in axes)]), kernel.shape)
            return reshape(terms.matmul(x, moved), term.shape)
    if (
        _applies_kernel(term)
        and (merged := term.args[0]).op == "reshape"
        and merged.args[0].op == "transpose"
    ):
        shuffled, kernel = merged.args[0], term.args[1]
        count = next(
            (at for at in range(shuffled.rank) if math.prod(shuffled.shape[at:]) == kernel.shape[0]), 0
        )
        if (
            count
            and (axes := _trailing(shuffled["axes"], shuffled.shape, shuffled.shape[:count])) is not None
        ):
            parts = reshape(kernel, (*shuffled.shape[count:], kernel.shape[1]))
            moved = reshape(transpose(parts, [*np.argsort(axes).tolist(), len(axes)]), kernel.shape)
            return terms.matmul(reshape(shuffled.args[0], merged.shape), moved)
    return _merged_heads(term)


def _merged_heads(term: Term) -> Term | None:
    """Where heads were moved back and shuffled in one transpose, only the shuffle goes to the kernel."""
    if not (
        _applies_kernel(term)
        and term.args[0].op == "reshape"
        and term.args[1].behind("reshape").op == "transpose"
    ):
        return None
    shuffled, kernel = term.args[0].args[0], term.args[1]
    if shuffled.op != "transpose" or shuffled.rank < 3 or math.prod(shuffled.shape[-2:]) != kernel.shape[0]:
        return None
    if shuffled["axes"][-2] < shuffled["axes"][-1]:
        return None
    moved = reshape(transpose(reshape(kernel, (*shuffled.shape[-2:], -1)), [1, 0, 2]), kernel.shape)
    return terms.matmul(reshape(terms.swapped(shuffled), term.args[0].shape), moved)


def _applies_kernel(term: Term) -> bool:
    return term.op == "matmul" and term.args[1].rank == 2 and term.args[1].sources == {"weight"}


def _trailing(axes: Sequence[int], shape: terms.Shape, leading: terms.Shape) -> list[int] | None:
    """The order of the axes after `leading`, if those stay as they are."""
    count = len(leading)
    stay = tuple(axes[:count]) == tuple(range(count)) and same(shape[:count], leading)
    return [at - count for at in axes[count:]] if stay else None


def gates(term: Term) -> Term | None:
    """A slice that is a third or a quarter of a dense layer's features is one part of a split."""
    if (
        term.op != "index"
        or len(term["key"]) != term.rank
        or (x := term.args[0]).shape[:-1] != term.shape[:-1]
    ):
        return None
    part, width = term["key"][-1], term.shape[-1]
    if not layer_of(x.behind("add"), Dense) or x.shape[-1] not in (3 * width, 4 * width) or width == 1:
        return None
    if set(map(repr, term["key"][:-1])) - {repr(slice(None))} or part.step or (part.start or 0) % width:
        return None
    results = ((term.shape, term.dtype),) * (x.shape[-1] // width)
    split = terms.make("split", [x], x.shape, x.dtype, axis=-1, results=results)
    return terms.item(split, (part.start or 0) % x.shape[-1] // width)


def whole_features(term: Term) -> Term | None:
    """A bias that is added head by head, or a kernel that is applied gate by gate, is applied at once."""
    if (
        (
            term.op == "matmul"
            and (part := term.args[1]).op == "index"
            and part.args[0].op == "weight"
            and part.args[0].rank == 2
        )
        and len(part["key"]) == 2
        and part["key"][0] == slice(None)
    ):
        return terms.index(
            terms.matmul(term.args[0], part.args[0]), [*[slice(None)] * (term.rank - 1), part["key"][1]]
        )
    if term.op != "add" or term.args[0].op != term.args[1].op or term.args[0].op not in ("reshape", "index"):
        return None
    left, right = (arg.args[0] for arg in term.args)
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-1] or not left.is_activation:
        return None
    if term.args[0].op == "reshape":
        is_bias = (
            right.op == "weight"
            and right.rank == 1
            and term.shape[-term.args[1].rank :] == term.args[1].shape
        )
        return term.args[0].with_args(elementwise("add", left, right)) if is_bias else None
    keys = [(arg["key"], arg.args[0].rank) for arg in term.args]
    on_last = all(len(key) == rank and key[:-1] == (slice(None),) * (rank - 1) for key, rank in keys)
    is_gate = (
        on_last
        and keys[0][0][-1] == keys[1][0][-1]
        and left.rank >= right.rank
        and left.behind("add").op == "matmul"
    )
    return term.args[0].with_args(elementwise("add", left, right)) if is_gate else None


def sampled_logits(term: Term) -> Term | None:
    """Those of `tf.nn.nce_loss` and `tf.nn.sampled_softmax_loss`: of the true class, and then of the sampled ones."""
    if term.op != "concat" or len(term.args) != 2 or term.rank != 2 or not is_one(term.args[0].shape[1]):
        return None
    near = terms.walk(term.args[1:], lambda x: x.op not in ("add", "sub", "log"))
    found = {x.op: x for x in near}
    if not found.keys() >= {"matmul", "index", "pick"} or found["pick"].args[1].op != "item":
        return None
    (x, rows), biases, (expected, sampled) = found["matmul"].args, found["index"].args[0], found["pick"].args
    if (table := rows.behind("transpose", "index")).op != "take" or biases.op != "take":
        return None
    labels = reshape(table.args[1].args[0], x.shape[:1])
    args = [x, table.args[0], biases.args[0], labels, sampled, expected]
    return call("sampled_logits", args, (x.shape[0], term.shape[1]), hide_hits="where" in found)
