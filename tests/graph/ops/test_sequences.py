import numpy as np

from support.op_cases import case, const
from support.op_families import BOTH, compared

STEPS, BATCH, WIDTH, CELLS = 4, 2, 3, 5


def lstm_inputs(draw, *steps):
    shapes = {
        "x": (*steps, BATCH, WIDTH),
        "cs_prev": (BATCH, CELLS),
        "h_prev": (BATCH, CELLS),
        "b": (4 * CELLS,),
    }
    shapes |= {"w": (WIDTH + CELLS, 4 * CELLS), "wci": (CELLS,), "wcf": (CELLS,), "wco": (CELLS,)}
    return {name: draw.floats(*shape) for name, shape in shapes.items()}


def saved(draw, names, *steps):
    return {name: draw.uniform(0, 1, *steps, BATCH, CELLS) for name in names.split()}


@compared(4e-6)
def test_fused_cells(draw):
    for peephole in BOTH:
        settings = {"use_peephole": peephole, "forget_bias": 0.5, "cell_clip": 0.7 if peephole else -1.0}
        yield case("LSTMBlockCell", **lstm_inputs(draw), **settings)
        yield case("BlockLSTM", seq_len_max=np.int64(STEPS), **lstm_inputs(draw, STEPS), **settings)
        results = "i cs f o ci co cs_grad h_grad"
        yield case("LSTMBlockCellGrad", **lstm_inputs(draw), **saved(draw, results), use_peephole=peephole)
        whole = lstm_inputs(draw, STEPS) | saved(draw, f"h {results}", STEPS)
        yield case("BlockLSTMGrad", seq_len_max=np.int64(STEPS - peephole), **whole, use_peephole=peephole)
    shapes = {"x": (BATCH, WIDTH), "h_prev": (BATCH, CELLS), "b_ru": (2 * CELLS,), "b_c": (CELLS,)}
    shapes |= {"w_ru": (WIDTH + CELLS, 2 * CELLS), "w_c": (WIDTH + CELLS, CELLS)}
    inputs = {name: draw.floats(*shape) for name, shape in shapes.items()}
    yield case("GRUBlockCell", **inputs)
    yield case("GRUBlockCellGrad", **inputs, **saved(draw, "r u c d_h"))


@compared(1e-5)
def test_ctc(draw):
    """Rows: plain, with repeats, with one label, too short for its repeats, too short at all, and without steps."""
    labels, lengths = [[0, 2, 1], [1, 1, 0], [2], [2, 2], [0, 1, 2], [1]], np.int32([7, 6, 3, 2, 2, 0])
    indices = np.int64([(row, column) for row, each in enumerate(labels) for column in range(len(each))])
    for merge in BOTH:
        yield case(
            "CTCLoss",
            inputs=draw.floats(7, len(labels), 4),
            labels_indices=indices,
            labels_values=np.int32([label for each in labels for label in each]),
            sequence_length=lengths,
            ctc_merge_repeated=merge,
            ignore_longer_outputs_than_inputs=True,
        )


@compared()
def test_decoding_and_its_score(draw):
    for flag in (False, True):
        yield case(
            "CTCGreedyDecoder",
            inputs=draw.floats(7, 3, 3),
            sequence_length=np.int32([7, 0, 4]),
            merge_repeated=flag,
        )
        rows = {}
        for name, lengths in (("hypothesis", [1, 0, 1, 0, 1]), ("truth", [1, 1, 0, 0, 1])):
            indices = np.argwhere(np.array(lengths)[:, None])
            rows |= {
                f"{name}_indices": indices,
                f"{name}_values": draw.ints(0, 2, 3),
                f"{name}_shape": const([5, 1], np.int64),
            }
        yield case("EditDistance", normalize=flag, **rows)
