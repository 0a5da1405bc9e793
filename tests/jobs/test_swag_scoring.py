import json
import select
import shutil
import socket

import numpy as np
import pytest

from ferry import backends
from ferry.swag import run
from ferry.swag.prepare import prepare
from ferry.swag.rounds import Scores
from ferry_convert import open_checkpoint, write_checkpoint
from ferry_core import events, network, options
from ferry_core.errors import JobFailed, UserError
from ferry_core.swag.config import HEAD
from ferry_core.swag.features import Features
from ferry_core.swag.plan import Start
from support import swag

SCORING = ["swag", "run", *options.to_words(swag.SCORING), "--output_dir=out"]
VAL = swag.features("default_val")


def checkpoint_with(path, drop=(), **added):
    kept = {name: tensor for name, tensor in open_checkpoint(swag.MODEL).items() if name not in drop}
    write_checkpoint(path, kept | added, "npz")
    return path


@pytest.mark.parametrize(
    ("name", "cores"), [pytest.param("tf1", 1, marks=pytest.mark.tf1), ("jax", 1), ("jax", 8)]
)
def test_every_question_is_scored_exactly_once(name, cores, tmp_path):
    plan = swag.plan(do_train=False, predict_batch_size=8, max_cores=cores)
    splits = {f"first{count}": VAL[:count] for count in (1, 7, 9)}
    with backends.start(name) as backend:
        start = Start(swag.MODEL / "bert_model.ckpt", {})
        trainer = backend.create("swag.trainer:Trainer", plan, splits, start, tmp_path, backend.emitter)
        for split, features in splits.items():
            expected = swag.logits("init_default_val")[: len(features)]
            np.testing.assert_allclose(
                trainer.score(split), expected, atol=swag.LOGIT_TOLERANCE, rtol=0, strict=True
            )


def test_the_originals_output_folder_is_scored_from_its_own_checkpoint(cli, workdir):
    shutil.copytree(swag.RECORDED / "output_dir", "out")
    done = cli(*SCORING, "--predict_val", f"--init_checkpoint={swag.MODEL}", "--tpu_zone=z")
    assert (
        "weights: step 20 of this run, from out/model.ckpt-20, and not from --init_checkpoint" in done.stderr
    )
    assert "no effect here: --tpu_zone" in done.stderr
    assert done.stdout == "val accuracy 36.36% at step 20\nwrote out/val-probs.npy\n"
    theirs = np.load(swag.RECORDED / "output_dir" / "val-probs.npy")
    np.testing.assert_allclose(np.load("out/val-probs.npy"), theirs, atol=2e-5)


def test_scoring_with_an_untrained_head_says_so_loudly(cli, workdir):
    done = cli(*SCORING, "--predict_val", f"--init_checkpoint={checkpoint_with(workdir / 'b.npz', HEAD)}")
    assert "WARNING: THE HEAD IS UNTRAINED" in done.stderr
    assert "(UNTRAINED HEAD)" in done.stdout


def test_an_unlabelled_test_set_gets_predictions_under_its_own_ids(cli, workdir):
    rows = [json.loads(line) for line in (swag.RECORDED / "data.jsonl").read_text().splitlines()]
    tests = [row for row in rows if row["split"] == "test" and row.get("human_written", True)]
    lines = [
        ",".join([str(70 + n), r["ctx_a"], r["ctx_b"], r["gt"], *r["gens"]]) for n, r in enumerate(tests)
    ]
    (workdir / "test.csv").write_text("\n".join([",sent1,sent2,ending0,ending1,ending2,ending3", *lines]))
    done = cli(*SCORING, "--input_data=test.csv", "--predict_test", "--json")
    best = swag.logits("init_default_test").argmax(axis=-1)
    expected = ["id,pred", *(f"{70 + n},{choice}" for n, choice in enumerate(best))]
    assert (workdir / "out" / "test-predictions.csv").read_text().splitlines() == expected
    assert json.loads(done.stdout)["test_accuracy"] is None
    assert "UNTRAINED" not in done.stderr


def test_a_tie_is_wrong_and_so_is_a_win_over_an_equal_ending():
    ids = np.array([[[1], [2]], [[1], [2]], [[1], [2]], [[1], [1]]])
    features = Features(ids, ids, ids, labels=np.array([0, 1, 0, 0]))
    logits = np.array([[1, 0], [0, 1], [1, 1], [1.000001, 1]], np.float32)
    assert [Scores(logits[[n]], features[[n]]).accuracy() for n in range(4)] == [1, 1, 0, 0]
    with pytest.raises(JobFailed, match="not finite"):
        Scores(logits * np.nan, features)


def test_new_weights_follow_the_seed_and_another_tasks_head_is_set_aside(tmp_path):
    classifier = checkpoint_with(tmp_path / "c.npz", output_weights=np.ones((3, 32), np.float32))
    heard = []
    first, again, other = (
        prepare(swag.plan(init_checkpoint=classifier, seed=seed).job, emit=heard.append).start.fresh
        for seed in (0, 0, 1)
    )
    assert any(isinstance(e, events.Note) and e.warning and "[3, 32]" in e.text for e in heard)
    assert tuple(first) == HEAD and not first["output_bias"].any()
    assert 0.01 < np.abs(first["output_weights"]).max() <= 0.04
    assert (first["output_weights"] == again["output_weights"]).all()
    assert (first["output_weights"] != other["output_weights"]).all()
    random = prepare(swag.plan(init_checkpoint="False").job).start
    assert random.checkpoint is None and (random.fresh["bert/embeddings/LayerNorm/gamma"] == 1).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"drop": ["bert/encoder/layer_1/output/dense/bias"]},
            "lacks bert/encoder/layer_1/output/dense/bias",
        ),
        ({"bert/pooler/dense/bias": np.ones(5, np.float32)}, r"has shape \[5\], and the model's has \[32\]"),
        (
            {"bert/encoder/layer_2/output/dense/bias": np.ones(32, np.float32)},
            "more than the model's 2 layers",
        ),
    ],
)
def test_weights_of_another_model_are_refused(tmp_path, change, cause):
    with pytest.raises(UserError, match=cause):
        prepare(swag.plan(init_checkpoint=checkpoint_with(tmp_path / "w.npz", **change)).job)


def test_a_models_folder_is_not_taken_for_output(tmp_path):
    with pytest.raises(UserError, match=r"is not a run, and its vocab\.txt would be overwritten"):
        prepare(swag.plan().job, shutil.copytree(swag.MODEL, tmp_path / "model"))


def test_a_run_is_not_resumed_with_another_vocabulary(tmp_path):
    folder = shutil.copytree(swag.RECORDED / "output_dir", tmp_path / "run")
    prepare(swag.plan().job).write_model_files(folder)
    assert prepare(swag.plan().job, folder).start.step == 20
    (folder / "vocab.txt").write_text((folder / "vocab.txt").read_text().replace("rope", "cord"))
    with pytest.raises(UserError, match="configuration or vocabulary is not that of"):
        prepare(swag.plan().job, folder)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"master": "grpc://worker.invalid:8470"}, "out: is on this machine, and the worker grpc://worker"),
        ({"use_tpu": True, "tpu_name": "my-tpu"}, "give --output_dir=gs://BUCKET/FOLDER"),
        ({"use_tpu": True}, "--use_tpu on TF1 needs a TPU Node"),
        ({"master": "http://localhost"}, "is not a worker's address"),
        ({"use_tpu": True, "master": "localhost:1"}, "--predict_batch_size=4 does not divide"),
    ],
)
def test_a_worker_that_cannot_serve_is_known_from_the_flags_text_alone(flags, cause):
    with pytest.raises(UserError, match=cause):
        run.check_backend(swag.plan(do_train=False, **flags).job, "tf1", "out")


@pytest.mark.servers
def test_a_remote_worker_with_a_local_folder_is_refused_and_never_called(cli, workdir, monkeypatch):
    monkeypatch.setattr(network, "is_loopback", lambda address: False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        done = cli(*SCORING, "--predict_val", f"--master=127.0.0.1:{listener.getsockname()[1]}", status=2)
        assert not select.select([listener], [], [], 0)[0]
    assert "out: is on this machine" in done.stderr
    assert not list(workdir.iterdir())


REFUSALS = {
    "--backend=jax --use_tpu": "JAX cannot use tpu here",
    "--input_data=absent.csv": "absent.csv: there is no such file",
    "--max_seq_length=49": "past its 48 positions",
    "--do_train --num_train=3": "there are 3 to train on",
    "--bert_large": "name different models",
    "--nopredict_val": "there is nothing to do",
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_job_that_cannot_work_is_refused_before_any_file_is_made(cli, workdir, words):
    assert REFUSALS[words] in cli(*SCORING, "--predict_val", *words.split(), status=2).stderr
    assert not list(workdir.iterdir())
