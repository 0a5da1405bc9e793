"""Ports of other people's graphs pass with no map given, and a planted mistake fails in its own layer."""

import functools

import numpy as np
import optax
import pytest
from flax import nnx

import ferry
from support import ports

PORTS = {
    "bert_classifier": (ports.Bert, ports.bert_logits),
    "resnet": (ports.ResNet, ports.resnet_loss),
    "lstm_dynamic": (functools.partial(ports.Lstm, 48), ports.lstm_loss),
    "fork_relu_lneps": (ports.Gpt, ports.gpt_loss),
}
BERT, RESNET, LSTM, GPT = PORTS
LAYER, UNIT = "bert/encoder/layer_0", "resnet/block1/unit_2/bottleneck_v1"
# The graph's scope, the port's module, and words of the trap.
MISTAKES = {
    (BERT, "segments"): ("bert/embeddings", "Bert", ""),
    (BERT, "epsilon"): ("bert/embeddings/LayerNorm", "norm", "1e-12 in the graph and 1e-06"),
    (BERT, "heads"): (f"{LAYER}/attention/self", "layers/0/mha", ""),
    (BERT, "inverted mask"): (f"{LAYER}/attention/self", "layers/0/mha", "inverted"),
    (BERT, "no mask"): (f"{LAYER}/attention/self", "layers/0/mha", "the port does not"),
    (BERT, "residual"): (f"{LAYER}/attention/output", "layers/0/norm1", ""),
    (BERT, "gelu"): (f"{LAYER}/intermediate", "layers/0", "tanh GELU in the graph and erf GELU"),
    (BERT, "last epsilon"): (f"{LAYER}/output/LayerNorm", "layers/0/norm2", "epsilon"),
    (BERT, "pooler"): ("bert/pooler/dense", "classify", "tanh in the graph and none"),
    (RESNET, "stem padding"): ("resnet/conv1", "stem/conv", "padding"),
    (RESNET, "moving averages"): ("resnet/conv1/BatchNorm", "stem/bn", "the port by moving averages"),
    (RESNET, "pool"): ("resnet/pool1", "ResNet", "max pooling"),
    (RESNET, "epsilon"): (f"{UNIT}/conv1/BatchNorm", "units/layers/1/reduce/bn", "0.001 in the port"),
    (RESNET, "padding"): (UNIT, "units/layers/1/spatial/conv", "padding"),
    (RESNET, "early relu"): (UNIT, "units/layers/1", ""),
    (RESNET, "smoothing"): ("softmax_cross_entropy_loss", "resnet_loss", ""),
    (LSTM, "forget bias"): ("rnn/while/lstm_cell", "rnn", "forget bias"),
    (LSTM, "no tanh"): ("rnn/while/lstm_cell", "rnn", "tanh"),
    (LSTM, "last step"): ("rnn/while", "rnn", ""),
    (LSTM, "sum"): ("objective", "lstm_loss", "times the graph's"),
    (GPT, "scale"): ("model/h1/attn", "blocks/layers/1", "multiplies by 0.25"),
    (GPT, "mask sign"): ("model/h1/attn", "blocks/layers/1", "wrong sign"),
    (GPT, "merge"): ("model/h1/attn/c_proj", "blocks/layers/1/merge", "transpose"),
    (GPT, "epsilon"): ("model/h1/ln_2", "blocks/layers/1/before_mlp", "epsilon"),
    (GPT, "gelu"): ("model/h1/mlp", "blocks/layers/1", "ReLU in the graph and tanh GELU"),
    (GPT, "final norm"): ("model/ln_f", "embed", ""),
}
QUICK = [(BERT, "gelu"), (RESNET, "stem padding"), (LSTM, "forget bias"), (GPT, "mask sign")]


@pytest.fixture
def check(graphs):
    def run(name, mistake=None, model=None, **flags):
        folder, (make, function) = graphs / name, PORTS[name]
        if not folder.is_dir():
            pytest.skip(f"{folder} was not built")
        run, batches = ("checkpoint/run1", "batches.npy") if name == GPT else ("run", "batches.npz")
        flags = {"batches": folder / batches, "steps": 1, **flags}
        return ferry.check_port(folder / run, model or make(mistake), function, **flags)

    return run


@pytest.mark.parametrize("name", PORTS)
def test_a_port_passes_with_no_map(check, name):
    result = check(name)
    assert result.passed, result.summary()
    assert not result.unused_variables and not result.unmapped_parameters


@pytest.mark.parametrize(
    ("name", "mistake"),
    [pytest.param(*key, marks=() if key in QUICK else pytest.mark.slow) for key in MISTAKES],
)
def test_a_mistake_is_reported_in_its_layer(check, name, mistake):
    scope, module, trap = MISTAKES[name, mistake]
    result = check(name, mistake)
    found = result.first_divergence
    assert found.name.startswith(f"{scope}/") and (found.module, found.file) == (module, ports.__file__), (
        found
    )
    assert trap in " ".join(found.traps), result.detail()


@pytest.mark.parametrize("cell", [nnx.OptimizedLSTMCell, pytest.param(nnx.LSTMCell, marks=pytest.mark.slow)])
def test_flax_cells_get_their_gates_and_the_forget_bias(check, cell):
    result = check(LSTM, model=ports.Lstm(48, cell=cell))
    assert result.passed and "bias[32:48] + 1" in result.summary()


def test_rows_of_padding_may_differ(check):
    result = check(BERT, "padded queries")
    assert result.passed and "no exact partner" in result.summary()


@pytest.mark.slow
def test_momentum_trains_alike_and_moving_averages_are_loaded(check, graphs):
    optimizer = optax.sgd(lambda step: 0.02 * np.float32(1 / 6) * (step + 1), 0.9, nesterov=True)
    result = check(RESNET, optimizer=optimizer, steps=2)
    assert result.passed and "updates" in result.compared, result.summary()
    stored = ferry.open_checkpoint(graphs / RESNET / "run")
    np.testing.assert_array_equal(
        result.model.stem.bn.var[...], stored["resnet/conv1/BatchNorm/moving_variance"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", PORTS)
def test_twenty_seeds_of_batches_raise_no_false_alarm(check, graphs, tmp_path, name):
    """Each batch has rows drawn from all the recorded ones, with new words or noisy pixels."""
    recorded = (
        {"Placeholder:0": np.load(graphs / name / "batches.npy")}
        if name == GPT
        else np.load(graphs / name / "batches.npz")
    )

    def draw(array, seed):
        random = np.random.default_rng(seed)
        if array.ndim < 2:
            return array[0]
        rows = array.reshape(-1, *array.shape[2:])
        rows = rows[random.integers(len(rows), size=array.shape[1])]
        if array.dtype.kind == "f":
            return rows + random.normal(0, 0.3, rows.shape).astype(rows.dtype)
        return np.where(rows > 4, random.integers(1, max(array.max(), 1) + 1, rows.shape), rows)

    np.savez(
        tmp_path / "batches.npz",
        **{key: [draw(x, seed) for seed in range(20)] for key, x in recorded.items()},
    )
    result = check(name, batches=tmp_path / "batches.npz", steps=20)
    assert result.passed and "20 batches" in result.compared, result.summary()
    print(name, result.detail())
