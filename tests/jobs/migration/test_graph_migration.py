"""A run with a graph goes to ferry's trainer only if that computes the same."""

import functools
import json
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ferry.backends import tf1_runtime
from support import gpt2

pytestmark = pytest.mark.tf1


slow = functools.partial(pytest.param, marks=pytest.mark.slow)
QUICK = (
    "tuned",
    "untied",
    "epsilon",
    "clipping",
    "schedule",
    "padding",
    "sampling",
    "swag",
    "swag_classifier",
)


def build(folder, *edits):
    program = Path(gpt2.__file__).with_name("tf1_old_trainers.py")
    subprocess.run([tf1_runtime.ensure(), "-I", program, folder, *edits], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("edits"), *QUICK)


@pytest.fixture
def old(built, workdir, reference):
    """Copy the run with this edit to `run1`, with data beside it."""

    def copy(edit):
        if not (built / edit).exists():
            build(built, edit)
        shutil.copytree(built / edit, workdir, dirs_exist_ok=True)
        np.savez("tokens.npz", np.arange(300))
        shutil.copy(reference / "bert/data.jsonl", ".")
        if edit.startswith("swag"):
            shutil.copy(reference / "bert/uncased_L-12_H-768_A-12/vocab.txt", "run1")
        return "run1"

    return copy


def words_of(done):
    return set(shlex.split(done["command"]))


def test_a_tuned_gpt2_lands_on_the_trainer_with_the_flags_that_its_graph_records(old, migrate, refusal):
    Path("train.sh").write_text("./train.py --dataset tokens.npz --learning_rate 1 --batch_size $1")
    assert "give --accumulate_gradients" in refusal(old("tuned"), "--script=train.sh")
    done = migrate("run1", "--script=train.sh", "--accumulate_gradients=3")
    assert (done["kind"], done["difference"], done["heads"]) == ("gpt2", None, 2)
    assert words_of(done) >= {
        *("--learning_rate=0.003", "--batch_size=2", "--dropout=0.25", "--accumulate_gradients=3"),
        *("--sum_gradients", "--only_train_transformer_layers", "--freeze_final_norm"),
    }
    assert (
        "the graph has --learning_rate=0.003, and --learning_rate in train.sh, line 1 is 1" in done["notes"]
    )
    rows = json.loads(Path("new/parity/trainer/parity.json").read_text())["rows"]
    assert {row["kind"] for row in rows} >= {"activation", "loss", "gradient", "rate", "slot", "update"}


@pytest.mark.slow
def test_a_rate_that_the_program_fed_comes_from_its_command(old, migrate):
    Path("train.sh").write_text("./train.py --dataset tokens.npz --learning_rate 0.003")
    done = migrate(old("fed_rate"), "--script=train.sh")
    assert done["kind"] == "gpt2" and "--learning_rate=0.003" in words_of(done)
    assert "a schedule in its code cannot be seen" in done["notes"]


@pytest.mark.parametrize(
    ("edit", "difference"),
    [
        ("untied", "weights that ferry's model lacks: model/lm_head"),
        ("epsilon", "first at activation model/h0/ln_2"),
        slow("smoothing", "first at loss"),
        slow("betas", "beta2 is 0.9999, not 0.999"),
        slow("momentum", "its optimizer is Momentum"),
        ("clipping", "clip_by_global_norm/Minimum"),
        ("schedule", "its learning rate follows a schedule"),
        slow("frozen", "it does not train model/h0/ln_1/g"),
        slow("decay", "twice in a step"),
        slow("averages", "ExponentialMovingAverage"),
        ("padding", "model/NotEqual"),
        slow("head_dropout", "it has dropout at model/dropout"),
        slow("swag_clipping", "does not clip the gradients to a global norm of 1"),
        slow("swag_decay", "decay of bert/embeddings/LayerNorm/beta is 0.01"),
        slow("swag_schedule", "not BERT's linear warm-up and decay"),
        slow("swag_dropout", "hidden_dropout_prob is not the same in each of the 3 places"),
    ],
)
def test_an_edit_is_named_and_the_run_stays_a_graph(old, migrate, edit, difference):
    done = migrate(old(edit))
    assert (
        done["kind"] == "graph" and difference in done["difference"] and difference in done["parity_summary"]
    )
    assert done["command"].startswith("ferry graph train ./new/start ") and "assumed" not in done["notes"]
    assert not list(Path("new").glob("*.orbax"))


@pytest.mark.slow
def test_a_graph_is_held_to_tensorflow(old, migrate):
    done = migrate(old("untied"), "--dataset=tokens.npz", "--parity")
    assert done["parity"] == "passed" and "That compared your own graph" in done["parity_summary"]


def test_a_graph_goes_on_from_anywhere_without_the_old_folder(old, cli, continued):
    cli("migrate", old("untied"), "--out=new 'run' $(é)", "--dataset=tokens.npz", "--noparity")
    shutil.rmtree("run1")
    Path("elsewhere").mkdir()
    Path("new 'run' $(é)").rename("moved here")
    expected = np.load("expected.npz")
    np.save("elsewhere/batches.npy", expected["batches"])
    losses = continued("--batches", "batches.npy", script="../moved here/continue.sh", cwd="elsewhere")
    assert losses == pytest.approx(expected["losses"], abs=2e-5)


def test_without_its_graph_an_extra_weight_never_passes(old, cli, migrate):
    words = (old("untied"), "--n_head=2", "--dataset=tokens.npz")
    assert "lacks model/lm_head" in migrate(*words, "--to=trainer")["notes"]
    Path("run1/model-7.meta").unlink()
    said = cli("migrate", *words, "--out=other", status=1).stdout
    assert "FAILED" in said and "PASSED" not in said and "cannot see changes to your code" in said


def test_a_graph_that_only_samples_is_passed_over_with_a_word(old, migrate):
    done = migrate(old("sampling"), "--n_head=2")
    assert (done["kind"], done["graph"]) == ("gpt2", None) and "has no op that trains" in done["notes"]


@pytest.mark.slow
def test_a_graph_that_calls_python_is_refused_with_the_way_out(old, refusal):
    message = refusal(old("py_func"))
    assert "PyFunc" in message and "--to=trainer" in message


def test_flags_that_contradict_the_graph_and_a_damaged_graph_are_refused(old, refusal):
    old("epsilon")
    assert "has 2 attention heads, and --n_head is 4" in refusal("run1", "--n_head=4")
    assert "was built for --batch_size=2" in refusal(
        "run1", "--to=graph", "--dataset=tokens.npz", "--batch_size=8"
    )
    meta = Path("run1/model-7.meta")
    meta.write_bytes(meta.read_bytes()[:999])
    assert "model-7.meta: is damaged" in (message := refusal("run1")) and "--to=trainer" in message


def test_a_swag_run_lands_on_the_trainer_with_its_graphs_schedule_and_dropout(old, migrate):
    done = migrate(old("swag"), "--input_data=data.jsonl")
    assert (done["kind"], done["difference"], done["heads"]) == ("swag", None, 2)
    assert words_of(done) >= {
        *("--learning_rate=0.002", "--num_train_epochs=5", "--warmup_proportion=0.2"),
        *("--train_batch_size=2", "--max_seq_length=16", "--gelu=tanh"),
    }
    config = json.loads(Path("new/bert_config.json").read_text())
    assert (config["hidden_dropout_prob"], config["attention_probs_dropout_prob"]) == (0.2, 0.3)
    assert "the norm for clipping" in done["lost"][0]


def test_another_model_takes_along_the_records_that_lay_in_its_folder(old, migrate):
    done = migrate(old("swag_classifier"))
    assert (done["kind"], done["difference"]) == ("graph", None)
    assert "--data=gs://old/run1=./new/data" in words_of(done)
    assert Path("new/data/train.tf_record").read_bytes() == Path("run1/train.tf_record").read_bytes()


@pytest.mark.parametrize(
    "fork", ["fork_adam_betas", slow("fork_stock"), slow("fork_untied_head"), slow("fork_relu_lneps")]
)
def test_a_fork_of_gpt2_simples_model_goes_on_with_tensorflows_losses(graphs, migrate, continued, fork):
    shutil.copytree(graphs / fork, ".", dirs_exist_ok=True)
    done = migrate("checkpoint/run1", "--script=train.sh")
    assert done["kind"] == ("gpt2" if fork == "fork_stock" else "graph")
    shutil.rmtree("checkpoint"), shutil.rmtree("models")
    expected = json.loads(Path("expected.json").read_text())["losses"]
    # In the ReLU fork's recording, Grappler's order lets an update overwrite a weight that the backward pass
    # still needs. Without Grappler, TF gives ferry's losses.
    tolerance = 3e-4 if fork == "fork_relu_lneps" else 2e-5
    assert continued("--batches=batches.npy") == pytest.approx(expected, abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "kind"),
    [("gpt2_accumulate", ["--accumulate_gradients=2"], "gpt2"), ("bert_classifier", [], "graph")],
)
def test_another_programs_run_goes_on_with_tensorflows_losses(graphs, migrate, continued, name, flags, kind):
    shutil.copytree(graphs / name, ".", dirs_exist_ok=True)
    assert migrate("run", *flags)["kind"] == kind
    shutil.rmtree("run")
    assert continued("--batches=batches.npz") == pytest.approx(np.load("expected.npz")["loss"], abs=2e-5)
