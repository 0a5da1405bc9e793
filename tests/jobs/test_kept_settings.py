"""A resume keeps the run's settings, and a flag that is given replaces its own."""

import dataclasses
import json
from pathlib import Path

import pytest

import ferry
from ferry.gpt2 import presets
from ferry.gpt2.prepare import prepare
from ferry.runs import folders, settings
from ferry.runs.recording import read_metrics
from ferry_convert import configs, open_checkpoint, write_checkpoint
from ferry_core import events, options
from ferry_core.errors import UserError
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.plan import Position
from support import gpt2, swag

RUN = Path("checkpoint/run1")


def stored(flags, **record):
    """As `job.json` gives it back."""
    flags = json.loads(json.dumps(options.flatten(presets.build_job(flags))))
    return folders.SavedJob("gpt2", "jax", flags, **record)


def resumed(saved, **given):
    return options.flatten(settings.build(Job, presets.with_config(given, saved), saved, events.ignore))


def rates(folder):
    return [line["learning_rate"] for line in read_metrics(Path(folder)) if "loss" in line]


def test_gpt2_goes_on_without_its_flags_and_a_default_value_counts_as_given(cli):
    cli(*gpt2.TRAIN, "--optimizer=sgd", "--learning_rate=1e-5", "--batch_size=2", "--steps=1")
    said = cli("gpt2", "train", "--steps=2").stderr
    assert "Kept from the run: " in said and "--learning_rate=1e-05" in said and "Changed since" not in said
    ferry.train_gpt2(steps=3, learning_rate=Job().schedule.learning_rate)
    assert rates(RUN) == pytest.approx([1e-5, 1e-5, 1.5e-4])
    assert (RUN / "counter").read_text() == "6\n"
    assert "already at step 3" in cli("gpt2", "train").stderr


def test_swag_goes_on_and_scores_without_its_flags(cli):
    flags = {
        **swag.TRAINING,
        "num_train": 8,
        "num_train_epochs": 1,
        "warmup_proportion": 0,
        "endingonly": True,
    }
    ferry.run_swag(**flags, output_dir="run")
    cli("swag", "run", "--output_dir=run", "--do_train", "--num_train_epochs=2")
    assert rates("run") == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])
    assert ferry.run_swag(output_dir="run", predict_val=True).step == 4
    assert Path("run/val-probs.npy").read_bytes() == Path("run/val-probs-1.npy").read_bytes()


@pytest.mark.parametrize(
    ("before", "given", "expected"),
    [
        ({"workers": 3, "sync_every": 5}, {}, {"workers": 3, "sync_every": 5}),
        ({"workers": 3}, {"workers": "0"}, {"workers": 0}),
        ({"targets": "grpc://a:1"}, {"workers": 2}, {"workers": 2, "targets": ()}),
        ({"steps": 5}, {"steps": "None"}, {"steps": None}),
        ({"val_every": 5}, {"keep_best": True}, {"val_every": 5, "keep_best": True}),
        ({"dataset": "a", "steps": 5}, {"batches": "b"}, {"dataset": None, "steps": None}),
        ({"batches": "b", "steps": 5}, {"batches": "b"}, {"steps": 5}),
        ({"dtype": "bfloat16", "precision": "default"}, {"dtype": "float32"}, {"precision": None}),
        ({"platform": "tpu", "pod": True, "fsdp": True}, {}, {"platform": None, "pod": False, "fsdp": True}),
        ({"restore_from": "old", "debug_before_training": True}, {}, options.flatten(Job())),
    ],
)
def test_what_a_run_keeps(before, given, expected):
    assert resumed(stored(before), **given).items() >= expected.items()


def test_a_config_does_not_undo_a_flag_but_an_edit_of_it_counts(workdir):
    saved = stored({"config": "shakespeare", "learning_rate": 1e-5, "dropout": 0})
    assert resumed(saved, config="shakespeare").items() >= {"learning_rate": 1e-5, "dropout": 0}.items()

    Path("mine.toml").write_text("learning_rate = 1e-3\nnoise = 0.1\n")
    saved = stored({"config": "mine.toml", "learning_rate": 1e-5}, preset=presets.read("mine.toml"))
    Path("mine.toml").write_text("learning_rate = 1e-3\nnoise = 0.2\n")
    assert resumed(saved, config="mine.toml").items() >= {"learning_rate": 1e-5, "noise": 0.2}.items()


def test_a_damaged_setting_is_refused_and_an_unknown_one_passed_over():
    saved = stored({})
    assert resumed(dataclasses.replace(saved, flags={"from_the_future": 1, "noise": 0.5}))["noise"] == 0.5
    with pytest.raises(UserError, match=r"job\.json is damaged: --noise takes a number"):
        resumed(dataclasses.replace(saved, flags={"noise": "much"}))


@pytest.mark.parametrize(("rate", "scale"), [(1e-3, 10), (1e-5, 1)])
def test_a_new_rate_replaces_what_a_swarms_commands_made_of_the_old(workdir, rate, scale):
    position = Position(step=5, rate_scale=10.0, scaled_rate=1e-3)
    write_checkpoint(RUN / "model.ckpt-5", {**open_checkpoint(gpt2.MODEL), **position.to_tensors()}, "tf1")
    configs.write(RUN, gpt2.HPARAMS)
    job = presets.build_job({"model_name": gpt2.MODEL, "dataset": gpt2.DATASET, "learning_rate": rate})
    assert prepare(job, RUN, events.ignore)[0].start.position.rate_scale == scale
