"""Five steps of other people's programs, against what TF 1.15 recorded."""

import json
import re

import jax
import numpy as np
import pytest

from ferry_graph import find_step, read_graph, to_checkpoint
from ferry_graph.engine import Session, initial_state

# A key bias has a true gradient of 0, and Adam scales its rounding error up to a whole update.
NOISE_ONLY = re.compile(r".*/key/bias.*")


def load(graphs, name):
    folder = graphs / name
    if not folder.is_dir():
        pytest.skip(f"{name} could not be built")
    case = json.loads((folder / "case.json").read_text())
    graph = read_graph(folder / "run")
    step = find_step(graph, train_ops=case["train"] if len(case["train"]) > 1 else None)
    assert (step.loss, list(step.train_ops)) == (
        case.get("step_loss", case["loss"]),
        case.get("step_train", case["train"]),
    )
    return step, dict(np.load(folder / "batches.npz")), np.load(folder / "expected.npz")


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("bert_classifier", 8),
        ("bert_pretraining_tpu8", 8),
        ("gpt2_accumulate", 1),
        ("resnet", 1),
        ("lstm_dynamic", 1),
        *(
            pytest.param(name, devices, marks=pytest.mark.slow)
            for name, devices in [
                ("bert_classifier", 1),
                ("bert_pretraining", 1),
                ("bert_pretraining_tpu", 1),
                ("bert_pretraining_tpu8", 1),
                ("albert", 1),
                ("gpt2", 2),
                ("resnet", 8),
                ("lstm_dynamic", 8),
            ]
        ),
    ],
)
def test_five_steps_match_tensorflow(graphs, name, devices):
    step, batches, expected = load(graphs, name)
    start = initial_state(step.graph)
    session = Session(step.graph, start, devices=jax.devices()[:devices])
    results = [
        session.train(step, {key: each[number] for key, each in batches.items()}, number)
        for number in range(5)
    ]
    np.testing.assert_allclose(
        [result.scalar(step.loss) for result in results], expected["loss"], rtol=0, atol=2e-5
    )
    before, after = to_checkpoint(step.graph, start), to_checkpoint(step.graph, session.variables)
    for key in expected:
        if key.startswith("after/") and not NOISE_ONLY.fullmatch(variable := key.removeprefix("after/")):
            error, update = (
                np.linalg.norm(each[variable] - expected[key].astype(float)) for each in (after, before)
            )
            assert error <= 2e-3 * update, variable


@pytest.mark.slow
def test_dropout_gives_losses_like_tensorflows(graphs):
    step, batches, expected = load(graphs, "bert_classifier_dropout")
    session = Session(step.graph, initial_state(step.graph))
    feeds = {each.name: batches[each.name][0] for each in step.inputs}
    losses = [session.run([step.loss], feeds, number=number).scalar(step.loss) for number in range(40)]
    assert abs(np.mean(losses) - expected["first_loss_mean"]) < expected["first_loss_std"]
    assert 0.5 < np.std(losses) / expected["first_loss_std"] < 2
