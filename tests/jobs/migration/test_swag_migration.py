import re
import shlex
import shutil
import types
from pathlib import Path

import pytest

from ferry.parity import swag as parity_swag
from ferry.runs.recording import read_metrics
from ferry_convert import open_checkpoint, write_checkpoint

STOCK = "uncased_L-12_H-768_A-12"
SCRIPT = """\
python bert/run_bert.py --input_data=data.jsonl --output_dir=gs://old/output_dir --max_seq_length=40 \\
  --do_train=True --train_batch_size=4 --num_train_epochs=3 --learning_rate=1e-3 \\
  --use_tpu=True --tpu_name=$(hostname) --num_tpu_cores=2"""


@pytest.fixture(autouse=True)
def project(workdir, reference):
    for name in ("output_dir", STOCK):
        shutil.copytree(reference / "bert" / name, name)
    shutil.copy(reference / "bert/data.jsonl", ".")
    Path("train.sh").write_text(SCRIPT)


@pytest.mark.tf1
def test_parity_starts_from_the_new_runs_step_with_the_tpus_shards(migrate, monkeypatch):
    def check(report, on_event, **flags):
        plan, start, _ = parity_swag.prepare(flags, on_event)
        found = f"{start.checkpoint}, {plan.job.shards} shards"
        return types.SimpleNamespace(passed=True, summary=lambda: found)

    monkeypatch.setattr(parity_swag, "check_swag", check)
    done = migrate("output_dir", "--script=train.sh", "--parity")
    assert done["parity"] == "passed" and "new/model.ckpt-20.orbax, 2 shards" in done["parity_summary"]


def test_the_printed_command_goes_on_with_the_old_state_and_schedule(migrate, cli):
    done = migrate("output_dir", "--script=train.sh")
    assert (done["kind"], done["step"]) == ("swag", 20)
    assert done["heads_from"] == f"{STOCK}/bert_config.json"
    old, new = open_checkpoint("output_dir"), open_checkpoint("new")
    assert old.keys() == new.keys() and all((old[name] == new[name]).all() for name in old)

    shutil.rmtree("output_dir"), shutil.rmtree(STOCK)
    words = shlex.split(done["command"])[1:]
    assert "--shards=2" in words and not re.search("_tpu|tpu_|gs://", done["command"])
    cli(*words)
    first = read_metrics(Path("new"))[0]
    assert (first["step"], first["learning_rate"]) == (21, pytest.approx(1e-3 * (1 - 20 / 30)))
    assert len(Path("new/valaccs.csv").read_text().splitlines()) == 1 + 3

    for checkpoint in Path("new").glob("model.ckpt-*"):
        shutil.rmtree(checkpoint)
    assert "holds no checkpoint" in cli(*words, status=2).stderr


@pytest.mark.tf1
def test_without_its_questions_a_run_is_converted_and_parity_waits(migrate):
    Path("data.jsonl").unlink()
    done = migrate("output_dir", "--script=train.sh", "--parity")
    assert done["parity"] == "not run" and "data.jsonl" in done["parity_summary"]
    assert open_checkpoint("new")["global_step"] == 20


def test_adams_state_is_said_to_be_lost_where_only_weights_were_kept(migrate):
    old = open_checkpoint("output_dir")
    write_checkpoint("bare/model.ckpt-20", old.only(name for name in old if "adam_" not in name), "tf1")
    done = migrate("bare", "--script=train.sh")
    assert done["lost"][0].startswith("Adam's state") and "it trains the run output_dir" in done["notes"]
    assert not open_checkpoint("new")["output_weights/adam_v"].any()


def test_what_is_not_a_swag_run_of_a_known_size_is_refused(refusal):
    old = open_checkpoint("output_dir")
    write_checkpoint("headless/model.ckpt", old.only(name for name in old if name.startswith("bert/")), "tf1")
    assert "is a BERT without SWAG's head" in refusal("headless", "--script=train.sh")
    assert "past its 48 positions" in refusal("output_dir", "--script=train.sh", "--max_seq_length=400")
    shutil.rmtree(STOCK)
    assert "number of attention heads" in refusal("output_dir", "--script=train.sh")
