"""The pattern of multi-head attention, whether its heads have an axis of their own or lie along the batch's."""

from __future__ import annotations

import math

import numpy as np

from ferry_graph.analysis.model import patterns, terms
from ferry_graph.analysis.model.layers import Attention, Dropout, applied, layer_of
from ferry_graph.analysis.model.patterns import cuts, short, value
from ferry_graph.analysis.model.simplify import split_and_joined
from ferry_graph.analysis.model.sizes import (
    combine,
    is_one,
)
from ferry_graph.analysis.model.terms import ELEMENTWISE, Term, elementwise, make, reshape, transpose

_HIDDEN = -1e3  # a score that is lowered by more than this has no share in a softmax


def attention(term: Term) -> Term | None:
    """From the product of its weights and its values."""
    if term.op != "matmul" or term.rank not in (3, 4):
        return None
    weights, v = term.args
    dropout = layer_of(weights, Dropout)
    softmax = weights.args[0] if dropout and not dropout.shared else weights
    if softmax.op != "softmax" or not (found := _scores(softmax.args[0])):
        return None
    product, scale, causal, extra = found
    q, factor = patterns.scaling(product.args[0])
    parts = [_merged(x) for x in (q, terms.swapped(product.args[1]), v)]
    if len({part and (part[0].shape[::2], part[1]) for part in parts}) > 1 or not (
        parts[0] and parts[1] and parts[2]
    ):
        return None
    (q, heads), (k, _), (v, _) = parts[0], parts[1], parts[2]
    if extra and term.rank == 3:
        if not (extra := _for_one_head(extra, heads)):
            return None
        extra = reshape(extra, (extra.shape[0], 1, *extra.shape[1:])) if extra.rank == 3 else extra
    if not math.isclose(rest := scale * factor * math.sqrt(term.shape[-1]), 1, rel_tol=1e-6):
        q = elementwise("mul", q, rest)
    takes = None if extra is None else "mask" if extra.dtype == terms.BOOL else "bias"
    layer = Attention(heads, causal, takes, dropout and dropout.rate)
    joined = applied(layer, q, q, k, v, *filter(None, [extra]), node=weights.name)
    shape = (*q.shape[:2], term.shape[-1])
    if term.rank == 4:
        return transpose(reshape(joined, (*shape[:2], heads, shape[2])), [0, 2, 1, 3])
    split = make("split", [joined], q.shape, q.dtype, axis=-1, results=((shape, q.dtype),) * heads)
    return make("concat", [terms.item(split, at) for at in range(heads)], term.shape, term.dtype, axis=0)


def _merged(x: Term) -> tuple[Term, int] | None:
    """As [batch, length, features], and its number of heads."""
    if x.rank == 4 and x.op == "transpose":
        batch, heads, length, width = x.shape
        return reshape(transpose(x, [0, 2, 1, 3]), (batch, length, heads * width)), heads
    split = split_and_joined(x)
    return (
        (split.args[0], len(x.args))
        if split and x.rank == 3 and (split["axis"], x["axis"]) == (-1, 0)
        else None
    )


def _for_one_head(mask: Term, heads: int) -> Term | None:
    """A mask that was repeated along the batch, once for each head."""
    if mask.op == "tile" and tuple(mask["reps"]) == (heads, *[1] * (mask.rank - 1)):
        return mask.args[0]
    if "input" not in mask.sources:
        return mask if mask.rank < 3 or is_one(mask.shape[0]) else None
    if mask.op not in (*ELEMENTWISE, "reshape", "index") or mask.attrs.get("key", (slice(None),))[0] != slice(
        None
    ):
        return None
    args = [_for_one_head(arg, heads) for arg in mask.args]
    shape = (combine("floordiv", mask.shape[0], heads), *mask.shape[1:])
    return mask.with_args(*filter(None, args), shape=shape) if all(args) else None


def _is_triangle(visible: np.ndarray) -> bool:
    is_square = visible.ndim > 1 and visible.shape[-1] == visible.shape[-2]
    return is_square and bool((visible == np.tri(visible.shape[-1])).all())


def _scores(scores: Term) -> tuple[Term, float, bool, Term | None] | None:
    """The product of queries and keys, its scale, whether it is causal, and any other mask or bias."""
    for edge in cuts(scores, lambda term: not term.is_activation, 8):
        products = [term for term in edge if term.is_activation]
        if len(products) == 1 and products[0].op == "matmul":
            low, high = (value(scores, {products[0]: x}) for x in (0.0, 1.0))
            scale, visible = short((high - low).max(), 7), low > _HIDDEN
            is_causal = _is_triangle(visible)
            shown = np.where(visible, value(scores, {products[0]: -50.0}), -50 * scale)
            if (is_causal or visible.all()) and np.allclose(shown, -50 * scale, rtol=1e-5):
                return products[0], scale, is_causal, None
    splits: list[tuple[Term, Term]] = []
    if scores.op in ("add", "sub"):
        splits = [
            (scores.args[0], scores.args[1] if scores.op == "add" else elementwise("neg", scores.args[1]))
        ]
    elif scores.op == "where" and (scores.args[2].number or 0) < _HIDDEN:
        splits = [(scores.args[1], scores.args[0])]
    elif scores.op == "where" and (scores.args[1].number or 0) < _HIDDEN:
        splits = [(scores.args[2], elementwise("logical_not", scores.args[0]))]
    for rest, extra in splits:
        if (found := _scores(rest)) and extra.dtype == terms.BOOL and _is_triangle(value(extra, {})):
            return *found[:2], True, found[3]
        if found and not found[3]:
            return *found[:3], extra
    return None
