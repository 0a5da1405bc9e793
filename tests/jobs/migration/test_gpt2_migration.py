import json
import os
import shlex
import shutil
import subprocess
import types
from pathlib import Path

import h5py
import numpy as np
import pytest

from ferry.backends import tf1_runtime
from ferry.gpt2.presets import build_job
from ferry_convert import families, open_checkpoint, write_checkpoint
from ferry_core.gpt2.plan import Position
from ferry_launch.command import REGISTRY, load_commands, read_flags
from support import gpt2

OLD, SAVE = Path("checkpoint/run1"), Path("checkpoint/run1/model-437.hdf5")
SCRIPT = """\
targets=grpc://10.49.0.2:8470,grpc://10.49.0.3:8470
python3 train_multi.py --targets "$targets" --dataset ./dataset.npz --run_name run1 --optimizer adam \\
  --model_name tiny --batch_size 28 --learning_rate 0.000055 --only_train_transformer_layers --dtype float32 \\
  --device 0 --skip_cores 1 --max_cores 7 --colocate_gradients --allow_soft_placement --init_tpu"""


@pytest.fixture(autouse=True)
def project(workdir):
    """A clone of the swarm's repository, as its user left it."""
    for name in ("checkpoint", "models"):
        shutil.copytree(gpt2.RECORDED / name, name)
    shutil.copy(gpt2.DATASET, ".")
    Path("train.sh").write_text(SCRIPT)


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def flags_of(command):
    words = shlex.split(command, comments=True)[1:]
    load_commands()
    name = next(name for name in REGISTRY if tuple(words[: len(name)]) == name)
    return read_flags(REGISTRY[name].options, words[len(name) :])


def remove_from_save(*groups):
    with h5py.File(SAVE, "a") as file:
        for group in groups:
            del file[group]


@pytest.mark.tf1
def test_a_swarm_run_passes_parity_and_the_printed_command_goes_on_from_its_weights(cli, workdir):
    before, expected = contents(OLD), np.load(gpt2.RECORDED / "checkpoint_expected.npz")
    said = cli("migrate", OLD, "--out", "new 'run' $(é)", "--script=train.sh").stdout
    new = Path("new 'run' $(é)")
    assert contents(OLD) == before
    assert "2 attention heads, from models/tiny/hparams.json" in said
    assert "--optimizer=adam: the checkpoint holds none" in said
    assert "That compared ferry's two models" in said and "cannot see changes to your code" in said
    assert json.loads((new / "parity/parity.json").read_text())["passed"]

    shutil.rmtree("checkpoint"), shutil.rmtree("models")
    words = shlex.split(said.splitlines()[-1])[1:]
    assert (
        "10.49" not in said
        and not {"targets", "max_cores", "init_tpu"} & flags_of(said.splitlines()[-1]).keys()
    )
    # On the tokens with which the original scored this checkpoint, the first loss is the original's.
    np.save("recorded.npy", expected["tokens"][None])
    cli(
        *[word for word in words if not word.startswith("--dataset")],
        "--batches=recorded.npy",
        "--batch_size=2",
    )
    assert gpt2.losses(new) == [pytest.approx(float(expected["loss"]), abs=2e-5)]
    assert Position.read(open_checkpoint(new)).counter == 438 + 2

    for checkpoint in new.glob("model.ckpt-*"):
        shutil.rmtree(checkpoint)
    assert "holds no checkpoint" in cli(*words, "--steps=2", status=2).stderr


def test_the_printed_command_runs_as_it_is(migrate, cli):
    command = migrate(OLD, "--script=train.sh", "--batch_size=2", "--steps=1")["command"]
    said = cli(*shlex.split(command)[1:]).stderr
    assert "Resuming from new/model.ckpt-0.orbax" in said and "Changed since" not in said
    assert len(gpt2.losses("new")) == 1


def test_continue_sh_is_the_printed_command_with_paths_that_hold_from_any_folder(migrate, workdir):
    command = migrate(OLD, "--script=train.sh", "--steps=9")["command"]
    script = Path("new/continue.sh")
    script.write_text(script.read_text().replace("exec ferry", "printf '%s\\n' ferry"))

    def flags(*words, cwd="."):
        run = subprocess.run(
            ["sh", os.path.relpath(script, cwd), *words], cwd=cwd, capture_output=True, text=True
        )
        return flags_of(shlex.join(run.stdout.splitlines()))

    assert flags() == flags_of(command)
    assert flags("--steps=3")["steps"] == "3" and not {"dataset", "steps"} & flags("--batches=b.npy").keys()
    found = flags(cwd="models")
    assert (found["run_name"], Path(found["dataset"])) == ("./../new", workdir / "dataset.npz")


def test_a_scripts_paths_are_found_from_anywhere(migrate, workdir, monkeypatch):
    (workdir / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    done = migrate(workdir / OLD, "--script", workdir / "train.sh")
    assert flags_of(done["command"])["dataset"] == str(workdir / "dataset.npz")
    assert Path("new/vocab.bpe").read_text().split() == (gpt2.MODEL / "vocab.bpe").read_text().split()


@pytest.mark.parametrize(
    ("words", "in_script", "heads", "source"),
    [
        (["--n_head=8"], " --n_head 4", 8, "--n_head"),
        ([], " --n_head 4", 4, "--n_head in train.sh, line 2"),
        ([], "", 2, "models/tiny/hparams.json"),
    ],
)
def test_the_head_count_has_a_named_source(migrate, words, in_script, heads, source):
    Path("train.sh").write_text(SCRIPT + in_script)
    done = migrate(OLD, "--script=train.sh", *words)
    assert (done["heads"], done["heads_from"]) == (heads, source)
    assert json.loads(Path("new/hparams.json").read_text())["n_head"] == heads


def test_a_head_count_is_never_guessed_except_from_an_exact_stock_shape(migrate, refusal, monkeypatch):
    assert "does not record its number of attention heads" in refusal(OLD)
    monkeypatch.setitem(families.GPT2.stock, "1M", gpt2.HPARAMS)
    done = migrate(OLD)
    assert done["heads_from"] == "the stock 1M shape"
    assert flags_of(done["command"])["dataset"] == "DATASET" and "--optimizer=adam" in done["notes"]
    assert Path(flags_of(done["parity_commands"][0])["dataset"]).is_file()


@pytest.mark.parametrize(
    ("accelerator", "batch", "is_pod"), [("v3-8", 32, False), ("v4-8", 28, False), ("v5e-16", 32, True)]
)
def test_the_batch_divides_among_the_new_devices(migrate, accelerator, batch, is_pod):
    job = build_job(flags_of(migrate(OLD, "--script=train.sh", "--accelerator_type", accelerator)["command"]))
    assert (job.data.batch_size, job.placement.pod, job.placement.platform) == (batch, is_pod, "tpu")


def test_what_the_models_name_and_file_turned_on_is_written_out(migrate):
    Path("models/tiny").rename("models/345M")
    hparams = Path("models/345M/hparams.json")
    hparams.write_text(json.dumps({**json.loads(hparams.read_text()), "res_dropout": 0.25}))
    job = build_job(flags_of(migrate(OLD, "--model_name=345M", "--dataset=dataset.npz")["command"]))
    assert job.optimizer.only_train_transformer_layers and job.optimizer.memory_saving_gradients
    assert job.regularization.residual == 0.25


def test_adams_state_is_carried_over_from_a_tf_checkpoint(migrate):
    weights = dict(open_checkpoint(gpt2.MODEL))
    slots = {f"{name}/{slot}": value**2 for name, value in weights.items() for slot in ("Adam", "Adam_1")}
    powers = {"beta1_power": np.float32(0.9**8), "beta2_power": np.float32(0.999**8)}
    write_checkpoint("simple/model-7", weights | slots | powers, "tf1")
    done = migrate("simple", "--model_name=tiny", "--dataset=dataset.npz")
    new = open_checkpoint("new")
    assert new["optimizer_step"] == 7 and not [line for line in done["lost"] if "optimizer" in line]
    assert all((new[name] == value).all() for name, value in (weights | slots).items())


@pytest.mark.parametrize("absent", [["model/h1"], ["model/wte:0", "model/wpe:0"]])
def test_weights_that_a_save_lacks_are_refused_or_taken_from_the_base_model(migrate, refusal, absent):
    remove_from_save(*absent)
    name = absent[0].removesuffix(":0")
    assert name in (message := refusal(OLD, "--script=train.sh")) and "--fill_missing" in message
    assert name in " ".join(migrate(OLD, "--script=train.sh", "--fill_missing")["lost"])
    new, saved, base = open_checkpoint("new"), open_checkpoint(SAVE), open_checkpoint(gpt2.MODEL)
    assert all((new[name] == (saved if name in saved else base)[name]).all() for name in base)


def test_an_unfinished_save_with_a_higher_number_is_passed_over(migrate):
    (OLD / "model-900.hdf5.tmp").write_bytes(SAVE.read_bytes()[:1000])
    assert migrate(OLD, "--script=train.sh")["source"] == str(SAVE)


def test_a_dataset_in_a_scripts_bucket_is_only_text(migrate, monkeypatch):
    monkeypatch.setattr("ferry_cloud.storage.store.Bucket", None)
    Path("train.sh").write_text(SCRIPT + " --dataset gs://old/data.npz")
    done = migrate(OLD, "--script=train.sh")
    assert flags_of(done["command"])["dataset"] == "gs://old/data.npz" and "random tokens" in done["notes"]


def test_without_tf1_it_converts_and_prints_the_commands_that_would_run_parity(migrate, monkeypatch):
    monkeypatch.setattr(tf1_runtime, "is_supported", lambda: False)
    done = migrate(OLD, "--script=train.sh", "--parity")
    assert done["parity"] == "not run" and "TensorFlow 1.15" in done["parity_summary"]
    tf1, jax, compare = map(flags_of, done["parity_commands"])
    assert (tf1["backend"], jax["backend"], tf1["restore_from"]) == ("tf1", "jax", "./new")
    assert (compare["reference"], compare["candidate"]) == (tf1["out"], jax["out"])
    assert (open_checkpoint("new")["model/wte"] == open_checkpoint(SAVE)["model/wte"]).all()


@pytest.mark.tf1
def test_a_failed_parity_check_fails_the_command(cli, monkeypatch):
    failed = types.SimpleNamespace(passed=False, summary=lambda: "They part at model/h0/ln_1.")
    monkeypatch.setattr("ferry.parity.gpt2.check_gpt2", lambda **flags: failed)
    assert "They part at" in cli("migrate", OLD, "--out=new", "--script=train.sh", status=1).stdout


@pytest.mark.parametrize(
    ("words", "in_script", "message"),
    [
        (["--out=checkpoint/run1/jax"], "", "which is never changed"),
        (["--out=models"], "", "already exists"),
        (["--out=gs://bucket/run"], "", "is not on this machine"),
        (["--accelerator_type=v4-7"], "", "there is no v4-7"),
        (["--dataset=absent.npz"], "", "absent.npz: there is no such file"),
        (["--do_train"], "", "is a gpt2 run, which has no flag --do_train"),
        (
            [],
            " --learning_rate $1",
            "train.sh, line 2: only running the script would tell the value of --learning",
        ),
        ([], " --dtype float8", "train.sh, line 2: --dtype is one of"),
        ([], " --n_embd 64", "has n_embd 32, and --n_embd in train.sh, line 2 is 64"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(refusal, words, in_script, message):
    Path("train.sh").write_text(SCRIPT + in_script)
    assert message in refusal(OLD, "--script=train.sh", *words)
