"""Rules that undo what TF1 forced on a model: flattened batches, explicit broadcasts, einsums as products."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ferry_graph.analysis.model import kernels, rewriting, selections, terms
from ferry_graph.analysis.model.loops import row
from ferry_graph.analysis.model.sizes import (
    FIXED_ROWS,
    Size,
    factors,
    is_one,
    product,
    same,
)
from ferry_graph.analysis.model.terms import (
    ELEMENTWISE,
    REDUCTIONS,
    Term,
    broadcast,
    const,
    elementwise,
    make,
    reshape,
    transpose,
)

_NEUTRAL = {"add": (0, 0), "mul": (1, 1), "sub": (None, 0), "div": (None, 1), "pow": (None, 1)}


def simplify(roots: Sequence[Term]) -> list[Term]:
    return rewriting.rewrite(roots, _RULES)


def _layouts(term: Term) -> Term | None:
    if term.op not in ("reshape", "transpose", "broadcast", "index"):
        return None
    (x,) = term.args
    if term.op == x.op == "transpose":
        return transpose(x, term["axes"])
    if term.op in ("reshape", "broadcast") and same(term.shape, x.shape):
        return x
    if term.op == x.op != "index":
        return term.with_args(x.args[0])
    if _is_filled(x):
        return broadcast(x.args[0], term.shape)
    if term.op == "index" and x.op == "stack" and x["axis"] == 0 and isinstance(term["key"][0], int):
        return terms.index(x.args[term["key"][0]], term["key"][1:])
    if (
        term.op == "index"
        and x.op == "transpose"
        and x["axes"][0] == 1
        and len(term["key"]) == 1
        and x["axes"][2:] == tuple(range(2, x.rank))
    ):
        return (
            terms.index(x.args[0], [slice(None), *term["key"]]) if isinstance(term["key"][0], int) else None
        )
    if term.op == "reshape" and same(_wide(term.shape), _wide(x.shape)):
        return _only_unit_axes(term, x)
    return None


def _wide(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if not is_one(size)]


def _only_unit_axes(term: Term, x: Term) -> Term | None:
    """A reshape that adds or drops axes of one, which what comes before it can do as well."""
    if x.op == "broadcast":
        inner = (1,) * (x.rank - x.args[0].rank) + x.args[0].shape
        kept = iter(own for own, size in zip(inner, x.shape, strict=True) if not is_one(size))
        return broadcast(
            reshape(x.args[0], [1 if is_one(size) else next(kept) for size in term.shape]), term.shape
        )
    if x.op == "cast" and x.args[0].op == "reshape":
        return make("cast", [reshape(x.args[0], term.shape)], term.shape, x.dtype)
    if x.op in REDUCTIONS and x["axes"]:
        others = (terms.reduce(x.op, x.args[0], x["axes"], keepdims) for keepdims in (False, True))
        return next((other for other in others if same(other.shape, term.shape)), None)
    if x.op == "index" and None not in x["key"] and all(isinstance(part, slice) for part in x["key"]):
        key = [
            part.start or 0 if is_one(size) and part != slice(None) else part
            for part, size in zip(x["key"], x.shape, strict=False)
        ]
        return other if same((other := terms.index(x.args[0], key)).shape, term.shape) else None
    return None


def _transposed_units(term: Term) -> Term | None:
    if term.op == "transpose" and (
        moved := [at for at in term["axes"] if not is_one(term.args[0].shape[at])]
    ) == sorted(moved):
        return None if term.args[0].op == "weight" else make("reshape", term.args, term.shape, term.dtype)
    return None


def _arithmetic(term: Term) -> Term | None:
    if term.op == "where" and (test := term.args[0].number) is not None:
        return broadcast(term.args[1 if test else 2], term.shape)
    if (
        term.op == "div_no_nan"
        and term.args[1].sources <= {"size", "example"}
        and terms.evaluate(term.args[1], {}).all()
    ):
        return elementwise("div", *term.args)
    for at, neutral in enumerate(_NEUTRAL.get(term.op, ())):
        if neutral is not None and term.args[at].number == neutral:
            return term.args[1 - at]
    if term.op == "matmul" and is_one(term.args[0].shape[-1]) and "weight" not in term.args[1].sources:
        return elementwise("mul", *term.args)
    if term.op == "matmul" and is_one(term.shape[-1]) and term.args[1].behind("broadcast").number == 1:
        return terms.reduce("sum", term.args[0], [-1], keepdims=True)
    if term.op == "pow" and term.args[1].number in (0.5, -0.5) and term.shape:
        return elementwise("sqrt" if term.args[1].number == 0.5 else "rsqrt", term.args[0])
    if term.op in REDUCTIONS and not term.shape and term.args[0].op == "reshape":
        return terms.reduce(term.op, term.args[0].args[0], range(term.args[0].args[0].rank))
    if term.op == "cast" and term.args[0].op == "cast" and term.args[0].args[0].dtype == terms.BOOL:
        flags = term.args[0].args[0]
        return flags if term.dtype == terms.BOOL else term.with_args(flags)
    return None


def split_and_joined(term: Term) -> Term | None:
    """The split whose parts this concatenates, all and in order."""
    if term.op != "concat" or term.args[0].op != "item" or (whole := term.args[0].args[0]).op != "split":
        return None
    parts = [(x.op, x.args[:1], x.attrs.get("at")) for x in term.args]
    return whole if parts == [("item", (whole,), at) for at in range(len(whole["results"]))] else None


def _splits(term: Term) -> Term | None:
    """A split and a concatenation that undo each other."""
    if (whole := split_and_joined(term)) and whole["axis"] == term["axis"]:
        return whole.args[0]
    if (
        term.op == "item"
        and (split := term.args[0]).op == "split"
        and (joined := split.args[0]).op == "concat"
    ):
        fits = joined["axis"] == split["axis"] and [x.shape for x in joined.args] == [
            x for x, _ in split["results"]
        ]
        return joined.args[term["at"]] if fits else None
    return None


def _blends(term: Term) -> Term | None:
    """`(1 - flag) * a + flag * b`, as BERT spells its warm-up."""
    if term.op != "add" or term.shape or any(arg.op != "mul" for arg in term.args):
        return None
    for (rest, no), (share, yes) in itertools.permutations(arg.args for arg in term.args):
        is_flag = share.op == "cast" and share.args[0].dtype == terms.BOOL
        if is_flag and rest.op == "sub" and rest.args[0].number == 1 and rest.args[1] is share:
            return elementwise("where", share.args[0], yes, no)
    return None


def _batch_major(term: Term) -> Term | None:
    """A loop over a transposed sequence runs along its second axis, and stacks its outputs there too."""
    if (
        term.op == "row"
        and not term["axis"]
        and (x := term.args[0]).op == "transpose"
        and x["axes"] == (1, 0, *range(2, x.rank))
    ):
        return row(term["loop"], x.args[0], axis=1)
    if term.op != "item" or (scan := term.args[0]).op != "scan" or scan["axis"]:
        return None
    count, rows = (
        scan["states"],
        [x for x in terms.walk([scan]) if x.op == "row" and x["loop"] == scan["loop"]],
    )
    if not any(x["axis"] for x in rows) or not all(x.shape for x in scan.args[2 * count :]):
        return None
    results = [
        *scan["results"][:count],
        *(((shape[1], shape[0], *shape[2:]), dtype) for shape, dtype in scan["results"][count:]),
    ]
    moved = terms.item(
        make(
            "scan", scan.args, scan.shape, scan.dtype, **{**scan.attrs, "axis": 1, "results": tuple(results)}
        ),
        term["at"],
    )
    return moved if term["at"] < count else transpose(moved, [1, 0, *range(2, term.rank)])


def _implicit_broadcasts(term: Term) -> Term | None:
    """They move towards the results, and vanish where another operand has the full shape."""
    if term.op == "take" and term["axis"] == 0 and term.args[1].op in ("broadcast", "reshape"):
        table, at = term.args[0], term.args[1].args[0]
        rows = term.with_args(table, at, shape=(*at.shape, *table.shape[1:]))
        return make(term.args[1].op, [rows], term.shape, term.dtype)
    if term.op in ("sum", "mean") and _is_filled(term.args[0]):
        count = product(term.args[0].shape[at] for at in term["axes"]) if term.op == "sum" else 1
        total = elementwise(
            "mul", term.args[0].args[0], make("cast", [const(count, terms.INT)], (), term.dtype)
        )
        return broadcast(total, term.shape)
    if term.op == "concat" and term["axis"] == -1 and term.rank > 1 and all(map(_is_filled, term.args)):
        parts = [broadcast(x.args[0], x.shape[-1:]) for x in term.args]
        return broadcast(term.with_args(*parts, shape=term.shape[-1:]), term.shape)
    if term.op == "cross_entropy" and (labels := term.args[1]).op == "broadcast":
        logits = term.args[0]
        return (
            None
            if same(labels.shape, logits.shape)
            else term.with_args(logits, broadcast(labels, logits.shape))
        )
    if term.op not in ELEMENTWISE:
        return None
    args = [_unbroadcast(arg) for arg in term.args]
    shape = terms.broadcast_shapes(arg.shape for arg in args)
    if all(new is old for new, old in zip(args, term.args, strict=True)):
        return None
    if shape != term.shape and all(old.op != "broadcast" for old in term.args):
        return None
    return broadcast(term.with_args(*args, shape=shape), terms.broadcast_shapes([shape, term.shape]))


def _is_filled(x: Term) -> bool:
    return x.op == "broadcast" and not x.args[0].shape


def _unbroadcast(x: Term) -> Term:
    inner = x.args[0] if x.args else x
    only_leading_ones = x.op == "reshape" and same(x.shape, (1,) * (x.rank - inner.rank) + inner.shape)
    return inner if x.op == "broadcast" or only_leading_ones else x


def _rows_of(x: Term) -> terms.Shape | None:
    """The axes that were flattened into the first one."""
    if x.op != "reshape" or not x.shape:
        return None
    source = x.args[0].shape
    starts = (source[:count] for count in range(2, len(source) + 1))
    leading = next((start for start in starts if same(product(start), x.shape[0])), ())
    return leading if len(_wide(leading)) > 1 else None


def _unflattened(x: Term, leading: terms.Shape) -> Term:
    return make("reshape", [x], (*leading, *x.shape[1:]), x.dtype)


def _unflatten(term: Term) -> Term | None:
    """TF1's products took only matrices. What treats all rows alike is done before the flattening."""
    along_last = term.attrs.get("axis") == -1 and term.op == "concat"
    if term.op in REDUCTIONS and (leading := _rows_of(term.args[0])):
        axes = [at % term.args[0].rank for at in term["axes"]]
        wider = [
            each for at in axes for each in (range(len(leading)) if at == 0 else [at + len(leading) - 1])
        ]
        return make(
            "reshape",
            [terms.reduce(term.op, _unflattened(term.args[0], leading), wider, term["keepdims"])],
            term.shape,
            term.dtype,
        )
    if term.op == "matmul" and term.rank == 2:
        with_rows = term.args[:1]
    elif term.op in ELEMENTWISE:
        with_rows = tuple(x for x in term.args if x.shape and x.rank == term.rank and not is_one(x.shape[0]))
    elif (term.op in terms.ALONG_ROWS and not term.attrs.get("shared")) or (along_last and term.rank > 1):
        with_rows = term.args
    else:
        return None
    if not (leading := next(filter(None, map(_rows_of, with_rows)), None)):
        return None
    args = [_unflattened(x, leading) if x in with_rows else x for x in term.args]
    return make("reshape", [term.with_args(*args, shape=(*leading, *term.shape[1:]))], term.shape, term.dtype)


def _through_transposes(term: Term) -> Term | None:
    """Transposes move towards the results too, so that those of NCHW layers and of time-major loops meet."""
    if (
        term.op not in (*ELEMENTWISE, "dropout", "concat")
        or term.attrs.get("shared")
        or not term.is_activation
    ):
        return None
    wide = [x for x in term.args if x.is_activation]
    if not wide or any(x.op != "transpose" or x["axes"] != wide[0]["axes"] for x in wide):
        return None
    back = np.argsort(wide[0]["axes"]).tolist()
    if len(back) != term.rank or (term.op == "concat" and len(wide) < len(term.args)):
        return None
    args = [
        transpose(reshape(x, (1,) * (term.rank - x.rank) + x.shape), back) if x.shape else x
        for x in term.args
    ]
    attrs = (
        {"axis": terms.axis_of(wide[0]["axes"][term["axis"]], term.rank)}
        if term.op == "concat"
        else term.attrs
    )
    return transpose(
        make(term.op, args, [term.shape[at] for at in back], term.dtype, **attrs), wide[0]["axes"]
    )


def _means(term: Term) -> Term | None:
    """A sum that is divided by its number of terms. A constant is that number only if the batch could not change."""
    if term.op != "div" or (total := term.args[0]).op != "sum" or not total["axes"]:
        return None
    count = product(total.args[0].shape[at] for at in total["axes"])
    divisor = term.args[1].behind("cast")
    is_fixed = all(not isinstance(part, Size) or part.op == FIXED_ROWS for part in factors([count]))
    if (
        divisor.op == "const"
        and not divisor.shape
        and (same(divisor["value"].item(), count) or (is_fixed and divisor.number == count))
    ):
        return make("mean", total.args, term.shape, term.dtype, **total.attrs)
    return None


def _rows_by_position(term: Term) -> Term | None:
    """TF1 picks from each row by adding offsets to flattened positions, or by pairing them with row numbers."""
    if (
        term.op == "pick"
        and (rows := term.args[1]).op == "arange"
        and rows["range"] == (0, term.args[0].shape[0], 1)
    ):
        count = term.args[0].shape[0]
        if isinstance(count, Size) and not isinstance(rows.shape[0], Size):
            return term.with_args(
                term.args[0], make("arange", [], [count], rows.dtype, range=(0, count, 1)), *term.args[2:]
            )
    if (
        term.op != "take"
        or term["axis"]
        or not (leading := _rows_of(term.args[0]))
        or term.args[1].op != "add"
    ):
        return None
    source = _unflattened(term.args[0], leading)
    for at, offsets in (term.args[1].args, term.args[1].args[::-1]):
        if len(leading) == 2 and offsets.sources <= {"size", "example"} and at.rank == offsets.rank in (1, 2):
            expected = (np.arange(leading[0]) * leading[1]).reshape(-1, *[1] * (at.rank - 1))
            if np.array_equal(terms.evaluate(offsets, {}), expected):
                numbers = make("arange", [], leading[:1], at.dtype, range=(0, leading[0], 1))
                return make(
                    "pick",
                    [source, reshape(numbers, (leading[0], *[1] * (at.rank - 1))), at],
                    term.shape,
                    term.dtype,
                )
    return None


def _convolutions(term: Term) -> Term | None:
    """Padding joins the convolution after it, and one with a height of one is one-dimensional."""
    if term.op != "conv":
        return None
    x, kernel = term.args
    has_zeros = x.op == "pad" and len(x.args) == 1 and x["mode"] == "constant"
    if has_zeros and term["padding"] == "VALID" and x["widths"][0] == x["widths"][-1] == (0, 0):
        attrs = {**term.attrs, "padding": x["widths"][1:-1]}
        return make("conv", [x.args[0], kernel], term.shape, term.dtype, **attrs)
    if (
        x.op == "reshape"
        and x.rank == 4
        and is_one(x.shape[1])
        and kernel.op == "reshape"
        and kernel.args[0].rank == 3
    ):
        attrs = {key: value if isinstance(value, str) else value[1:] for key, value in term.attrs.items()}
        rows = reshape(x, (x.shape[0], *x.shape[2:]))
        narrow = make("conv", [rows, kernel.args[0]], (term.shape[0], *term.shape[2:]), term.dtype, **attrs)
        return make("reshape", [narrow], term.shape, term.dtype)
    return None


_RULES = (
    selections.masked,
    _layouts,
    _transposed_units,
    _arithmetic,
    _splits,
    _blends,
    _batch_major,
    _implicit_broadcasts,
    kernels.kernel_order,
    _unflatten,
    _through_transposes,
    kernels.whole_features,
    kernels.gates,
    kernels.sampled_logits,
    _means,
    _rows_by_position,
    _convolutions,
)
