"""Five steps of other people's programs through `ferry graph train`, against what TF 1.15 recorded."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from ferry_convert import open_checkpoint
from ferry_graph import find_step, read_graph, to_checkpoint
from ferry_graph.engine import Session, initial_state
from support.graph_runs import losses

# A key bias has a true gradient of 0, and Adam scales its rounding error up to a whole update.
NOISE_ONLY = re.compile(r".*/key/bias.*")
NAMES = (
    "albert bert_classifier bert_pretraining bert_pretraining_tpu bert_pretraining_tpu8 gpt2 gpt2_accumulate"
)
NAMES = [*NAMES.split(), "lstm_dynamic", "resnet"]
SPREAD = {"bert_classifier": 8, "bert_pretraining_tpu8": 8, "gpt2": 2, "lstm_dynamic": 8, "resnet": 8}


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.tf1])


def load(graphs, name):
    """The fixture's folder, its facts, and the flags that its step needs."""
    if not (folder := graphs / name).is_dir():
        pytest.skip(f"{name} could not be built")
    case = json.loads((folder / "case.json").read_text())
    return folder, case, [f"--train_op={','.join(case['train'])}"] * (len(case["train"]) > 1)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, "") for name in NAMES),
        *(slow(name, f"--max_cores={count}") for name, count in SPREAD.items()),
        *(slow(name, "--backend=tf1") for name in NAMES),
    ],
)
def test_five_steps_match_tensorflow(cli, graphs, name, flags):
    folder, _, needed = load(graphs, name)
    cli(
        "graph",
        "train",
        folder / "run",
        "--batches",
        folder / "batches.npz",
        "--out=new",
        *needed,
        *flags.split(),
    )
    expected, graph = np.load(folder / "expected.npz"), read_graph(folder / "run")
    np.testing.assert_allclose(losses("new"), expected["loss"], rtol=0, atol=2e-5)
    before, after = to_checkpoint(graph, initial_state(graph)), open_checkpoint("new")
    for key in expected:
        if key.startswith("after/") and not NOISE_ONLY.fullmatch(variable := key.removeprefix("after/")):
            error, update = (
                np.linalg.norm(each[variable] - expected[key].astype(float)) for each in (after, before)
            )
            assert error <= 2e-3 * update, variable


@pytest.mark.tf1
def test_plain_tensorflow_resumes_with_the_next_loss(cli, graphs, tf1):
    folder, case, _ = load(graphs, "lstm_dynamic")
    cli("graph", "train", folder / "run", "--batches", folder / "batches.npz", "--out=new", "--steps=8")
    last = {name: each[4] for name, each in np.load(folder / "batches.npz").items()}
    loss = tf1.call("tf1_runs.next_loss", str(Path("new").absolute()), case["loss"], last)
    assert loss == pytest.approx(np.load(folder / "expected.npz")["loss"][4], abs=2e-5)


@pytest.mark.parametrize("name", [slow(name) for name in (*NAMES, "bert_classifier_dropout")])
def test_parity_passes_and_an_estimators_data_comes_from_its_pipeline(cli, graphs, name):
    folder, case, needed = load(graphs, name)
    moved = "run" if "classifier" in name else "data"
    data = f"--data={moved}={folder / moved}" if "command" in case else f"--batches={folder / 'batches.npz'}"
    assert "PASSED" in cli("parity", "graph", folder / "run", data, *needed).stdout


@pytest.mark.slow
def test_dropout_gives_losses_like_tensorflows(graphs):
    folder, _, _ = load(graphs, "bert_classifier_dropout")
    step, expected = find_step(read_graph(folder / "run")), np.load(folder / "expected.npz")
    session = Session(step.graph, initial_state(step.graph))
    feeds = {each.name: np.load(folder / "batches.npz")[each.name][0] for each in step.inputs}
    draws = [session.run([step.loss], feeds, number=number).scalar(step.loss) for number in range(40)]
    assert abs(np.mean(draws) - expected["first_loss_mean"]) < expected["first_loss_std"]
    assert 0.5 < np.std(draws) / expected["first_loss_std"] < 2
