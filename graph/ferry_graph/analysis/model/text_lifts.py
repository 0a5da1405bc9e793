"""The ops of language and graph models as terms: fused LSTMs, sampled and CTC losses, and sparse products."""

from __future__ import annotations

import math

import numpy as np

from ferry_graph.analysis.model import loops, terms
from ferry_graph.analysis.model.image_lifts import LIFTS
from ferry_graph.analysis.model.lifts import NotLifted, call, columns, ints, lifts
from ferry_graph.analysis.model.sizes import (
    Size,
)
from ferry_graph.analysis.model.terms import (
    BOOL,
    FLOAT,
    INT,
    Term,
    const,
    elementwise,
    formula,
    make,
    reshape,
)
from ferry_graph.graph import Node

__all__ = ["LIFTS", "SAMPLERS", "chances"]

SAMPLERS = ("LogUniformCandidateSampler", "UniformCandidateSampler", "FixedUnigramCandidateSampler")


def _cell(node: Node, x: Term, c: Term, h: Term, kernel: Term, *vectors: Term) -> list[Term]:
    """Its gates, its state and its output, in TensorFlow's order."""
    *peepholes, bias = vectors
    joined = make("concat", [x, h], (x.shape[0], kernel.shape[0]), x.dtype, axis=-1)
    total, shape = elementwise("add", terms.matmul(joined, kernel), bias), (x.shape[0], h.shape[1])
    split = make("split", [total], total.shape, x.dtype, axis=-1, results=((shape, x.dtype),) * 4)
    i, g, f, o = (terms.item(split, at) for at in range(4))

    def gate(of: Term, state: Term, at: int) -> Term:
        peeks = node.attrs.get("use_peephole")
        return formula("sigmoid(x + w * c)" if peeks else "sigmoid(x)", x=of, w=peepholes[at], c=state)

    i, g = gate(i, c, 0), elementwise("tanh", g)
    f = gate(elementwise("add", f, node.attrs.get("forget_bias", 1.0)), c, 1)
    c = formula("c * f + i * g", c=c, f=f, i=i, g=g)
    c = elementwise("clip", c, -limit, limit) if (limit := node.attrs.get("cell_clip", 3.0)) > 0 else c
    o, squashed = gate(o, c, 2), elementwise("tanh", c)
    return [i, c, f, o, g, squashed, elementwise("mul", squashed, o)]


LIFTS["LSTMBlockCell"] = _cell


@lifts("BlockLSTM")
def _lstm(node: Node, longest: Term, x: Term, c: Term, h: Term, *weights: Term) -> list[Term]:
    """Only its gradient reads the gates, so the states stand in for them."""
    starts = (
        terms.broadcast(each.args[0], (x.shape[1], each.shape[1])) if each.op == "broadcast" else each
        for each in (c, h)
    )
    c, h = (loops.carry(node.name, start, name) for start, name in zip(starts, "ch", strict=True))
    _, new_c, *_, new_h = _cell(node, loops.row(node.name, x), c, h, *weights)
    *_, states, outputs = loops.scan(node.name, x.shape[0], [(c, new_c), (h, new_h)], [new_c, new_h])
    return [*[states] * 6, outputs]


def chances(node: Node) -> Term:
    """Of each class, in one draw of a sampler."""
    count = node.attrs["range_max"]
    if not node.attrs["unique"] or node.attrs.get("vocab_file") or node.attrs.get("num_shards", 1) > 1:
        raise NotLifted("it draws with replacement, from a file or in shards")
    if node.op == "UniformCandidateSampler":
        return terms.broadcast(const(1 / count), (count,))
    if node.op == "LogUniformCandidateSampler":
        ranks = make("arange", [], [count], FLOAT, range=(1.0, count + 1.0, 1.0))
        return formula("log1p(1 / ranks) / total", ranks=ranks, total=const(math.log1p(count)))
    weights = np.power(node.attrs["unigrams"], node.attrs.get("distortion", 1.0))
    return const(np.pad(weights, (node.attrs.get("num_reserved_ids", 0), 0)) / weights.sum())


@lifts(*SAMPLERS)
def _candidates(node: Node, labels: Term) -> list[Term]:
    table, count = chances(node), node.attrs["num_sampled"]
    results = (((count,), INT), (table.shape, FLOAT))
    drawn = terms.leaf(
        "random", "random", (count,), INT, table, kind="candidates", node=node.name, results=results
    )
    sampled, expected = terms.item(drawn, 0), terms.item(drawn, 1)
    return [sampled, *(make("pick", [expected, ids], ids.shape, FLOAT) for ids in (labels, sampled))]


@lifts("ComputeAccidentalHits")
def _accidental_hits(node: Node, labels: Term, sampled: Term) -> list[Term]:
    """A list whose length the data decides. `SparseToDense` spreads it, so only that result is kept."""
    hits = elementwise("equal", reshape(labels, (*labels.shape, 1)), sampled, dtype=BOOL)
    dense = elementwise("where", terms.reduce("any", hits, [1]), const(np.finfo(FLOAT).min), const(0.0))
    return [make("hits", [dense], (Size(1, "hits"),), dtype) for dtype in (INT, INT, FLOAT)]


@lifts("SparseToDense")
def _sparse_to_dense(node: Node, at: Term, shape: Term, values: Term, default: Term) -> Term:
    if values.op == "hits":
        return values.args[0]
    blank = terms.broadcast(default, tuple(ints(shape)))
    return make(
        "put", [blank, values, *(columns(at) if at.rank == 2 else [at])], blank.shape, blank.dtype, how="set"
    )


@lifts("ScatterNd")
def _scatter(node: Node, at: Term, values: Term, shape: Term) -> Term:
    blank = terms.broadcast(const(0, values.dtype), tuple(ints(shape)))
    return make("put", [blank, values, *columns(at)], blank.shape, blank.dtype, how="add")


@lifts("SparseTensorDenseMatMul")
def _sparse_product(node: Node, at: Term, values: Term, shape: Term, x: Term) -> Term:
    order = -1 if node.attrs.get("adjoint_a") else 1
    (rows, inner), count = columns(at)[::order], ints(shape)[::order][0]
    x = terms.swapped(x) if node.attrs.get("adjoint_b") else x
    taken = make("pick", [x, inner], (*inner.shape, x.shape[1]), x.dtype)
    scaled = elementwise("mul", reshape(values, (*values.shape, 1)), taken)
    return make(
        "segment_sum", [scaled, rows], (x.shape[0] if count == x.shape[0] else count, x.shape[1]), x.dtype
    )


@lifts("CTCLoss")
def _ctc_loss(node: Node, logits: Term, at: Term, labels: Term, lengths: Term) -> list[Term]:
    if node.attrs.get("preprocess_collapse_repeated") or not node.attrs.get("ctc_merge_repeated", True):
        raise NotLifted("it treats repeated labels in another way than Optax")
    return [call("ctc_loss", [terms.transpose(logits, [1, 0, 2]), lengths, at, labels], logits.shape[1:2])]
