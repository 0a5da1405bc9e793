"""`ferry.check_port`, `ferry parity port` and the outline, on graphs that the tests build."""

import json
import re
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import ferry

pytestmark = pytest.mark.tf1

GUIDE = (Path(__file__).parents[3] / "docs" / "porting.md").read_text("utf-8")


@pytest.fixture
def check(old_run):
    old = old_run("encoder")
    return lambda *port, **flags: ferry.check_port(
        old / "run", *port, batches=old / "batches.npz", steps=1, **flags
    )


def tree(**shapes):
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def finish(layer, x, q, k, v):
    x = x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ layer["d"].T + layer["dd"]
    return jax.nn.standardize(x, epsilon=1e-3) * layer["e"] + layer["ee"]


def nameless():
    """Kernels of [out, in], in the order value, query, key, and with names that say nothing."""
    layers = [
        tree(**dict.fromkeys("abcd", (8, 8)), **dict.fromkeys(["aa", "bb", "cc", "dd", "e", "ee"], 8))
    ] * 2
    return {"layers": layers, **tree(x=(11, 8), y=(3, 8), z=3)}


def nameless_logits(params, batch, after_embedding=lambda x: x):
    x = after_embedding(params["x"][batch["tokens"]])
    for layer in params["layers"]:
        v, q, k = ((x @ layer[name].T + layer[2 * name]).reshape(4, 6, 2, 4) for name in "abc")
        x = finish(layer, x, q, k, v)
    return x.mean(1) @ params["y"].T + params["z"]


def with_loss(logits):
    return lambda model, x: optax.softmax_cross_entropy_with_integer_labels(
        logits(model, x), x["labels"]
    ).mean()


def test_the_guide_goes_from_outline_to_a_passing_port(cli, old_run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(old_run("encoder"), "old")
    sessions = re.findall(r"```console\n\$ ferry (.*?)\n(.*?)```", GUIDE, re.DOTALL)
    port = re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1]
    fixed = port.replace("nnx.LayerNorm(8, rngs=rngs)", re.search(r"Write `(.*?)`", GUIDE)[1])
    for (command, shown), source, status in zip(sessions, (port, port, fixed), (0, 1, 0), strict=True):
        Path("my_port.py").write_text(source)
        said = cli(*command.split(), status=status).stdout
        for line in shown.splitlines():
            is_measured = re.search(r"\d\.\d$|noise floor", line)
            assert line == "..." or is_measured or line in said, said
    report = json.loads(Path("report/parity.json").read_text())
    assert report["passed"] and {row["kind"] for row in report["rows"]} >= {"gradient", "slot", "update"}


def test_the_activations_decide_where_shapes_tie_and_the_map_can_be_edited(check, old_run, tmp_path):
    result = check(nameless(), nameless_logits, report=tmp_path)
    assert result.passed and "Not compared: dropout, which was off; gradients" in result.summary()
    stored = ferry.open_checkpoint(old_run("encoder") / "run")
    np.testing.assert_array_equal(result.model["layers"][1]["a"], stored["block_1/value/kernel"].T)
    np.testing.assert_array_equal(
        result.slots["Adam_1"]["layers"][0]["b"], stored["block_0/query/kernel/Adam_1"].T
    )

    path = tmp_path / "weights.json"
    edited = json.loads(path.read_text())
    edited["parameters"]["layers/1/d"] = "block_1/output/kernel"
    path.write_text(json.dumps(edited))
    found = check(nameless(), nameless_logits, weight_map=path, report=tmp_path).first_divergence
    assert (found.scope, found.module, found.file) == ("block_1/output", "layers/1", __file__)
    assert json.loads(path.read_text()) == edited


def test_layers_may_be_stacked_for_scan_with_each_heads_projections_together(check):
    def logits(params, batch):
        def layer(x, own):
            parts = jnp.split((x @ own["qkv"] + own["bias"]).reshape(4, 6, 2, 12), 3, -1)
            return finish(own, x, *parts), None

        return (
            jax.lax.scan(layer, params["x"][batch["tokens"]], params["all"])[0].mean(1) @ params["y"]
            + params["z"]
        )

    stacked = tree(qkv=(2, 8, 24), bias=(2, 24), d=(2, 8, 8), dd=(2, 8), e=(2, 8), ee=(2, 8))
    result = check({"all": stacked, **tree(x=(11, 8), y=(8, 3), z=3)}, logits)
    assert result.passed and result.model["all"]["qkv"].shape == (2, 8, 24), result.summary()


class Encoder(linen.Module):
    head_bias: bool = True

    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(11, 8)(tokens)
        for _ in range(2):
            x = linen.LayerNorm(1e-3)(x + linen.MultiHeadAttention(2)(x))
        return linen.Dense(3, self.head_bias)(x.mean(1))


def test_a_linen_module_that_lacks_a_bias_fails_there_and_the_bias_is_named(check):
    result = check(Encoder(head_bias=False), lambda model, batch: model(batch["tokens:0"]))
    assert result.unused_variables == ["head/bias"]
    assert (result.first_divergence.name, result.first_divergence.module) == (
        "head/BiasAdd",
        "Encoder/Dense_0",
    )
    assert result.model(np.zeros((1, 6), int)).shape == (1, 3)


def test_a_table_of_the_ports_own_is_left_alone_and_dropout_is_named(check):
    def scaled(params, batch):
        return nameless_logits(params, batch, lambda x: x * params["ones"][:6])

    result = check(nameless() | {"ones": np.ones((8, 8), np.float32)}, scaled)
    assert result.passed and result.unmapped_parameters == ["ones"], result.summary()

    def drop(x):
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), 2 * x, 0)

    assert "Turn its dropout off" in check(nameless(), lambda *given: nameless_logits(*given, drop)).detail()


def test_a_stopped_gradient_and_another_adam_are_found(check):
    stopped = with_loss(lambda *given: nameless_logits(*given, jax.lax.stop_gradient))
    found = check(nameless(), stopped, loss_fn=stopped).first_divergence
    assert (found.kind, found.name, found.module) == ("gradient", "table", "x")
    found = check(
        nameless(), with_loss(nameless_logits), optimizer=optax.adam(0.01, eps=1e-6)
    ).first_divergence
    assert found.kind == "update" and "before the bias correction" in found.explain()


def test_one_shard_of_a_tpu_graph_is_compared_on_its_own_data(old_run):
    old = old_run("on_two_shards")
    result = ferry.check_port(
        old / "run",
        tree(w=(3, 16), b=16),
        lambda params, batch: jnp.tanh(batch["x"] @ params["w"] + params["b"]),
        output="hidden/Tanh",
        data={"data": old / "data"},
    )
    assert result.passed and result.compared == "hidden/Tanh, for 2 batches"
    assert result.unused_variables == ["head/kernel", "head/bias"] and "2 shards" in result.summary()


@pytest.mark.parametrize(
    ("function", "entry", "words"),
    [
        (lambda params, batch: batch["ids"], None, "the batch has .*tokens:0"),
        (lambda params, batch: params["x"], None, r"result is \[11, 8\]"),
        (lambda params, batch: np.asarray(batch["tokens"]), None, "cannot be traced"),
        (nameless_logits, "head/bais", "did you mean head/bias"),
        (nameless_logits, "head/bias[0:2]", "cannot fill"),
        (nameless_logits, {"from": "head/bias", "transpose": [1, 0]}, "in the entry for z"),
    ],
)
def test_bad_input_is_refused_in_one_message(check, tmp_path, function, entry, words):
    path = tmp_path / "map.json"
    path.write_text(json.dumps({"format": "ferry-weight-map", "version": 1, "parameters": {"z": entry}}))
    with pytest.raises(ferry.UserError) as refusal:
        check(nameless(), function, weight_map=path, report=tmp_path / "report")
    assert re.search(words, f"{refusal.value} {refusal.value.hint}") and not (tmp_path / "report").exists()
