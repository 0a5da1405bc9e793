"""A run goes on from its folder as if it had never stopped, whatever stopped it."""

import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from ferry_convert import open_checkpoint, write_checkpoint
from ferry_core import checkpoints
from support import gpt2

RUN = Path("checkpoint/run1")
TRAIN = (*gpt2.TRAIN, "--batch_size=6", "--learning_rate=1e-3", "--learning_rate_cos", "--sample_every=0")


def whole_checkpoints():
    """The steps of the run's checkpoints, after reading every byte of each."""
    for each in checkpoints.stored(RUN):
        assert dict(open_checkpoint(each.path))["ferry/step"] == each.step
    return [each.step for each in checkpoints.stored(RUN)]


def test_stopping_and_resuming_changes_no_bit(cli, backend_name):
    flags = (*TRAIN, f"--backend={backend_name}", "--dropout=0.1", "--noise=0.1", "--max_cores=3")
    cli(*flags, "--steps=40", "--run_name=unbroken")  # past the 200 windows that are drawn at once
    cli(*flags, "--steps=15", "--save_every=5", "--max_to_keep=2")
    assert whole_checkpoints() == [10, 15]
    checkpoints.discard(RUN, checkpoints.stored(RUN)[1:])  # as if it had been killed before that save
    assert "Resuming" in cli(*flags, "--steps=40").stderr

    assert gpt2.losses(RUN) == gpt2.losses("checkpoint/unbroken")
    unbroken = open_checkpoint("checkpoint/unbroken")
    for name, tensor in open_checkpoint(RUN).items():
        np.testing.assert_array_equal(tensor, unbroken[name], name)
    assert (RUN / "counter").read_text() == "240\n"
    assert "already at step 40" in cli(*flags, "--steps=40").stderr


@pytest.mark.tf1
def test_either_back_end_continues_the_others_run(cli):
    cli(*TRAIN, "--steps=40", "--run_name=unbroken")
    cli(*TRAIN, "--steps=15", "--backend=jax")
    cli(*TRAIN, "--steps=25", "--backend=tf1", "--max_cores=2")
    assert json.loads((RUN / "job.json").read_text())["backend"] == "tf1"
    cli(*TRAIN, "--steps=40", "--backend=jax")
    np.testing.assert_allclose(gpt2.losses(RUN), gpt2.losses("checkpoint/unbroken"), rtol=0, atol=1e-4)


def test_a_run_is_locked_saves_on_sigterm_and_survives_a_kill(cli, spawn, backend_name):
    flags = (*TRAIN, f"--backend={backend_name}", "--steps=1000000")
    running = spawn(*flags)
    gpt2.wait_until(lambda: gpt2.losses(RUN), running)
    assert "another process is using this run" in cli(*flags, status=2).stderr
    running.send_signal(signal.SIGTERM)
    assert "the same command goes on from there" in running.communicate()[1]
    stopped = len(gpt2.losses(RUN))
    assert whole_checkpoints() == [stopped]

    # Without the flag, the run keeps its back end.
    saving = spawn(*TRAIN, "--save_every=1", "--max_to_keep=1")
    gpt2.wait_until(
        lambda: checkpoints.stored(RUN)[-1].step > stopped and any(RUN.glob("*model.ckpt-*tmp*")), saving
    )
    saving.kill()
    said = saving.communicate()[1]  # its end of file also means that the child is gone
    assert f"--backend={backend_name}" in said
    survivors = whole_checkpoints()
    assert survivors[-1] > stopped

    cli(*flags, f"--steps={survivors[-1] + 1}")
    assert len(gpt2.losses(RUN)) == survivors[-1] + 1
    assert not list(RUN.glob("*tmp*"))


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(cli, spawn, backend_name):
    flags = (*TRAIN, f"--backend={backend_name}", "--max_to_keep=1")
    cli(*flags, "--steps=2")
    # Orbax deals tensors out to files as they happen to arrive, so only one tensor is sure to share a file.
    limit = open_checkpoint(RUN)["model/wte"].nbytes // 2
    full = spawn(
        *flags,
        "--steps=3",
        env={"JAX_ENABLE_COMPILATION_CACHE": "false"},  # or half an entry would stay there
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    message = full.communicate()[1]
    assert full.returncode == 1 and "Traceback" not in message, message
    assert "could not save" in message.splitlines()[-1]
    assert whole_checkpoints() == [2]

    cli(*flags, "--steps=3")
    assert len(gpt2.losses(RUN)) == 3
    assert not list(RUN.glob("*tmp*"))


@pytest.mark.parametrize(("steps", "cause"), [(3, "weights are not finite"), (9, "the loss is")])
def test_a_diverged_run_keeps_its_good_weights(cli, steps, cause):
    flags = (*gpt2.TRAIN, "--optimizer=sgd", "--max_to_keep=1")
    cli(*flags, "--steps=2")
    assert cause in cli(*flags, f"--steps={steps}", "--learning_rate=1e39", status=1).stderr
    assert whole_checkpoints() == [2]


def test_the_first_command_also_resumes_and_another_start_is_refused(cli):
    cli(*TRAIN, "--fresh_model", "--steps=2")
    assert gpt2.losses(RUN)[0] == pytest.approx(np.log(512), abs=0.05)
    assert "Resuming" in cli(*TRAIN, "--fresh_model", "--steps=3").stderr
    assert "already holds a run at step 3" in cli(*TRAIN, "--restore_from=fresh", status=2).stderr
    assert "a run keeps its size" in cli(*TRAIN, "--n_head=4", status=2).stderr
    assert len(gpt2.losses(RUN)) == 3


def test_an_old_swarm_run_goes_on_in_its_own_folder(cli):
    shutil.copytree(gpt2.RECORDED / "checkpoint", "checkpoint")
    expected = np.load(gpt2.RECORDED / "checkpoint_expected.npz")
    np.save("batches.npy", expected["tokens"][None])
    said = cli("gpt2", "train", "--model_name", gpt2.MODEL, "--batches=batches.npy", "--max_to_keep=1").stderr
    assert "model-437.hdf5" in said and "holds no state" in said
    assert gpt2.losses(RUN) == [pytest.approx(expected["loss"], abs=2e-5)]
    assert (RUN / "counter").read_text() == "439\n"
    assert (RUN / "model-437.hdf5").stat().st_size


def test_tensorflows_own_adam_state_carries_over(cli):
    cli(*TRAIN, "--steps=7")
    theirs = {name: value for name, value in open_checkpoint(RUN).items() if name.startswith("model/")}
    write_checkpoint(Path("theirs/model-7"), theirs | {"beta2_power": np.float32(0.999) ** 8}, "tf1")
    cli(*TRAIN, "--restore_from=theirs", "--run_name=new", "--steps=0")
    carried = open_checkpoint("checkpoint/new")
    assert carried["optimizer_step"] == 7
    np.testing.assert_array_equal(carried["model/wte/Adam_1"], theirs["model/wte/Adam_1"])


def test_missing_weights_come_from_the_base_model_only_when_asked(cli):
    weights = dict(open_checkpoint(gpt2.MODEL))
    write_checkpoint(
        Path("part/model-1.hdf5"), {n: 2 * w for n, w in weights.items() if n != "model/wte"}, "hdf5"
    )
    flags = (*TRAIN, "--restore_from=part", "--steps=0")
    assert "lacks the weights model/wte" in cli(*flags, status=2).stderr
    cli(*flags, "--fill_missing", "--n_ctx=48", "--truncate_weights")
    filled = open_checkpoint(RUN)
    np.testing.assert_array_equal(filled["model/wte"], weights["model/wte"])
    np.testing.assert_array_equal(filled["model/wpe"][32:], 2 * weights["model/wpe"][:16])
