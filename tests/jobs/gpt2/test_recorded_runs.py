"""Both back ends give what the original programs gave, within the tolerances of the manifest."""

import json

import numpy as np
import pytest

from ferry_core.gpt2.member import Sampling, StepInfo
from support import gpt2

RUNS = json.loads((gpt2.RECORDED / "runs.json").read_text())
LOGITS = np.load(gpt2.RECORDED / "logits.npz")


def flags_of(run):
    flags = {
        name: run[name]
        for name in ("optimizer", "sample_ctx", "learning_rate", "only_train_transformer_layers")
    }
    flags |= {"max_cores": run["cores"], "weight_decay": run["weight_decay"] or 0}
    if cosine := run["cosine"]:
        flags |= {
            "learning_rate_cos": True,
            "learning_rate_warmup": cosine["warmup_steps"],
            "learning_rate_period": cosine["initial_period_steps"],
            "learning_rate_min": cosine["learning_rate_min"],
        }
    return flags


@pytest.mark.parametrize("name", [name for name in RUNS if name != "adaw_1core"])  # that one decayed twice
def test_twenty_steps_give_the_recorded_losses_and_weights(backend, name):
    run = RUNS[name]
    member = gpt2.member(backend, **flags_of(run))
    outcomes = [
        member.step(batch[None, :, : run["sample_ctx"]], StepInfo(step, counter=1 + 4 * step))
        for step, batch in enumerate(gpt2.batches())
    ]
    loss_tolerance, weight_tolerance = (2e-4, 3e-4) if run["optimizer"] == "ada" else (2e-5, 1e-4)
    np.testing.assert_allclose(
        [float(each.loss) for each in outcomes], run["loss"], rtol=0, atol=loss_tolerance
    )
    np.testing.assert_allclose(
        [float(each.learning_rate) for each in outcomes], run["lr_per_step"], rtol=1e-5
    )

    for weight, value in member.read(list(gpt2.HPARAMS.weight_shapes())).items():
        if run["final_weights"]:
            recorded = np.load(gpt2.RECORDED / run["final_weights"])[weight]
            gap = gpt2.without_key_bias(weight, value - recorded)
            assert np.abs(gap).max() < weight_tolerance, weight
        elif not weight.endswith("c_attn/b"):
            assert np.linalg.norm(value) == pytest.approx(run["final_l2_norms"][weight], abs=weight_tolerance)


def test_scores_follow_from_the_recorded_logits(backend):
    tokens, logits = LOGITS["tokens"], LOGITS["logits"][:, :-1].astype(np.float64)
    expected = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
    member = gpt2.member(backend, max_cores=4)  # more cores than these rows
    np.testing.assert_allclose(member.score(tokens).losses, expected, rtol=0, atol=2e-5)

    positions = np.array([[1, 31], [7, 2]])
    picked = np.take_along_axis(expected, positions - 1, 1)
    np.testing.assert_allclose(member.score(tokens, positions).losses, picked, rtol=0, atol=2e-5)
    assert member.score(LOGITS["greedy"]).greedy[:, 5:].all()
    assert not member.score(tokens).greedy.all()


@pytest.mark.parametrize("sampling", [Sampling(top_k=1), Sampling(temperature=0), Sampling(top_p=1e-6)])
def test_the_cache_gives_the_recorded_greedy_text(backend, sampling):
    columns = list(gpt2.member(backend).generate(LOGITS["greedy"][:, :6], 26, sampling, 0))
    np.testing.assert_array_equal(np.stack(columns, axis=1), LOGITS["greedy"][:, 6:])
