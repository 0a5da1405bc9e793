"""`--targets`, on real servers from `ferry swarm worker`."""

import contextlib
import dataclasses
import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ferry import backends
from ferry.backends import tf1_runtime
from ferry.gpt2.presets import build_job
from ferry.runs.recording import read_metrics
from ferry_convert import open_checkpoint, write_checkpoint
from ferry_core import checkpoints
from support import gpt2, swarm

pytestmark = [pytest.mark.tf1, pytest.mark.servers]

OLD_COMMANDS = [
    "--dataset ./data.txt.npz --run_name small --optimizer adam --model_name 117M --batch_size 28 "
    "--learning_rate 0.000055 --only_train_transformer_layers --dtype float32 --device 0 --skip_cores 1 "
    "--max_cores 7 --colocate_gradients --memory_saving_gradients --allow_soft_placement --init_tpu",
    "--dataset ./data.txt.npz --run_name xl --optimizer adam --model_name 1558M --batch_size 6 "
    "--learning_rate 0.000055 --only_train_transformer_layers --dtype float32 --device 1 --skip_cores 4 "
    "--max_cores 3 --colocate_gradients --memory_saving_gradients --allow_soft_placement --init_tpu",
]
SQUAT = """
import sys, tensorflow as tf
with tf.Session(sys.argv[1]) as session:
    session.run(tf.Variable(tf.zeros([3]), name="core0000/model/wte", use_resource=True).initializer)
"""
RUN = Path("checkpoint/run1")


class Worker:
    """A server to which `hidden`, where the tests keep their runs, is an empty folder."""

    def __init__(self, hidden):
        self._hidden, self.port = hidden, 0
        self.start()

    def start(self):
        serve = [sys.executable, "-m", "ferry_launch", "swarm", "worker", f"--port={self.port}"]
        script = f'mount -t tmpfs none {shlex.quote(str(self._hidden))} && exec {shlex.join(serve)} "$0"'
        command = ["unshare", "--mount", "sh", "-c", script, "--allow_anyone_to_run_code"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd="/")

    def await_target(self):
        self.target = self.process.stdout.readline().strip()
        self.port = int(self.target.rpartition(":")[2])

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        started = [Worker(tmp_path_factory.getbasetemp()) for _ in range(2)]
        for worker in started:
            stack.callback(worker.kill)
        for worker in started:
            worker.await_target()
        yield started


@pytest.mark.parametrize(
    "command, cores", [(OLD_COMMANDS[0], "1234567"), (OLD_COMMANDS[1], "456")], ids=["117M", "1558M"]
)
@pytest.mark.slow
def test_the_originals_command_lines_run(workers, cli, workdir, command, cores):
    words = command.split()
    model = workdir / "models" / words[words.index("--model_name") + 1]
    shutil.copytree(gpt2.MODEL, model, ignore=shutil.ignore_patterns("model.ckpt*"))
    one_block = dataclasses.replace(gpt2.HPARAMS, n_layer=1)  # a graph for seven cores is slow to build
    first = open_checkpoint(gpt2.MODEL)
    write_checkpoint(model / "model.ckpt", {name: first[name] for name in one_block.weight_shapes()}, "tf1")
    (model / "hparams.json").write_text(json.dumps(dataclasses.asdict(one_block)))
    shutil.copy(gpt2.DATASET, "data.txt.npz")
    result = cli("gpt2", "train", "--targets", ",".join(each.target for each in workers), *words, "--steps=6")
    assert result.stderr.count(f"trains on {', '.join(f'CPU:{core}' for core in cores)} of") == 2
    (run,) = (workdir / "checkpoint").iterdir()
    assert {line["member"] for line in read_metrics(run)} == {worker.target for worker in workers}
    last = open_checkpoint(run)
    assert (first["model/wte"] == last["model/wte"]).all()
    assert (first["model/ln_f/g"] != last["model/ln_f/g"]).all()


def test_a_name_is_looked_up_for_each_connection_and_its_suffix_chooses_the_core(workers):
    job = build_job({"targets": "tpeu0::5", "tpu_zone": "z", "gcp_project": "p", "sample_every": 0})
    with backends.start("tf1") as backend:
        look_up = swarm.in_child(backend, "connect_by_name")
        refusal, cores = backend.call(look_up, job, gpt2.HPARAMS, workers[0].port)
    assert "cannot find the TPU tpeu0" in refusal and cores == f"CPU:5 of {workers[0].target}"


def test_too_few_cores_and_a_closed_port_are_refused(workers, cli, workdir):
    result = cli(*gpt2.TRAIN, f"--targets={workers[0].target}::8", status=2)
    assert "--skip_cores 8 leaves none of its 8 CPU cores" in result.stderr and not list(workdir.iterdir())
    result = cli(*gpt2.TRAIN, "--targets=127.0.0.1:1", "--member_timeout=0.5", status=1)
    assert result.stderr.splitlines()[-1].startswith("ferry: grpc://127.0.0.1:1: no TF 1.15 server answers")


def has_saved(step):
    return any(each.step >= step for each in checkpoints.stored(RUN))


@pytest.mark.slow
def test_a_run_outlives_its_targets_and_its_coordinator(workers, spawn, cli):
    first, second = workers
    train = (*gpt2.TRAIN, "--optimizer=adam", "--sample_every=0", "--member_timeout=10", "--steps=1000000")
    process = spawn(*train, f"--targets={first.target}")
    swarm.trains_on(process)

    assert "Adding" in cli("swarm", "control", "run1", "add", second.target.removeprefix("grpc://")).stdout
    swarm.until(lambda: swarm.states() == ["training", "training"], process)
    first.process.send_signal(signal.SIGSTOP)
    swarm.until(lambda: swarm.states() == ["lost", "training"], process)
    swarm.trains_on(process)
    assert f"{first.target}  lost" in cli("swarm", "status", "run1").stdout

    step = swarm.status()["step"]
    second.kill()
    swarm.until(lambda: has_saved(step), process)
    swarm.until(lambda: swarm.states() == ["lost", "lost"], process)
    first.process.send_signal(signal.SIGCONT)
    swarm.until(lambda: swarm.states() == ["training", "lost"], process)
    swarm.trains_on(process)

    cli("swarm", "control", "run1", "remove", first.target, second.target)
    second.start()
    second.await_target()
    subprocess.run([tf1_runtime.ensure(), "-I", "-c", SQUAT, second.target], check=True, capture_output=True)
    cli("swarm", "control", "run1", "add", second.target)
    cli("swarm", "control", "run1", "learning_rate", "3e-5")
    swarm.until(lambda: swarm.states() == ["training"], process)
    swarm.trains_on(process)
    step = swarm.status()["step"]
    Path("commands/save").rmdir()
    swarm.until(lambda: has_saved(step), process)

    children = swarm.descendants(process)
    process.kill()
    process.wait()
    swarm.until(lambda: not swarm.living(children))
    assert not json.loads(cli("swarm", "status", "run1", "--json").stdout)["running"]
    assert "not running" in cli("swarm", "control", "run1", "save", status=2).stderr

    step = checkpoints.stored(RUN)[-1].step
    process = spawn(*train, f"--targets={second.target}")
    swarm.until(lambda: swarm.status()["running"] and swarm.status()["step"] > step, process)
    cli("swarm", "control", "run1", "quit")
    assert process.wait(swarm.PATIENCE) == 0 and f"step {step}" in process.stderr.read()
    lines = read_metrics(RUN)
    assert [line["step"] for line in lines] == list(range(1, checkpoints.stored(RUN)[-1].step + 1))
    assert lines[-1]["learning_rate"] == pytest.approx(3e-5)
    assert sum(line["loss"] for line in lines[-20:]) < sum(line["loss"] for line in lines[:20])
