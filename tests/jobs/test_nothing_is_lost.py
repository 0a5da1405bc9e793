"""A run among other programs' files, under an odd name, with damaged files or with changed inputs."""

import json
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import ferry
from ferry.runs.recording import read_metrics
from ferry_convert import open_checkpoint, write_checkpoint
from ferry_core import checkpoints, events, options
from support import gpt2, swag

RUN = Path("checkpoint/run1")
TRAIN = (*gpt2.TRAIN, "--sample_every=0")
SWAG = ("swag", "run", *options.to_words(swag.TRAINING))
ODD_NAME = "run[1] *?\\x"


def contents(folder, pattern):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern)}


def steps(folder):
    return [each.step for each in checkpoints.stored(Path(folder))]


def zero_some_bytes(checkpoint):
    parts = checkpoint.rglob("*") if checkpoint.is_dir() else checkpoint.parent.glob(f"{checkpoint.name}.*")
    largest = max((part for part in parts if part.is_file()), key=lambda part: part.stat().st_size)
    data = bytearray(largest.read_bytes())
    middle = len(data) // 2 + re.search(rb"[^\0]{8}", data[len(data) // 2 :]).start()
    data[middle : middle + 64] = bytes(64)
    largest.write_bytes(data)


def estimator_saves(folder, *numbers):
    """The recorded SWAG run's last save, as if an Estimator had left it at these steps."""
    tensors = dict(open_checkpoint(swag.RECORDED / "output_dir"))
    for step in numbers:
        write_checkpoint(Path(folder, f"model.ckpt-{step}"), tensors | {"global_step": np.int64(step)}, "tf1")
        Path(folder, f"model.ckpt-{step}.meta").write_text("a graph")
    listed = "".join(f'all_model_checkpoint_paths: "model.ckpt-{step}"\n' for step in numbers)
    Path(folder, "checkpoint").write_text(f'model_checkpoint_path: "model.ckpt-{numbers[-1]}"\n{listed}')


def test_swag_goes_on_in_an_estimators_folder_of_any_name_and_prunes_only_its_own(cli, backend_name):
    estimator_saves(ODD_NAME, 0, 2, 4, 6, 8, 10, 12)
    theirs = contents(ODD_NAME, "model.ckpt-*")
    cli(*SWAG, f"--output_dir={ODD_NAME}", f"--backend={backend_name}", "--save_every=1", "--predict_val")
    assert theirs.items() <= contents(ODD_NAME, "model.ckpt-*[0-9].[dim]*").items()
    assert steps(ODD_NAME) == [0, 2, 4, 6, 8, 10, 12, 16, 17, 18, 19, 20]

    shutil.copytree(ODD_NAME, "plain")
    cli(
        "swag", "run", *options.to_words(swag.SCORING), "--output_dir=plain", "--predict_val", "--backend=jax"
    )
    np.testing.assert_allclose(
        np.load(f"{ODD_NAME}/val-probs.npy"), np.load("plain/val-probs.npy"), atol=1e-4
    )


def test_gpt2_goes_on_in_an_estimators_folder_of_any_name_and_prunes_only_its_own(cli, backend_name):
    folder = Path("checkpoint", ODD_NAME)
    for step in (300, 600):
        write_checkpoint(folder / f"model.ckpt-{step}", open_checkpoint(gpt2.MODEL), "tf1")
    theirs = contents(folder, "model.ckpt-*")
    flags = (
        *TRAIN,
        f"--run_name={ODD_NAME}",
        f"--backend={backend_name}",
        "--save_every=1",
        "--max_to_keep=1",
    )
    cli(*flags, "--steps=602")
    cli(*flags, "--steps=603")
    assert contents(folder, "model.ckpt-[36]00.*") == theirs
    assert steps(folder) == [300, 600, 603]
    assert [line["step"] for line in read_metrics(folder)] == [601, 602, 603]
    cli(*TRAIN, "--steps=3")
    np.testing.assert_allclose(gpt2.losses(folder), gpt2.losses(RUN), atol=2e-5, rtol=0)


def test_a_run_without_a_ledger_prunes_the_saves_that_prove_to_be_ferrys(cli):
    write_checkpoint(RUN / "model.ckpt-1", open_checkpoint(gpt2.MODEL), "tf1")
    cli(*TRAIN, "--steps=3", "--save_every=1")
    write_checkpoint(RUN / "model.ckpt-2", open_checkpoint(RUN / "model.ckpt-2.orbax"), "tf1")
    for newer in (RUN / "saves.json", RUN / "inputs.json"):
        newer.unlink()
    shutil.rmtree(RUN / "model.ckpt-3.orbax/checksums")
    assert "WARNING" not in cli(*TRAIN, "--steps=4", "--max_to_keep=1").stderr
    assert steps(RUN) == [1, 4]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("stem", ["model", "model.ckpt"])
def test_a_folder_stands_for_the_save_that_its_checkpoint_file_names(workdir, ending, stem):
    for step in (1, 2, 3):
        write_checkpoint(workdir / f"{stem}-{step}", {"w": np.full(1, step)}, "tf1")
    lines = [f'model_checkpoint_path: "/old/{stem}-2"', f'all_model_checkpoint_paths: "/old/{stem}-3"', ""]
    Path("checkpoint").write_bytes(ending.join(lines).encode("utf-16" if ending == "\r\n" else "utf-8"))
    assert open_checkpoint(workdir)["w"] == 2


def test_training_is_refused_where_it_would_run_into_a_later_save(cli):
    estimator_saves("out", 12, 4)
    assert "names step 4, and training would run into" in cli(*SWAG, "--output_dir=out", status=2).stderr


@pytest.mark.parametrize("start", ["--restore_from=fresh", "--fresh_model", f"--restore_from={gpt2.MODEL}"])
def test_another_start_is_refused_in_an_old_trainers_folder(cli, start):
    shutil.copytree(gpt2.RECORDED / "checkpoint", "checkpoint")
    before = contents(RUN, "[!.]*")
    assert "already holds a run in model-437.hdf5" in cli(*TRAIN, start, "--steps=1", status=2).stderr
    assert contents(RUN, "[!.]*") == before


@pytest.mark.parametrize("format", ["orbax", "tf1"])
def test_a_damaged_save_is_named_with_the_flag_that_goes_on_from_the_last_whole_one(cli, format):
    cli(*TRAIN, "--steps=6", "--save_every=2")
    unbroken, newest = gpt2.losses(RUN), RUN / "model.ckpt-6.orbax"
    if format == "tf1":
        write_checkpoint(RUN / "model.ckpt-6", open_checkpoint(newest), "tf1")
        shutil.rmtree(newest)
        newest = RUN / "model.ckpt-6"
        checkpoints.record(RUN, [each.path for each in checkpoints.stored(RUN)])
    zero_some_bytes(newest)
    zero_some_bytes(RUN / "model.ckpt-4.orbax")
    cli("inspect", RUN, status=1)
    message = cli(*TRAIN, "--steps=7", status=2).stderr.splitlines()[-1]
    assert message.startswith(f"ferry: {newest}: ") and "damaged" in message and "from step 2" in message
    assert gpt2.losses(RUN) == unbroken

    cli(*TRAIN, "--steps=6", shlex.split(message.partition("command with ")[2])[0])
    assert gpt2.losses(RUN) == unbroken
    assert steps(RUN) == [2, 4, 6] and len(list(RUN.glob("model.ckpt-[46].damaged-*"))) == 2


def test_swag_resumes_past_a_damaged_save_and_logs_and_says_that_its_questions_changed(cli):
    data = Path(shutil.copy(swag.TRAINING["input_data"], "data.jsonl"))
    flags = (*SWAG, "--output_dir=out", "--input_data=data.jsonl")
    cli(*flags)
    zero_some_bytes(Path("out/model.ckpt-20.orbax"))
    for log in ("valaccs.csv", "metrics.jsonl"):
        with open(f"out/{log}", "ab") as file:
            file.write(b"\0\xff,1\n")
    data.write_text(data.read_text().replace('"gt": "', '"gt": "the '))
    flag = "--init_checkpoint=out/model.ckpt-10.orbax"
    assert cli(*flags, status=2).stderr.endswith(f" {flag}\n")
    said = cli(*flags, flag).stderr
    assert "contents of the train set have changed" in said and said.count("damaged lines") == 2
    assert len(gpt2.losses("out")) == 20 and len(Path("out/valaccs.csv").read_text().splitlines()) == 3


def test_damaged_records_do_not_block_a_resume_or_cost_the_best_save(cli):
    flags = (*TRAIN, "--val_every=1", "--val_batch_count=1", "--keep_best")
    cli(*flags, "--steps=1")
    (RUN / "best/best.json").write_text("")
    sound = (RUN / "metrics.jsonl").read_bytes()
    (RUN / "metrics.jsonl").write_bytes(b'\0\0\0\n[1]\n{"loss": 1}\n{"step": "x"}\n\xff\n' + sound)
    (RUN / "inputs.json").write_text("[")
    said = cli(*flags, "--steps=2", "--learning_rate=10").stderr
    assert "best.json is damaged" in said and "metrics.jsonl.damaged-1 keeps them" in said
    assert len(gpt2.losses(RUN)) == 2 and steps(RUN / "best") == [1]

    job = json.loads((RUN / "job.json").read_text())
    for odd in ({"flags": []}, {"backend": "torch"}, {"origin": 1}, {"kind": None}):
        (RUN / "job.json").write_text(json.dumps(job | odd))
        assert "job.json: is damaged" in cli(*flags, "--steps=3", status=2).stderr
    (RUN / "job.json").unlink()  # as the hint says
    assert "Resuming" in cli(*flags, "--steps=3").stderr


@pytest.mark.parametrize("name", ["data.bin", "data.npz"])
def test_a_resume_says_that_the_datasets_contents_or_the_model_changed(cli, name):
    tokens = np.load(gpt2.DATASET)["arr_0"].astype(np.uint16)
    save = (lambda ids: ids.tofile(name)) if name == "data.bin" else (lambda ids: np.savez(name, ids))
    flags = (*TRAIN, f"--dataset={name}")
    save(tokens)
    cli(*flags, "--steps=1")
    save(tokens)
    assert "WARNING" not in cli(*flags, "--steps=2").stderr
    save(tokens[::-1])
    said = cli(*flags, "--steps=3", f"--model_name={shutil.copytree(gpt2.MODEL, 'other')}").stderr
    assert "contents of --dataset have changed" in said and "--model_name changed to other" in said


def test_a_dataset_that_is_rewritten_in_place_ends_the_run_with_a_save_and_one_that_is_replaced_does_not(
    workdir,
):
    text = gpt2.RECORDED / "text"
    ferry.tokenize(text / "a.txt", "data.bin", model_name=gpt2.MODEL)
    flags = {"model_name": gpt2.MODEL, "dataset": "data.bin", "sample_every": 0}

    def at_steps(**actions):
        return lambda event: isinstance(event, events.Step) and actions.get(f"_{event.step}", str)()

    def replace():
        ferry.tokenize(text / "a.txt", "data.bin", model_name=gpt2.MODEL, by_line=True)

    ferry.train_gpt2(**flags, steps=6, on_event=at_steps(_1=lambda: os.utime("data.bin"), _3=replace))
    with pytest.raises(ferry.JobFailed, match=r"data\.bin: was rewritten"):
        ferry.train_gpt2(**flags, steps=20, on_event=at_steps(_7=lambda: os.truncate("data.bin", 0)))
    assert steps(RUN) == [6, 8] and len(gpt2.losses(RUN)) == 8


def test_a_hang_up_saves_though_nobody_reads_the_output(spawn, backend_name):
    running = spawn(*TRAIN, f"--backend={backend_name}", "--steps=1000000")
    gpt2.wait_until(lambda: gpt2.losses(RUN), running)
    running.stderr.close()
    for number in (signal.SIGHUP, signal.SIGINT):  # the second as a wrapper would echo it
        running.send_signal(number)
    assert running.wait() == 1
    assert steps(RUN) == [len(gpt2.losses(RUN))]


def test_predictions_keep_a_files_own_ids_as_text(cli):
    ids = ["q-17", "007", "3.0", "a,b", "=1+1", "-4"]
    row = {"ctx": "a man", "endings": ["runs", "sits", "eats", "naps"]}
    Path("test.jsonl").write_text("".join(json.dumps(row | {"id": each}) + "\n" for each in ids))
    flags = ("swag", "run", *options.to_words(swag.SCORING), "--predict_test", "--output_dir=out")
    cli(*flags, "--input_data=test.jsonl")
    lines = Path("out/test-predictions.csv").read_text().splitlines()
    assert [line.rpartition(",")[0] for line in lines] == ["id", "q-17", "007", "3", '"a,b"', "'=1+1", "-4"]
    assert "both the input" in cli(*flags, "--input_data=out/test-predictions.csv", status=2).stderr


@pytest.mark.parametrize(
    "words",
    [
        ("tokenize", "sh/*.npz", "sh/a.npz"),
        ("tokenize", "sh", "sh/a.npz"),
        ("tokenize", "sh/a.npz,text/a.txt", "sh/a.npz"),
        ("tokenize", "sh/*", "sh/train.npz", "--val_fraction=0.5"),
        ("tokenize", "text", "text/theirs.npz"),
        ("decode", "ids/*.txt", "ids/a.txt"),
        ("decode", "sh/a.npz", "tiny/vocab.bpe"),
    ],
    ids=" ".join,
)
def test_no_command_writes_over_an_input(cli, workdir, words):
    shutil.copytree(gpt2.MODEL, "tiny")
    shutil.copytree(gpt2.RECORDED / "text", "text")
    for name in ("a", "b", "val"):
        ferry.tokenize("text/a.txt", f"sh/{name}.npz", model_name="tiny")
    np.savez("text/theirs.npz", np.arange(9))
    Path("ids").mkdir()
    for name in "ab":
        Path(f"ids/{name}.txt").write_text("1 2 3")
    before = {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}
    assert "both the input and the output" in cli(*words, "--model_name=tiny", status=2).stderr
    assert before == {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}
