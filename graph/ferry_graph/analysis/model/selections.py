"""Rows that a mask selects, as with `tf.boolean_mask`. All rows are computed, and the mask goes into their sum."""

from __future__ import annotations

from ferry_graph.analysis.model import terms
from ferry_graph.analysis.model.sizes import (
    same,
)
from ferry_graph.analysis.model.terms import (
    ALONG_ROWS,
    ELEMENTWISE,
    REDUCTIONS,
    Term,
    elementwise,
    make,
    reshape,
)


def masked(term: Term) -> Term | None:
    if term.op == "take" and not term["axis"] and (at := term.args[1].behind("reshape")).op == "positions":
        is_rows = at.shape[1] == 1 and same(term.args[1].shape[0], at.shape[0])
        rows = reshape(term.args[0], (term.args[0].shape[0], *term.shape[1:]))
        return make("selected", [rows, at.args[0]], term.shape, term.dtype) if is_rows else None
    chosen = [arg for arg in term.args if arg.op == "selected"]
    if not chosen or any(arg.args[1] is not chosen[0].args[1] for arg in chosen):
        return None
    (rows, mask), count = chosen[0].args, chosen[0].shape[0]
    args = [arg.args[0] if arg in chosen else arg for arg in term.args]
    if any(same(size, count) for arg in args for size in arg.shape):
        return None
    if term.op == "segment_sum" or (
        term.op in ("sum", "mean") and any(at % rows.rank == 0 for at in term["axes"])
    ):
        kept = elementwise("where", reshape(mask, (*mask.shape, *[1] * (rows.rank - 1))), rows, 0)
        if term.op != "mean":
            return term.with_args(kept, *args[1:])
        share = terms.reduce("mean", make("cast", [mask], mask.shape, term.dtype), [0])
        return elementwise("div", term.with_args(kept), share)
    keeps_rows = term.op in (*ELEMENTWISE, *ALONG_ROWS, *REDUCTIONS, "reshape", "matmul", "take", "pick") or (
        term.op == "index" and term["key"][0] == slice(None)
    )
    if not (keeps_rows and term.shape and same(term.shape[0], count)):
        return None
    return make(
        "selected",
        [term.with_args(*args, shape=(rows.shape[0], *term.shape[1:])), mask],
        term.shape,
        term.dtype,
    )
