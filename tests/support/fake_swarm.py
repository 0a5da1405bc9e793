"""The real coordinator over members that only add to their weights, and that fail on request. Runs on 3.7."""

import contextlib
import os
import threading
import time
from types import SimpleNamespace

import numpy as np

from ferry_core import events, options
from ferry_core.gpt2.hparams import OPTIMIZER_STEP, Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import Outcome, Scores, optimizer_shapes
from ferry_core.gpt2.plan import Cursor, Plan, Start, random_weight
from ferry_core.gpt2.swarm.commands import ControlFolder
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm
from ferry_core.gpt2.swarm.fleet import Hosted, MemberLost, Workers

HPARAMS = Hparams(n_vocab=320, n_ctx=8, n_embd=32, n_head=2, n_layer=1)  # three slices
WEIGHT, SLOT = "model/h0/mlp/c_fc/w", "model/h0/mlp/c_fc/w/Adam"
FIRST = {name: random_weight(name, shape, 0) for name, shape in HPARAMS.weight_shapes().items()}


def plan(folder, hparams=HPARAMS, start=None, **flags):
    data = folder / "tokens.bin"
    (folder / "run").mkdir(exist_ok=True)
    (np.arange(4000) % 300 + 1).astype("<u2").tofile(str(data))
    job = options.build(Job, {"optimizer": "adam", "sample_every": 0, "val_batch_count": 1, **flags})
    return Plan(job, hparams, start or Start(), folder / "run", (data,), (data,))


class Checkpoint(dict):
    @property
    def shapes(self):
        return {name: value.shape for name, value in self.items()}


class Member:
    """Each step of member i adds `stride * (i + 1)` to every weight, and 1 to every slot."""

    backend = "jax"

    def __init__(self, plan, stride=1.0, seconds=0.0):
        self._plan, self._stride, self._seconds = plan, stride, seconds
        self.state, self.infos, self.writes = {}, [], 0
        self.is_dead, self.awake = False, threading.Event()
        self.awake.set()

    def _answer(self):
        self.awake.wait()
        if self.is_dead:
            raise MemberLost("it was killed")

    def describe(self):
        return "no cores"

    def open_checkpoint(self, path):
        with np.load(str(path)) as stored:
            return Checkpoint(stored)

    def read(self, names):
        self._answer()
        return {name: np.array(self.state[name]) for name in names}

    def write(self, tensors):
        self._answer()
        self.writes += 1
        self.state.update({name: np.array(value) for name, value in tensors.items()})

    def reset_optimizer(self):
        shapes = optimizer_shapes(self._plan.job, self._plan.hparams)
        self.state.update({name: np.zeros(shape, np.float32) for name, shape in shapes.items()})

    def is_finite(self):
        return all(np.isfinite(value).all() for value in self.state.values())

    def step(self, batch, info):
        time.sleep(self._seconds)
        self._answer()
        self.infos.append(info)
        loss, weights = float(self.state[WEIGHT].mean()), self._plan.hparams.weight_shapes()
        for name, value in self.state.items():
            value += np.float32(self._stride * (info.member + 1)) if name in weights else 1
        return Outcome(loss, self._plan.job.schedule.learning_rate * info.rate_scale)

    def score(self, tokens, positions=None):
        self._answer()
        return Scores(np.full(1, self.state[OPTIMIZER_STEP]), np.zeros(1))

    def generate(self, prompts, length, sampling, seed):
        for _ in range(length):
            self._answer()
            yield prompts[:, 0]


class Fleet(Workers):
    backend = "jax"

    def __init__(self, plan, count, is_local=False, **member):
        super().__init__(count)
        self.is_local, self._make = is_local, lambda: Member(plan, **{"seconds": 0.01, **member})
        self.members, self.down = {}, set()
        self.open_checkpoint = self._make().open_checkpoint

    def connect(self, name):
        if name in self.down:
            raise MemberLost("nobody answers")
        self.members[name] = self._make()
        return Hosted(self.members[name])

    def kill(self, *names):
        self.down.update(names)
        for name in names:
            self.members[name].is_dead = True

    def write_checkpoint(self, path, names, parts):
        tensors = {name: value for part in parts for name, value in part.items()}
        assert list(tensors) == list(names)
        with path.open("wb") as file:
            np.savez(file, **tensors)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


class Run(SimpleNamespace):
    def of(self, kind):
        return [event for event in list(self.events) if isinstance(event, kind)]

    def said(self, words):
        return any(words in note.text for note in self.of(events.Note))

    def states(self):
        return [member["state"] for member in self.group.status()["members"]]

    def steps_on(self, count=5):
        target = len(self.of(events.Step)) + count
        until(lambda: len(self.of(events.Step)) >= target)

    def last_save(self):
        return self.fleet.open_checkpoint(self.of(events.Saved)[-1].path)

    def end(self):
        self.thread.join(60)
        assert not self.thread.is_alive()
        if self.errors:
            raise self.errors.pop()


@contextlib.contextmanager
def running(plan, fleet):
    """Train in the background, and quit at the end of the block."""
    run, cursor = Run(events=[], errors=[], fleet=fleet), Cursor(plan)

    def train():
        try:
            run.group.train()
        except Exception as error:
            run.errors.append(error)

    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(str(plan.folder.parent))  # for ./commands
        run.group = stack.enter_context(
            ConnectedSwarm(fleet, plan.job.swarm).coordinating(cursor, plan, run.events.append)
        )
        stack.enter_context(ControlFolder(plan.folder, run.group.status, run.group.execute).watching())
        run.thread = threading.Thread(target=train, daemon=True)
        run.thread.start()
        stack.callback(run.end)
        stack.callback(run.group.execute, "quit", ())
        yield run


def finished(plan, fleet):
    with running(plan, fleet) as run:
        run.end()
    return run
