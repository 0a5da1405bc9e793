import shutil
from pathlib import Path

import pytest

from ferry.gpt2 import start
from ferry.gpt2.inference_options import Runtime, Weights
from ferry.runs import folders
from ferry_convert import open_checkpoint, write_checkpoint
from ferry_core import events
from ferry_core.errors import UserError
from support import gpt2


def find(**flags):
    return start.find(Weights(model_name=str(gpt2.MODEL), **flags), Runtime(), events.ignore)


def found_path(**flags):
    return find(**flags).source.start.checkpoint.resolve().relative_to(Path.cwd()).as_posix()


@pytest.fixture
def run(workdir):
    folder = workdir / "out-shakespeare"
    for prefix in ("model.ckpt-20", "model.ckpt-100", "best/model.ckpt-7"):
        write_checkpoint(folder / prefix, open_checkpoint(gpt2.MODEL), "tf1")
    folders.save_job(folder, folders.SavedJob("gpt2", "tf1", {"sample_ctx": 8}, "--fresh_model"))
    return folder


@pytest.mark.parametrize(
    ("flags", "path"),
    [
        ({"config": "shakespeare"}, "model.ckpt-100"),
        ({"config": "shakespeare", "checkpoint_step": 20}, "model.ckpt-20"),
        ({"run_name": "./out-shakespeare", "checkpoint_step": 7}, "best/model.ckpt-7"),
        ({"restore_from": "out-shakespeare/best"}, "best/model.ckpt-7"),
        ({"restore_from": "out-shakespeare/model.ckpt-20.index"}, "model.ckpt-20"),
    ],
)
def test_flags_name_a_checkpoint(run, flags, path):
    assert found_path(**flags) == f"out-shakespeare/{path}"


def test_a_run_keeps_its_back_end(run):
    assert (find(config="shakespeare").backend, find().backend) == ("tf1", "jax")


def test_a_run_from_random_weights_uses_only_the_positions_it_trained(run):
    assert find(config="shakespeare").context == 8
    folders.save_job(run, folders.SavedJob("gpt2", "tf1", {"sample_ctx": 8}, "--restore_from=latest"))
    assert find(config="shakespeare").context == gpt2.HPARAMS.n_ctx


def test_the_old_swarms_run_is_found_by_name_and_step(workdir):
    shutil.copytree(gpt2.RECORDED / "checkpoint", "checkpoint")
    for flags in ({"run_name": "run1", "checkpoint_step": 437}, {"restore_from": "latest"}):
        assert found_path(**flags) == "checkpoint/run1/model-437.hdf5"


def test_jax_nanogpts_run_is_found_by_config_and_step(workdir, reference):
    for step in (500, 1000):
        shutil.copytree(reference / "nano", f"out-shakespeare/checkpoint-{step}")
    path = found_path(config="shakespeare", checkpoint_step=500)
    assert path == "out-shakespeare/checkpoint-500/weights.msgpack"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"config": "shakespeare", "checkpoint_step": 21}, "no checkpoint of step 21; it has 7, 20, 100"),
        ({"run_name": "typo"}, "typo: there is no such run"),
        ({"run_name": "./"}, "holds no checkpoint"),
        ({"checkpoint_step": 20}, "needs a run's folder"),
        ({"restore_from": "out-shakespeare/model.ckpt-100", "checkpoint_step": 20}, "needs a run's folder"),
        ({"restore_from": "out-shakespeare", "run_name": "run1"}, "give only one"),
    ],
)
def test_weights_that_are_not_there_are_never_replaced_by_others(run, flags, message):
    with pytest.raises(UserError, match=message):
        find(**flags)
