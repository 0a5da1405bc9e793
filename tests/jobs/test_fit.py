"""The real TPU compiler on small models, and the search for lighter flags against a stand-in for it."""

import json
import os
from pathlib import Path

import pytest

from ferry.fit import compiler, search
from ferry.fit.options import build
from ferry.fit.steps import Gpt2Step, SwagStep
from ferry_core import accelerators, events
from ferry_core.accelerators import Memory
from ferry_core.errors import JobFailed
from ferry_core.gpt2.job import Job
from ferry_core.swag.job import SwagJob
from support import gpt2

GIB = 2**30
# Heads of 64 and windows of 128 are the least that the fused attention kernel takes.
SMALL_GPT2 = {"model_name": gpt2.MODEL, "n_layer": 1, "n_embd": 128, "n_head": 2, "n_ctx": 128}


def with_compiler(test):
    needs_it = pytest.mark.skipif(not compiler.is_installed(), reason="libtpu is not installed")
    return pytest.mark.servers(needs_it(test))


def step_for(**flags):
    job = build(flags)
    kind = Gpt2Step if isinstance(job.training, Job) else SwagStep
    return kind.of(job.accelerator, job.training, events.ignore)


@with_compiler
@pytest.mark.parametrize(("name", "capacity"), [("v3-8", 16 * GIB), ("v4-16", 32 * GIB)])
def test_both_training_steps_compile_for_a_tpu(workdir, reference, name, capacity):
    bert = json.loads((reference / "bert" / "uncased_L-12_H-768_A-12" / "bert_config.json").read_text())
    (workdir / "bert_config.json").write_text(json.dumps({**bert, "num_hidden_layers": 1}))
    sharded = name == "v4-16"
    steps = [
        step_for(accelerator_type=name, batch_size=8, fsdp=sharded, precision="default", **SMALL_GPT2),
        step_for(accelerator_type=name, model_name=workdir, max_seq_length=16, use_tpu=True, fsdp=sharded),
    ]
    with compiler.start(accelerators.parse(name)) as measure:
        measured = [measure(*step.request()) for step in steps]
    for memory in measured:
        assert (memory.fits, memory.devices) == (True, 8)
        assert 0 < memory.state < memory.needed
        assert 0.9 * capacity < memory.capacity <= capacity
    weights = 4 * (12 * 128 * 128 + 512 * 128 + 128 * 128)
    assert measured[0].state == pytest.approx(3 * weights / (8 if sharded else 1), rel=0.06)


@with_compiler
@pytest.mark.slow
def test_a_step_that_does_not_fit_exits_1_and_names_flags_that_were_compiled(cli):
    flags = [f"--{name}={value}" for name, value in SMALL_GPT2.items()]
    heavy = ("--batch_size=65536", "--max_cores=1", "--memory_saving_gradients", "--optimizer=sgd")
    result = json.loads(
        cli("tpu", "fit", "--accelerator_type=v2-8", "--json", *flags, *heavy, status=1).stdout
    )
    assert result["needed"] > result["capacity"] > result["attempts"][-1]["needed"]
    assert result["attempts"][-1]["compiled"]
    assert result["fits_with"]["batch_size"] * result["fits_with"]["accumulate_gradients"] == 65536


@with_compiler
def test_a_state_that_cannot_fit_needs_no_compiling(cli):
    huge = ("--n_embd=6144", "--n_head=48", "--n_layer=96")
    shown = cli("tpu", "fit", "--accelerator_type=v5e-1", *huge, status=1).stdout
    assert "Does not fit a v5litepod-1" in shown
    assert "No lighter setting fits" in shown


@pytest.mark.tf1
@pytest.mark.servers
def test_a_saved_graph_is_measured_from_its_shapes(cli, tf1, workdir):
    tf1.call("tf1_tpu_graphs.save", "dense", str(workdir), False, 8)
    for path in (*workdir.glob("model.[di]*"), workdir / "checkpoint"):
        path.unlink()
    result = json.loads(cli("tpu", "fit", "model.meta", "--accelerator_type=v2-8", "--fsdp", "--json").stdout)
    assert (result["fits"], result["devices"], result["estimated"]) == (True, 8, not compiler.is_installed())
    assert result["state"] == 2 * 3 * 4 * (128 * 128 / 8 + 128) < result["needed"]


@pytest.mark.slow
@pytest.mark.tf1
@pytest.mark.servers
def test_a_script_is_measured_at_its_first_training_call(cli, workdir):
    example = Path(__file__).parents[2] / "examples" / "tpu_loop.py"
    result = json.loads(
        cli("tpu", "fit", example, "--accelerator_type=v3-8", "--json", "--", "--tpu=a").stdout
    )
    weights = 3 * 32 + 33 * 32 + 33 * 3
    assert (result["fits"], result["devices"], result["state"]) == (
        True,
        8,
        pytest.approx(12 * weights, abs=64),
    )
    assert not list(workdir.iterdir())


@pytest.mark.slow
@pytest.mark.tf1
@pytest.mark.servers
def test_a_tpu_estimator_is_measured_without_its_weights_or_its_data(cli, workdir):
    script = Path(__file__).parents[1] / "support" / "tf1_script_tpu_system.py"
    shown = cli("tpu", "fit", script, "--accelerator_type=v3-8", "--json", "--", "terabyte", status=1).stdout
    assert json.loads(shown)["state"] == pytest.approx(4 << 38, abs=64)


def stand_in(trainer, arguments):
    """1558M on a v2-8, roughly."""
    job = arguments[1]
    devices = min(8, job.data.batch_size)
    state = (6 if job.optimizer.optimizer == "ada" else 18) * GIB // (devices if job.placement.fsdp else 1)
    row = (2 if job.optimizer.memory_saving_gradients else 20) * GIB
    return Memory(devices, 7 * GIB, state, state + row * job.data.batch_size // devices, compiled=True)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({}, "--batch_size=8 --memory_saving_gradients --fsdp"),
        ({"batch_size": 48}, "--batch_size=16 --accumulate_gradients=3 --memory_saving_gradients --fsdp"),
    ],
)
def test_the_remedy_keeps_the_arithmetic_where_it_can(workdir, given, remedy):
    step = step_for(accelerator_type="v2-8", model_name="1558M", **given)
    result = search.search(step, stand_in, events.ignore)
    assert (result.fits, result.remedy.words) == (False, remedy)
    assert not list(workdir.iterdir())


@pytest.mark.parametrize("flags", [{"batch_size": 64}, {"train_batch_size": 96, "shards": 16}])
def test_the_search_ends_and_names_nothing_when_nothing_fits(workdir, flags):
    never = Memory(8, 7 * GIB, 3 * GIB, 8 * GIB, compiled=False)
    result = search.search(step_for(accelerator_type="v2-8", **flags), lambda *_: never, events.ignore)
    assert result.remedy is None
    assert result.attempts[-1].flags["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ({"dtype": "bfloat16"}, Job),
        ({"config": "openwebtext"}, Job),
        ({"model_name": "albert-gpt2"}, Job),
        ({"trainer": "swag"}, SwagJob),
        ({"bert_large": True}, SwagJob),
        ({"model_name": "uncased_L-12_H-768_A-12"}, SwagJob),
    ],
)
def test_the_flags_say_which_trainer_is_meant(flags, kind):
    assert isinstance(build({"accelerator_type": "v3-8", **flags}).training, kind)


def test_the_step_is_the_one_that_training_would_take(workdir):
    assert step_for(accelerator_type="v3-8", model_name="345M").job.optimizer.memory_saving_gradients
    assert step_for(accelerator_type="v3-32").job.data.batch_size == 32
    assert step_for(accelerator_type="v3-8", model_name="774M", run_name="gs://runs/a").hparams.n_layer == 36
    old = gpt2.RECORDED / "checkpoint" / "run1"
    assert step_for(accelerator_type="v3-8", restore_from=old, model_name=gpt2.MODEL).hparams == gpt2.HPARAMS


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "--accelerator_type is required"),
        (["--accelerator_type=v3-24"], "no grid of chips"),
        (["--accelerator_type=v3-8", "--backend=tf1"], "only JAX's step"),
        (["--accelerator_type=v3-8", "--sample_ctx=2000"], "n_ctx, 1024"),
        (["--accelerator_type=v3-8", "--max_seq_length=513"], "the model's 512"),
        (["--accelerator_type=v3-8", "--bert_large", "--noise=0.1"], "no flag --noise"),
        (["--accelerator_type=v3-8", "nowhere"], "there is no such run"),
    ],
)
def test_what_cannot_be_compiled_is_refused(cli, monkeypatch, words, message):
    monkeypatch.setattr(compiler, "is_installed", lambda: False)
    assert message in cli("tpu", "fit", *words, status=2).stderr


def test_the_compiler_is_told_everything_it_would_ask_the_cloud(monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "the-pods-own")
    monkeypatch.setenv("TPU_TOPOLOGY", "4x4")
    told = compiler.environment(accelerators.parse("v4-16"))
    assert (told["TPU_SKIP_MDS_QUERY"], told["TPU_WORKER_HOSTNAMES"]) == ("1", "localhost")
    assert "TPU_TOPOLOGY" not in told


@pytest.mark.servers
def test_the_compiler_has_its_own_network_and_its_crash_is_a_message(workdir, monkeypatch):
    (workdir / "libtpu.py").touch()
    (workdir / "jax.py").write_text("import os, sys; sys.exit('in ' + os.readlink('/proc/self/ns/net'))")
    monkeypatch.syspath_prepend(workdir)
    monkeypatch.setenv("PYTHONPATH", str(workdir))
    with pytest.raises(JobFailed, match=r"status 1:\nin net:") as crash:
        search.fit(build({"accelerator_type": "v3-8"}), events.ignore)
    assert os.readlink("/proc/self/ns/net") not in str(crash.value)
