"""`ferry.flax` as docs/flax.md describes it. That page's examples run here as they are written."""

import functools
import json
import math
import re
import runpy
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import ferry
from ferry import UserError, flax
from ferry_convert import write_checkpoint
from ferry_core.gpt2.hparams import slot_shapes
from support import gpt2, swag

PAGE = (Path(__file__).parents[2] / "docs" / "flax.md").read_text("utf-8")
SURGERY, NEW_HEAD, OWN_LOOP = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
LOGITS = np.load(gpt2.RECORDED / "logits.npz")
VAL = swag.features("default_val")
QUESTIONS = VAL.input_ids, VAL.input_mask, VAL.segment_ids

call = jax.jit(lambda model, *inputs: model(*inputs))


def stored(folder, tensors, like=swag.MODEL):
    """A TF1 checkpoint of `tensors`, with the sizes of `like`."""
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.ckpt*", "checkpoint"))
    write_checkpoint(Path(folder, "model.ckpt"), tensors, "tf1")
    return folder


def assert_same(one, other):
    assert sorted(one) == sorted(other)
    for name in one:
        np.testing.assert_array_equal(one[name], other[name], name)


def test_a_model_is_cut_trained_saved_and_sampled(workdir, capsys):
    deep = flax.load(gpt2.MODEL)
    deep.h = nnx.List([*deep.h] * 4)
    flax.save(deep, "checkpoint/run1")
    np.save("batches.npy", gpt2.batches()[:2])
    exec(SURGERY, {})
    assert capsys.readouterr().out.startswith("Once")
    assert json.loads(Path("models/six/hparams.json").read_text()) == {**vars(gpt2.HPARAMS), "n_layer": 6}
    moved = ferry.open_checkpoint("models/six")["model/h5/ln_1/g"] - deep.h[1].ln_1.scale[...]
    assert 1e-4 < np.abs(moved).max() < 2.1e-4


@pytest.mark.tf1
def test_a_users_loop_goes_on_from_tf1_as_the_trainer_does(workdir):
    np.save("all.npy", gpt2.batches())
    np.save("batches.npy", gpt2.batches()[5:])
    flags = {"model_name": gpt2.MODEL, "batches": "all.npy", "optimizer": "adam", "learning_rate": 1e-3}
    run = ferry.train_gpt2(**flags, batch_size=4, backend="tf1", steps=5)
    exec(OWN_LOOP, own := {})
    ferry.train_gpt2(**flags, batch_size=4, backend="jax", steps=20)
    np.testing.assert_allclose(own["losses"], gpt2.losses(run)[5:], rtol=0, atol=2e-5)
    assert len(OWN_LOOP.splitlines()) <= 15 and own["optimizer"].step[...] == 20


def test_slots_and_counts_reach_their_places_in_a_chain(workdir):
    weights, random = dict(ferry.open_checkpoint(gpt2.MODEL)), np.random.RandomState(0)
    kernel = "model/h1/mlp/c_fc/w"

    def slots(optimizer, names):
        shapes = {
            f"{n}/{s}": shape for n in names for s, shape in slot_shapes(optimizer, weights[n].shape).items()
        }
        return {name: random.rand(*shape).astype(np.float32) for name, shape in shapes.items()}

    # As `tf.train.AdamOptimizer` leaves it after 7 updates with the embeddings frozen.
    adam = slots("adam", [name for name in weights if name not in ("model/wpe", "model/wte")])
    stored(
        "adam",
        {**weights, **adam, "beta2_power": np.float32(0.999**8), "global_step": np.int64(9)},
        gpt2.MODEL,
    )
    chain = optax.chain(optax.clip_by_global_norm(1), flax.tf1_adamw(optax.linear_schedule(1, 0, 10)))
    _, optimizer = flax.load(
        "adam", optimizer=chain, wrt=nnx.All(nnx.Param, nnx.Not(nnx.PathContains("embedding")))
    )
    moments, schedule = optimizer.opt_state[1][0]
    assert (moments.count[...], schedule.count[...]) == (7, 9)
    np.testing.assert_array_equal(moments.nu["h"][1]["mlp"]["c_fc"]["kernel"], adam[f"{kernel}/Adam_1"][0])
    with pytest.raises(UserError, match=r"lacks model/wpe/Adam.*`wrt`"):
        flax.load("adam", optimizer=chain)

    ada = slots("ada", weights)
    stored("ada", {**weights, **ada, "optimizer_step": np.int64(3)}, gpt2.MODEL)
    state = flax.load("ada", optimizer=flax.tf1_adafactor(1e-3))[1].opt_state[0]
    np.testing.assert_array_equal(
        state.columns["h"][1]["mlp"]["c_fc"]["kernel"], ada[f"{kernel}/adafactor_c"][0]
    )
    np.testing.assert_array_equal(state.squares["ln_f"]["scale"], ada["model/ln_f/g/adafactor_v"])

    with pytest.raises(UserError, match="holds no optimizer's state"):
        flax.load(gpt2.MODEL, optimizer=chain)


def test_the_tutorials_own_checkpoint_gives_its_scores_and_its_moments():
    folder = swag.RECORDED / "output_dir"
    model, optimizer = flax.load(folder, model_name=swag.MODEL, optimizer=flax.bert_adam(1e-3))
    assert type(model) is flax.BERTMultipleChoice and optimizer.opt_state[0].count[...] == 20
    np.testing.assert_allclose(
        swag.softmax(call(model, *QUESTIONS)), np.load(folder / "val-probs.npy"), atol=2e-5
    )
    mean = ferry.open_checkpoint(folder)["output_weights/adam_m"]
    np.testing.assert_array_equal(optimizer.opt_state[0].mu["classifier"]["kernel"], mean.T)


def test_a_swag_runs_gelu_carries_over(workdir):
    run = shutil.copytree(swag.RECORDED / "output_dir", workdir / "run")
    job = {"format": 1, "kind": "swag", "backend": "tf1", "flags": {"gelu": "tanh"}}
    for contents, gelu in ((job, "tanh"), ({"of": "another program"}, "erf")):
        (run / "job.json").write_text(json.dumps(contents))
        model = flax.load(run, model_name=swag.MODEL)
        assert model.bert.config.gelu == flax.load(flax.save(model, "saved")).bert.config.gelu == gelu


def test_the_old_optimizers_take_injected_hyperparameters():
    weights = {"kernel": np.ones((2, 3), np.float32)}

    def first_update(optimizer):
        return jax.jit(lambda: optimizer.update(weights, optimizer.init(weights), weights)[0]["kernel"])()

    for optimizer in (flax.tf1_adamw, flax.tf1_adafactor, flax.bert_adam):
        injected = optax.inject_hyperparams(optimizer)(0.1, weight_decay=0.5)
        np.testing.assert_allclose(
            first_update(injected), first_update(optimizer(0.1, weight_decay=0.5)), 1e-5
        )


def test_the_swarms_hdf5_needs_its_head_count():
    run, expected = gpt2.RECORDED / "checkpoint" / "run1", np.load(gpt2.RECORDED / "checkpoint_expected.npz")
    with pytest.raises(UserError, match="attention heads"):
        flax.load(run)
    model = flax.load(run, model_name=gpt2.MODEL)
    np.testing.assert_allclose(call(model, expected["tokens"])[:, -1], expected["last_logits"], atol=2e-5)


def test_the_cache_gives_the_logits_of_the_whole_window():
    model, tokens = flax.load(gpt2.MODEL), LOGITS["tokens"]
    feed, cache = nnx.jit(lambda model, x, cache, n: model(x, cache=cache, first=n)), model.new_cache(2, 32)
    halves = [feed(model, tokens[:, first : first + 16], cache, first) for first in (0, 16)]
    np.testing.assert_allclose(np.concatenate(halves, axis=1), LOGITS["logits"], atol=2e-5)


@pytest.mark.parametrize("family", ["GPT2", "BERT"])
def test_a_copied_model_runs_by_itself_under_jvp_vmap_and_grad(workdir, monkeypatch, family):
    source = shutil.copy(sys.modules[getattr(flax, family).__module__].__file__, "mine.py")
    assert len(Path(source).read_text().splitlines()) < 200
    with monkeypatch.context() as without_ferry:
        for name in [name for name in sys.modules if name.startswith("ferry")]:
            without_ferry.setitem(sys.modules, name, None)
        mine = runpy.run_path(source)

    folder, inputs = (gpt2.MODEL, LOGITS["tokens"]) if family == "GPT2" else (swag.MODEL, VAL.input_ids[0])
    loaded = flax.load(folder, head=False)
    model = nnx.eval_shape(
        lambda: mine[family](mine[f"{family}Config"](**vars(loaded.config)), rngs=nnx.Rngs(0))
    )
    nnx.update(model, nnx.state(loaded))

    def total(model):
        return (model(inputs)[..., 0] ** 2).mean()

    @jax.jit
    def transformed(model):
        gradients = nnx.grad(total)(model)
        _, slope = jax.jvp(total, (model,), (nnx.merge(nnx.graphdef(model), gradients),))
        return slope, optax.tree.norm(gradients) ** 2, jax.vmap(lambda row: model(row[None])[0])(inputs)

    slope, squared_norm, by_rows = transformed(model)
    assert float(slope) == pytest.approx(float(squared_norm), rel=1e-4) and slope > 0
    np.testing.assert_allclose(by_rows, call(loaded, inputs), atol=2e-5)
    saved = ferry.open_checkpoint(flax.save(model, "saved", model_name=folder))
    assert_same(saved, ferry.open_checkpoint(folder).only(saved))


def test_dropout_is_on_only_with_rngs():
    model = flax.load(gpt2.MODEL, embd_dropout=0.1, attn_dropout=0.1, res_dropout=0.1)
    model.h = nnx.List(model.h[:1])

    @nnx.jit
    def both(model, rngs):
        return [model(LOGITS["tokens"], each) for each in (None, rngs)], rngs.dropout.count[...]

    (plain, dropped), draws = both(model, nnx.Rngs(dropout=0))
    assert draws == 4 and np.abs(plain - dropped).max() > 0.01


def test_each_head_computes_googles_formula_and_is_saved_as_it_was_loaded(workdir):
    body = {name: x for name, x in ferry.open_checkpoint(swag.MODEL).items() if name.startswith("bert/")}
    rows, random = [x[:, 0] for x in QUESTIONS], np.random.RandomState(0)
    bert = flax.load(swag.MODEL, head=False)
    x = np.asarray(call(bert, *rows))
    pooled = np.tanh(x[:, 0] @ body["bert/pooler/dense/kernel"] + body["bert/pooler/dense/bias"])

    def draw(tensors, name, *shape):
        tensors[name] = random.normal(0, 0.3, shape).astype(np.float32)
        return tensors[name]

    def scores(tensors, prefix, x, count):
        return x @ draw(tensors, f"{prefix}output_weights", count, 32).T + draw(
            tensors, f"{prefix}output_bias", count
        )

    def words(tensors):
        new = functools.partial(draw, tensors)
        scope = "cls/predictions/transform"
        y = x @ new(f"{scope}/dense/kernel", 32, 32) + new(f"{scope}/dense/bias", 32)
        y = y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2
        y = (y - y.mean(-1, keepdims=True)) / y.std(-1, keepdims=True)
        y = y * new(f"{scope}/LayerNorm/gamma", 32) + new(f"{scope}/LayerNorm/beta", 32)
        return y @ body["bert/embeddings/word_embeddings"].T + new("cls/predictions/output_bias", 300)

    formulas = {
        flax.BERTClassifier: lambda tensors: scores(tensors, "", pooled, 3),
        flax.BERTSpan: lambda tensors: tuple(np.moveaxis(scores(tensors, "cls/squad/", x, 2), -1, 0)),
        flax.BERTPretraining: lambda tensors: (
            words(tensors),
            scores(tensors, "cls/seq_relationship/", pooled, 2),
        ),
    }
    for head, formula in formulas.items():
        expected = formula(tensors := dict(body))
        model = flax.load(stored(head.__name__, tensors))
        assert type(model) is head
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=5e-5), call(model, *rows), expected)
        assert_same(ferry.open_checkpoint(flax.save(model, "saved")), tensors)


def test_a_bert_without_a_pooler_gets_a_new_one_and_a_new_head(workdir):
    tensors = {name: x for name, x in ferry.open_checkpoint(swag.MODEL).items() if "pooler" not in name}
    stored("models/uncased_L-12_H-768_A-12", {**tensors, "pretext/bias": np.zeros(2, np.float32)})
    with pytest.warns(match="lacks bert/pooler/dense/bias"), pytest.warns(match="no place for pretext/bias"):
        exec(NEW_HEAD, {})
    saved = ferry.open_checkpoint("models/three-labels")
    assert saved.shapes["output_weights"] == (3, 32) and 0.01 < saved["bert/pooler/dense/kernel"].std() < 0.02
    assert Path("models/three-labels/vocab.txt").read_text() == (swag.MODEL / "vocab.txt").read_text()


def test_load_refuses_what_it_cannot_do(workdir):
    with pytest.raises(UserError, match=r"cannot set n_layer, dropout.*res_dropout"):
        flax.load(gpt2.MODEL, n_layer=1, dropout=0.1)
    tensors = dict(ferry.open_checkpoint(swag.MODEL))
    with pytest.raises(UserError, match=r"output_bias has shape \[2\], not \[1\]"):
        flax.load(stored("misshapen", {**tensors, "output_bias": np.zeros(2, np.float32)}))
    with pytest.raises(UserError, match="weights that ferry's model lacks: bert/adapter"):
        flax.load(stored("adapted", {**tensors, "bert/adapter": np.zeros(2, np.float32)}))
    headless = {name: x for name, x in tensors.items() if "pooler" not in name}
    with pytest.raises(UserError, match="bert/pooler/dense/kernel"):
        flax.load(stored("unpooled", headless))
    tagger = {"output_weights": np.zeros((3, 32), np.float32), "output_bias": np.zeros(3, np.float32)}
    with pytest.raises(UserError, match="a head on each token"):
        flax.load(stored("tagger", headless | tagger))
    del tensors["bert/embeddings/LayerNorm/beta"]
    with pytest.raises(UserError, match="lacks the weight bert/embeddings/LayerNorm/beta"):
        flax.load(stored("partial", tensors))


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        (
            lambda model: setattr(model.h[0], "gate", nnx.Param(np.ones(1))),
            "no name for the model's h.0.gate",
        ),
        (lambda model: delattr(model.h[1], "ln_2"), "model/h1/ln_2/b is missing"),
        (lambda model: setattr(model.ln_f, "bias", nnx.Param(np.ones(3))), r"model/ln_f/b has shape \[3\]"),
        (lambda model: setattr(model, "h", nnx.List()), "no layer"),
        (lambda model: setattr(model.h[0].attn, "config", flax.GPT2Config()), "differ in their heads"),
        (
            lambda model: setattr(model.h[1].ln_2, "epsilon", 1e-6),
            "model.h.1.ln_2 has layer_norm_epsilon=1e-06",
        ),
        (lambda model: setattr(model.h[1].mlp, "gelu", jax.nn.relu), "computes something else"),
    ],
)
def test_save_refuses_a_model_that_no_checkpoint_can_hold(workdir, change, refusal):
    model = flax.load(gpt2.MODEL)
    change(model)
    with pytest.raises(UserError, match=refusal):
        flax.save(model, "models/changed")
    assert not list(workdir.iterdir())


def test_save_refuses_a_second_head(workdir):
    model = flax.load(swag.MODEL)
    model.span = model.classifier
    with pytest.raises(UserError, match=r"cls/squad/output_weights.*one whole head"):
        flax.save(model, "two")


def test_save_replaces_only_what_it_wrote_and_only_with_a_whole_model(workdir, monkeypatch):
    model = flax.load(shutil.copytree(gpt2.MODEL, "theirs"))
    assert jax.tree.structure(model) == jax.tree.structure(flax.load(flax.save(model, "ours")))
    model.h = nnx.List(model.h[:1])
    before = sorted(workdir.rglob("*"))

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    for step in ("ferry_core.files.flush_to_disk", "os.replace"):
        with monkeypatch.context() as failing, pytest.raises(ferry.JobFailed, match="No space left"):
            failing.setattr(step, full_disk)
            flax.save(model, "ours")
    assert len(flax.load("ours").h) == 2
    assert len(flax.load(flax.save(model, "ours")).h) == 1
    assert sorted(workdir.rglob("*")) == before

    Path("ours/.notes").touch()
    for folder in (
        "ours",
        "theirs",
        "theirs/hparams.json",
        "theirs/hparams.json/below",
        ".",
        "gs://bucket/model",
    ):
        with pytest.raises(UserError):
            flax.save(model, folder)
    assert sorted(workdir.rglob("*")) == sorted([*before, workdir / "ours/.notes"])


@pytest.mark.parametrize(
    ("folder", "change"),
    [
        (gpt2.MODEL, {"gelu": "erf"}),
        (gpt2.MODEL, {"layer_norm_epsilon": 1e-3}),
        (swag.MODEL, {"layer_norm_epsilon": 1e-3}),
    ],
)
def test_save_refuses_a_setting_that_a_folder_cannot_record(workdir, folder, change):
    with pytest.raises(UserError, match=f"has {next(iter(change))}=.*Orbax"):
        flax.save(flax.load(folder, **change), "changed")
    assert not list(workdir.iterdir())


def test_save_takes_other_code_that_computes_the_same_and_says_what_it_lacks(workdir):
    model = flax.load(gpt2.RECORDED / "checkpoint" / "run1", n_head=gpt2.HPARAMS.n_head, res_dropout=0.1)
    model.h[0].mlp.gelu = lambda x: 2 * jax.nn.gelu(x) / 2
    with pytest.warns(match="has no vocabulary"):
        flax.save(model, "bare")


def test_a_gpt2_runs_dropout_carries_over(workdir):
    run = shutil.copytree(gpt2.MODEL, workdir / "run")
    flags = {"dropout": 0.1, "attn_dropout": 0.0, "res_dropout": None, "embd_dropout": 0.2}
    (run / "job.json").write_text(json.dumps({"format": 1, "kind": "gpt2", "backend": "jax", "flags": flags}))
    config = flax.load(run).config
    assert (config.attn_dropout, config.res_dropout, config.embd_dropout) == (0.0, 0.1, 0.2)
