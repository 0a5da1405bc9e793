import io
import re
import sys

import numpy as np
import pytest

from ferry.gpt2 import start
from ferry.gpt2.sample import sample_gpt2
from ferry_core.errors import UserError
from ferry_tokenize.bpe import Bpe
from support import gpt2

BPE = Bpe.load(gpt2.MODEL)
SAMPLE = ("gpt2", "sample", "--model_name", gpt2.MODEL)


def samples(stdout):
    return [text[:-1] for text in re.split(r"={40} SAMPLE \d+ ={40}\n", stdout)[1:]]


def sample(**flags):
    return sample_gpt2(model_name=gpt2.MODEL, **flags)


@pytest.fixture
def recorded():
    """A prompt that is whole text, and the original sampler's greedy continuation of it."""
    rows = np.load(gpt2.RECORDED / "logits.npz")["greedy"].tolist()
    row = next(row for row in rows if BPE.encode(BPE.decode(row[:6])) == row[:6])
    return BPE.decode(row[:6]), BPE.decode(row[6:])


@pytest.fixture
def calls(monkeypatch):
    """Stands in for the model, and records how far each batch was generated."""
    made = []

    class Counting:
        def generate(self, prompts, length, sampling, seed):
            made.append({"rows": len(prompts), "length": length, "sampling": sampling, "taken": 0})
            for step in range(length):
                made[-1]["taken"] += 1
                yield np.array([BPE.encode(str((row + step) % 10))[0] for row in range(len(prompts))])

    monkeypatch.setattr("ferry.gpt2.sample.Sampler._member", Counting())
    return made


def test_greedy_text_is_the_original_samplers(cli, backend_name, recorded):
    prompt, rest = recorded
    flags = (f"--backend={backend_name}", "--top_k=1", "--length=26", "--nsamples=2")
    assert samples(cli(*SAMPLE, f"--prompt={prompt}", *flags).stdout) == [prompt + rest] * 2


def test_a_seed_gives_the_same_samples_and_no_two_batches_alike(cli):
    shown = cli(*SAMPLE, "--nsamples=3", "--batch-size=2")
    seed = int(re.search(r"--seed=(\d+)", shown.stderr)[1])
    again = sample(nsamples=3, batch_size=2, seed=seed)
    assert again == samples(shown.stdout)
    assert len({*again, *sample(nsamples=3, batch_size=2, seed=seed + 1)}) == 6


def test_each_row_is_truncated_by_itself_and_generation_stops_with_the_last(calls):
    assert sample(nsamples=3, batch_size=3, truncate="45") == ["0123", "123", "23"]
    assert calls[0]["taken"] == 6


@pytest.mark.parametrize(("prompt", "length"), [("", 32), ("1", 16), ("\x01" * 30, 3)])
def test_the_default_length_is_the_old_scripts_or_what_fits(calls, prompt, length):
    sample(prompt=prompt)
    assert calls[0]["length"] == length


def test_openais_top_p_of_one_leaves_top_k_in_force(calls):
    sample(top_k=40, top_p=1)
    assert (calls[0]["sampling"].top_k, calls[0]["sampling"].top_p) == (40, 0)


def test_models_dir_is_where_the_name_is_looked_up(calls):
    assert sample_gpt2(model_name="tiny", models_dir=gpt2.MODEL.parent, length=3) == ["012"]


def test_interactive_mode_answers_each_line_and_outlives_a_bad_one(cli, calls, monkeypatch):
    typed = "\ufeffé\r\n\r\n" + "\x01" * 40 + "\nlast"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode()), "ascii"))
    shown = cli(*SAMPLE, "--interactive", "--length=3", status=2)
    assert samples(shown.stdout) == ["012\n" + "=" * 80] * 2
    assert "the prompt is 40 tokens" in shown.stderr


def test_endless_samples_stream_until_the_reader_leaves(spawn):
    process = spawn(*SAMPLE, "--nsamples=0", env={"LC_ALL": "C"}, encoding="utf-8")
    assert any("SAMPLE 3" in line for line in process.stdout)
    process.stdout.close()
    assert "Traceback" not in process.stderr.read()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"length": 33}, "use --length=32 or less"),
        ({"length": 32, "prompt": "\x01\x01"}, "after a prompt of 2 tokens"),
        ({"nsamples": 0}, "never return"),
        ({"interactive": True, "prompt": "a"}, "leave out --prompt"),
        ({"models_dir": "nowhere", "model_name": "tiny"}, "no such model"),
        ({"backend": "tf1", "platform": "tpu"}, "use --backend=jax"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_loaded(monkeypatch, flags, message):
    monkeypatch.delattr(start, "loaded")
    with pytest.raises(UserError, match=message):
        sample_gpt2(**{"model_name": gpt2.MODEL, **flags})


@pytest.mark.parametrize("extreme", [{"temperature": 1e-45}, {"top_p": 1e-45}])
def test_a_setting_that_float32_cannot_hold_is_greedy(extreme):
    flags = {"model_name": gpt2.MODEL, "length": 6}
    assert sample_gpt2(**flags, **extreme) == sample_gpt2(**flags, temperature=0)
