"""Fused recurrent cells, and CTC: its loss, its greedy decoder and the edit distance that scores it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import sigmoid

from ferry_graph.ops.indexing import compact, coordinates, scatter
from ferry_graph.ops.registry import op
from ferry_graph.values import Capacity, Check, Padded, Tensor, Unsupported, ints

# An LSTM's `weights` are w, the three peepholes (input, forget, output) and b. The columns of w and b are
# the input gate, the cell's input, the forget gate and the output gate. Its `results` are i, cs, f, o, ci, co, h.
Tensors = tuple[Tensor, ...]
_NEVER = -1e30  # the log of 0; with -inf the gradient would be NaN


@op("LSTMBlockCell")
def lstm_cell(
    x: Tensor,
    cs: Tensor,
    h: Tensor,
    *weights: Tensor,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> Tensors:
    w, *peepholes, b = weights
    to_i, to_f, to_o = peepholes if use_peephole else (0, 0, 0)
    i, ci, f, o = jnp.split(jnp.concatenate([x, h], 1) @ w + b, 4, 1)
    i, ci, f = (
        sigmoid(i + jnp.multiply(cs, to_i)),
        jnp.tanh(ci),
        sigmoid(f + forget_bias + jnp.multiply(cs, to_f)),
    )
    cs = i * ci + f * cs
    if cell_clip > 0:  # TensorFlow's gradient ignores the clip
        cs += lax.stop_gradient(jnp.clip(cs, -cell_clip, cell_clip) - cs)
    o, co = sigmoid(o + cs * to_o), jnp.tanh(cs)
    return i, cs, f, o, ci, co, o * co


@op("LSTMBlockCellGrad")
def lstm_cell_grad(_x: Tensor, before: Tensor, _h: Tensor, *inputs: Tensor, use_peephole: bool) -> Tensors:
    """The gradients of the cell's state before the step, of the gates' sums, and of the peepholes."""
    _, *peepholes, _, i, cs, f, o, ci, co, d_cs, d_h = map(jnp.asarray, inputs)
    to_i, to_f, to_o = peepholes if use_peephole else (0, 0, 0)
    d_o = o * (1 - o) * d_h * co
    d_cs = (1 - co * co) * d_h * o + d_cs + d_o * to_o
    d_i, d_ci, d_f = i * (1 - i) * d_cs * ci, (1 - ci * ci) * d_cs * i, f * (1 - f) * d_cs * before
    d_peepholes = [each.sum(0) * use_peephole for each in (d_i * before, d_f * before, d_o * cs)]
    return d_cs * f + d_i * to_i + d_f * to_f, jnp.concatenate([d_i, d_ci, d_f, d_o], 1), *d_peepholes


@op("BlockLSTM")
def lstm(
    length: Tensor,
    x: Tensor,
    cs: Tensor,
    h: Tensor,
    *weights: Tensor,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> Tensors:
    """Time is the first axis. Steps from `length` on give zeros."""

    def step(state: Tensors, x: Tensor) -> tuple[Tensors, Tensors]:
        results = lstm_cell(
            x, *state, *weights, forget_bias=forget_bias, cell_clip=cell_clip, use_peephole=use_peephole
        )
        return (results[1], results[6]), results

    live = jnp.arange(len(x))[:, None, None] < length
    return tuple(jnp.where(live, each, 0) for each in lax.scan(step, (cs, h), x)[1])


@op("BlockLSTMGrad")
def lstm_grad(
    length: Tensor, x: Tensor, cs: Tensor, h: Tensor, *inputs: Tensor, use_peephole: bool
) -> Tensors:
    weights, results, width = inputs[:5], inputs[5:12], x.shape[2]
    live = jnp.arange(len(x))[:, None, None] < length
    cs_before, h_before = (
        jnp.concatenate([cs[None], results[1][:-1]]),
        jnp.concatenate([h[None], results[6][:-1]]),
    )

    def step(later: Tensors, saved: Tensors) -> tuple[Tensors, Tensors]:
        before, *results, d_cs, d_h = saved
        totals = d_cs + later[0], d_h + later[1]
        d_cs, *others = lstm_cell_grad(
            None, before, None, *weights, *results, *totals, use_peephole=use_peephole
        )
        return (d_cs, others[0] @ weights[0][width:].T), tuple(others)

    saved = tuple(jnp.where(live, each, 0) for each in (cs_before, *results[:6], *inputs[12:]))
    d_state, (d_gates, *d_peepholes) = lax.scan(
        step, (jnp.zeros_like(cs), jnp.zeros_like(h)), saved, reverse=True
    )
    d_w = jnp.einsum("tbi,tbo->io", jnp.concatenate([x, h_before], 2), d_gates)
    return (
        d_gates @ weights[0][:width].T,
        *d_state,
        d_w,
        *(each.sum(0) for each in d_peepholes),
        d_gates.sum((0, 1)),
    )


@op("GRUBlockCell")
def gru_cell(x: Tensor, h: Tensor, w_gates: Tensor, w_c: Tensor, b_gates: Tensor, b_c: Tensor) -> Tensors:
    r, u = jnp.split(sigmoid(jnp.concatenate([x, h], 1) @ w_gates + b_gates), 2, 1)
    c = jnp.tanh(jnp.concatenate([x, h * r], 1) @ w_c + b_c)
    return r, u, c, u * (h - c) + c


@op("GRUBlockCellGrad")
def gru_cell_grad(x: Tensor, h: Tensor, w_gates: Tensor, w_c: Tensor, *inputs: Tensor) -> Tensors:
    """The gradients of the input, of the state, and of the sums of the candidate and of the gates."""
    _, _, r, u, c, d_h = inputs
    d_c = d_h * (1 - u) * (1 - c * c)
    x_by_c, d_reset_h = jnp.split(d_c @ w_c.T, [x.shape[1]], 1)
    d_gates = jnp.concatenate([d_reset_h * h * r * (1 - r), d_h * (h - c) * u * (1 - u)], 1)
    x_by_gates, h_by_gates = jnp.split(d_gates @ w_gates.T, [x.shape[1]], 1)
    return x_by_gates + x_by_c, h_by_gates + d_reset_h * r + d_h * u, d_c, d_gates


@op("CTCLoss")
def ctc_loss(
    logits: Tensor,
    indices: Tensor,
    values: Tensor,
    lengths: Tensor,
    *,
    check: Check,
    preprocess_collapse_repeated: bool = False,
    ctc_merge_repeated: bool = True,
    ignore_longer_outputs_than_inputs: bool = False,
) -> tuple[Tensor, Tensor]:
    """The loss and its gradient. Logits are [time, batch, classes], and the last class is the blank."""
    if preprocess_collapse_repeated:
        raise Unsupported("it has preprocess_collapse_repeated")
    steps, batch, classes = logits.shape
    check(np.bool_(batch), "batch_size must not be 0")
    rows, blank = indices[:, 0], classes - 1
    counts = scatter("add", jnp.zeros(batch, np.int32), rows, 1)
    # A label's place is its rank in its row, whatever its column says. No row that fits has more labels than steps.
    places = jnp.arange(len(rows)) - (jnp.cumsum(counts) - counts).at[rows].get(mode="clip")
    states = jnp.full((batch, 2 * min(steps, len(rows)) + 1), blank, np.int32)
    states = scatter("set", states, (rows, 2 * places + 1), values)
    check(
        jnp.all(values < blank, where=rows < batch),
        "All labels must be under the blank's class, num_classes - 1",
    )
    skipped = (lengths == 0) | (counts > lengths)
    if not ignore_longer_outputs_than_inputs:
        check(
            jnp.all((counts <= lengths) | (lengths == 0)),
            "Not enough time for target transition sequence",
        )

    def losses(logits: Tensor) -> Tensor:
        emitted = jnp.take_along_axis(jnp.maximum(jax.nn.log_softmax(logits), _NEVER), states[None], 2)
        return jnp.where(
            skipped, 0, -_log_likelihood(emitted, states, blank, counts, lengths, ctc_merge_repeated)
        )

    live = jnp.arange(steps, dtype=np.int32)[:, None] < lengths
    logits = jnp.where(live[..., None], logits, 0)  # what lies past a row's end may be anything
    loss, backward = jax.vjp(losses, logits)
    # Where repeats leave too few steps for any path, TensorFlow gives an infinite loss and the softmax as gradient.
    impossible = loss > -_NEVER / 2
    gradient = jnp.where(
        (impossible & live)[..., None], jax.nn.softmax(logits), backward(1 - impossible.astype(loss.dtype))[0]
    )
    return jnp.where(impossible, np.inf, loss), gradient


def _log_likelihood(
    emitted: Tensor, states: Tensor, blank: int, counts: Tensor, lengths: Tensor, merge: bool
) -> Tensor:
    """The forward algorithm. `states` holds each row's labels, with a blank before, between and after them."""
    may_stay = (states == blank) | merge
    may_skip = (states != blank) & ~((states == jnp.roll(states, 2, 1)) & merge)

    def step(alpha: Tensor, inputs: Tensors) -> tuple[Tensor, None]:
        time, emitted = inputs
        padded = jnp.pad(alpha, [(0, 0), (2, 0)], constant_values=_NEVER)
        ways = (
            jnp.where(may_stay, alpha, _NEVER),
            padded[:, 1:-1],
            jnp.where(may_skip, padded[:, :-2], _NEVER),
        )
        return jnp.where(
            (time < lengths)[:, None], jax.nn.logsumexp(jnp.stack(ways), 0) + emitted, alpha
        ), None

    start = jnp.full(states.shape, _NEVER, emitted.dtype).at[:, 0].set(0)
    alpha, _ = lax.scan(step, start, (jnp.arange(len(emitted)), emitted))
    distances = 2 * counts[:, None] - jnp.arange(states.shape[1])
    return jax.nn.logsumexp(jnp.where((distances == 0) | (distances == 1), alpha, _NEVER), 1)


@op("CTCGreedyDecoder")
def ctc_greedy_decoder(
    logits: Tensor, lengths: Tensor, *, merge_repeated: bool = False, blank_index: int = -1
) -> tuple[Tensor | Padded, ...]:
    """The best class of each step, without blanks, as a sparse tensor; and minus the sum of their logits."""
    steps, batch, classes = logits.shape
    best_BT = lax.argmax(jnp.asarray(logits), 2, np.int32).T
    live_BT = jnp.arange(steps, dtype=np.int32) < lengths[:, None]
    repeats_BT = best_BT == jnp.pad(best_BT, [(0, 0), (1, 0)], constant_values=-1)[:, :-1]
    keep_BT = live_BT & (best_BT != blank_index % classes) & ~(repeats_BT & merge_repeated)
    indices = jnp.stack([jnp.indices(keep_BT.shape, int)[0], jnp.cumsum(keep_BT, 1, int) - 1], -1)
    return (
        compact(keep_BT.reshape(-1), indices.reshape(-1, 2)),
        compact(keep_BT.reshape(-1), best_BT.reshape(-1).astype(int)),
        jnp.array([batch, keep_BT.sum(1).max(initial=0)], int),
        -jnp.sum(jnp.max(logits, 2).T, 1, keepdims=True, where=live_BT),
    )


def _sequences(
    indices: Tensor, values: Tensor, shape: tuple[int, ...], capacity: Capacity
) -> tuple[Tensor, Tensor]:
    """The rows of a sparse tensor, with their entries side by side, and their lengths. `shape` has its leading axes."""
    rows = coordinates(indices)[:-1]
    lengths = scatter("add", jnp.zeros(shape, np.int32), rows, 1)
    starts = (jnp.cumsum(lengths) - lengths.reshape(-1)).reshape(shape).at[rows].get(mode="clip")
    dense = jnp.zeros((*shape, capacity(lengths.max(initial=0), 1)), values.dtype)
    return scatter("set", dense, (*rows, jnp.arange(len(values)) - starts), values), lengths


@op("EditDistance")
def edit_distance(*inputs: Tensor, capacity: Capacity, normalize: bool = True) -> Tensor:
    """Levenshtein's, between the rows of two sparse tensors: the guesses and the truths."""
    shape = tuple(map(max, ints(inputs[2]), ints(inputs[5])))[:-1]
    guesses, guessed = _sequences(inputs[0], inputs[1], shape, capacity)
    truths, lengths = _sequences(inputs[3], inputs[4], shape, capacity)
    places = jnp.arange(truths.shape[-1] + 1, dtype=np.int32)

    def next_row(row: Tensor, inputs: Tensors) -> tuple[Tensor, None]:
        """From the distances of a guess's prefix to each prefix of its truth, those of the next."""
        step, guess = inputs
        replacing = row[..., :-1] + (truths != guess[..., None])
        direct = jnp.concatenate([row[..., :1] + 1, jnp.minimum(row[..., 1:] + 1, replacing)], -1)
        inserting = lax.cummin(direct - places, len(shape)) + places
        return jnp.where((step < guessed)[..., None], inserting, row), None

    start = jnp.broadcast_to(places, (*shape, len(places)))
    last, _ = lax.scan(
        next_row, start, (jnp.arange(guesses.shape[-1], dtype=np.int32), jnp.moveaxis(guesses, -1, 0))
    )
    distances = jnp.take_along_axis(last, lengths[..., None], -1, mode="clip")[..., 0].astype(np.float32)
    return jnp.where(distances > 0, distances / lengths.astype(np.float32), 0) if normalize else distances
