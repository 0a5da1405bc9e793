import math
import os
import signal
import threading
from pathlib import Path

import pytest

from ferry_core import checkpoints, events, training
from ferry_core.errors import UserError
from ferry_core.training import CheckpointManager, Hook, Metrics, SavePolicy, StepReporter


class Counting(training.Trainer):
    """Takes up to `chunk` steps in a call. The loss of each is its number."""

    def __init__(self, folder, last_step, policy, chunk=1, during=lambda step: None):
        self.log, self._step, self._chunk, self._during = [], 0, chunk, during
        self.reporter = StepReporter(self.log.append, last_step)
        self.saves = CheckpointManager(folder, "tf1", policy, self.log.append, saved_step=0)

    @property
    def step(self):
        return self._step

    def advance(self, limit):
        steps = range(self._step + 1, min(self._step + self._chunk, limit or math.inf) + 1)
        losses = [self._during(step) or step for step in steps]
        self._step = steps[-1]
        self.log.append(f"started {self._step}")
        self.reporter.defer(self._step, lambda: Metrics(losses, 0.5))
        return True

    def write(self, path):
        Path(f"{path}.index").touch()

    def is_intact_after(self, error):
        return isinstance(error, UserError)

    def seen(self, kind):
        return [event.step for event in self.log if isinstance(event, kind)]


def on_disk(folder):
    return [each.step for each in checkpoints.stored(folder)]


@pytest.mark.parametrize("chunk", [1, 4, 100])
def test_a_call_of_many_steps_reports_each_and_ends_where_work_is_due(tmp_path, chunk):
    trainer, validated = Counting(tmp_path, 11, SavePolicy(every=5, keep=2), chunk), []
    assert training.train(trainer, 11, Hook(3, lambda: validated.append(trainer.step))) == (11, False)
    steps = [event for event in trainer.log if isinstance(event, events.Step)]
    assert [(each.step, each.loss, each.learning_rate) for each in steps] == [
        (n, n, 0.5) for n in range(1, 12)
    ]
    assert (validated, trainer.seen(events.Saved), on_disk(tmp_path)) == ([3, 6, 9], [5, 10, 11], [10, 11])


def test_a_loss_is_read_only_once_the_next_step_has_started(tmp_path):
    trainer = Counting(tmp_path, 3, SavePolicy())
    training.train(trainer, 3)
    order = [getattr(event, "step", event) for event in trainer.log]
    assert order == ["started 1", "started 2", 1, "started 3", 2, 3, 3]


def test_a_diverged_step_is_never_saved(tmp_path):
    trainer = Counting(tmp_path, 9, SavePolicy(every=2), during=lambda step: step == 4 and math.nan)
    with pytest.raises(training.Diverged, match="the loss is nan at step 4"):
        training.train(trainer, 9)
    assert on_disk(tmp_path) == [2]


@pytest.mark.parametrize(("error", "saved"), [(UserError("bad data"), [3]), (RuntimeError("a bug"), [])])
def test_a_failure_saves_only_a_state_that_is_intact(tmp_path, error, saved):
    def fail(step):
        if step == 4:
            raise error

    with pytest.raises(type(error)):
        training.train(Counting(tmp_path, 9, SavePolicy(), during=fail), 9)
    assert on_disk(tmp_path) == saved


def test_a_signal_saves_and_skips_the_samples(tmp_path):
    trainer = Counting(
        tmp_path, None, SavePolicy(), during=lambda step: step == 2 and os.kill(os.getpid(), signal.SIGTERM)
    )
    sampled = []
    assert training.train(trainer, None, sampling=Hook(1, lambda: sampled.append(trainer.step))) == (2, True)
    assert (sampled, on_disk(tmp_path)) == ([1], [2])


def test_an_older_save_goes_only_once_the_new_one_is_whole(tmp_path):
    saves, may_end = CheckpointManager(tmp_path, "tf1", SavePolicy(keep=1), events.ignore), threading.Event()

    def slowly(path):
        return lambda: may_end.wait(60) and Path(f"{path}.index").touch()

    saves.save(1, lambda path: Path(f"{path}.index").touch())
    saves.save(2, slowly)
    saves.poll()
    assert on_disk(tmp_path) == [1]
    may_end.set()
    saves.finish()
    assert on_disk(tmp_path) == [2]
