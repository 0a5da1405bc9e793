"""Without a graph, a command keeps the defaults of the trainer that it came from, and the run its vocabulary."""

import shlex
import shutil
from pathlib import Path

import pytest

from ferry_convert import families, open_checkpoint, write_checkpoint
from support import gpt2

OLD = Path("checkpoint/run1")
SIMPLE = {"--learning_rate=0.0001", "--accumulate_gradients=5", "--sum_gradients"}


@pytest.fixture
def project(workdir):
    """As nshepperd's train.py leaves it."""
    shutil.copytree(gpt2.MODEL, "models/tiny")
    shutil.copy(gpt2.DATASET, ".")
    write_checkpoint(OLD / "model-9", open_checkpoint(gpt2.MODEL), "tf1")
    (OLD / "counter").write_text("9\n")


@pytest.fixture
def words(migrate):
    def of(run, *flags, script=None, name="train.sh"):
        shutil.rmtree("new", ignore_errors=True)
        if script:
            Path(name).write_text(script)
        return set(shlex.split(migrate(run, *flags, *([f"--script={name}"] if script else []))["command"]))

    return of


def test_train_py_has_nshepperds_defaults_or_those_in_the_users_copy(project, words):
    script = "./train.py --dataset dataset.npz --model_name tiny --only_train_transformer_layers"
    assert words(OLD, script=script) >= {"--learning_rate=2e-05", "--freeze_final_norm"}
    Path("train.py").write_text(
        "parser.add_argument('-r', '--learning_rate', default=7e-5)\nraise SystemExit"
    )
    assert "--learning_rate=7e-05" in words(OLD, script=script)


def test_a_flag_that_the_old_trainer_ignored_stays_without_effect(project, words):
    script = "python train_multi.py --dataset dataset.npz --model_name tiny --accumulate_gradients 4"
    assert "--accumulate_gradients=4" not in words(OLD, script=script)
    assert "--accumulate_gradients=2" in words(OLD, "--accumulate_gradients=2", script=script)


def test_a_trainer_in_doubt_makes_ferry_ask_for_the_rate(project, refusal, words):
    Path("other.sh").write_text("python train_mine.py --dataset dataset.npz --model_name tiny")
    assert "give --learning_rate" in refusal(OLD, "--script=other.sh")
    assert "give --learning_rate" in refusal(OLD, "--model_name=tiny")
    assert "--learning_rate=0.5" in words(OLD, "--model_name=tiny", "--learning_rate=0.5")


def test_gpt2_simple_is_known_by_its_call_or_its_folder(project, words, cli, monkeypatch):
    call = "gpt2.finetune(sess, 'dataset.npz', model_name='tiny', steps=50)"
    assert words(OLD, script=call, name="tune.py") >= {*SIMPLE, "--steps=50", "--dataset=./dataset.npz"}
    for name in ("hparams.json", "encoder.json", "vocab.bpe"):
        shutil.copy(gpt2.MODEL / name, OLD)
    assert words(OLD) >= SIMPLE
    Path("rows.csv").write_text("title\n" + '"one, two"\n' * 20)
    assert "--dataset=./new/dataset.npz" in words(OLD, "--dataset=rows.csv")
    text = cli("decode", "new/dataset.npz", "--model_name=new").stdout
    assert text.startswith("<|startoftext|>one, two<|endoftext|>")
    monkeypatch.setitem(families.GPT2.stock, "9999M", gpt2.HPARAMS)
    assert words(OLD) >= {
        "--accumulate_gradients=1",
        "--only_train_transformer_layers",
        "--freeze_final_norm",
    }


def test_a_runs_own_vocabulary_is_copied_and_no_other_is_written(project, migrate):
    (OLD / "vocab.txt").write_text("a\nb\n")
    done = migrate(OLD, "--model_name=tiny", "--dataset=dataset.npz", "--learning_rate=1")
    assert "checkpoint/run1/vocab.txt" in " ".join(done["lost"])
    assert Path("new/vocab.txt").exists() and not Path("new/encoder.json").exists()


def test_the_case_of_the_wrong_default_rate(case, words):
    case("wrong-default-rate")
    assert "--learning_rate=2e-05" in words(OLD, "--script=train.sh")
    assert words("checkpoint/simple", "--script=simple.sh") >= {*SIMPLE, "--dataset=./dataset.npz"}
    assert words("checkpoint/simple", "--dataset=dataset.npz") >= SIMPLE


def test_the_case_of_colab_and_windows_commands(case, words):
    case("colab-and-windows-commands")
    for script in ("colab.txt", "colab-env.txt", "pdb.sh", "train.bat"):
        wanted = {"--batch_size=2", "--learning_rate=0.0003", "--dataset=./dataset.npz"}
        assert words(OLD, f"--script={script}") >= wanted, script


def test_the_case_of_the_replaced_vocabulary(case, migrate):
    case("own-vocabulary-replaced")
    assert "sp.model" in " ".join(migrate(OLD, "--script=train.sh")["lost"])
    assert Path("new/sp.model").exists() and not Path("new/encoder.json").exists()
