"""The coordinator at scale: cycle time and memory with simulated members, of which 1% die in every cycle.

    python benchmarks/swarm_coordinator.py

A simulated member keeps no weights. It sleeps through a step, and makes a copy of whatever it sends or is
sent, as a network library would. So the process's memory and time are the coordinator's, with no network.
"""

from __future__ import annotations

import json
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import harness
import numpy as np

from ferry_core import events, options
from ferry_core.gpt2.hparams import STOCK, Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import Outcome, state_shapes
from ferry_core.gpt2.plan import Cursor, Plan, Start
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm
from ferry_core.gpt2.swarm.fleet import MemberLost, Workers

MODEL = Hparams(n_vocab=4096, n_ctx=64, n_embd=256, n_head=4, n_layer=4)
STEP_SECONDS, CYCLES, LOST_SHARE = 0.1, 5, 0.01
PACES = {"asynchronous": 0, "lock-step": 1}
SIZES = (25, 200)


class Simulated:
    pid = None

    def __init__(self, state: dict[str, np.ndarray]) -> None:
        self._state, self.is_dead = state, False

    def read(self, names):
        self._answer()
        return {name: self._state[name].copy() for name in names}

    def write(self, tensors):
        self._answer()
        for value in tensors.values():
            value.copy()

    def step(self, batch, info):
        time.sleep(STEP_SECONDS)
        self._answer()
        return Outcome(1.0, 1.0)

    def _answer(self):
        if self.is_dead:
            raise MemberLost("preempted")

    def describe(self):
        return "nothing"

    def is_finite(self):
        return True

    def reset_optimizer(self):
        pass

    def close(self):
        pass


class Fleet(Workers):
    backend, is_local, open_checkpoint = "simulated", False, None

    def __init__(self, job: Job, count: int) -> None:
        super().__init__(count)
        self._state = {name: np.ones(shape, np.float32) for name, shape in state_shapes(job, MODEL).items()}
        self.members: dict[str, Simulated] = {}

    def connect(self, name: str) -> Simulated:
        self.members[name] = Simulated(self._state)
        return self.members[name]


def coordinate(count: int, sync_every: int, folder: Path) -> dict[str, float]:
    np.arange(1, 4000, dtype="<u2").tofile(folder / "tokens.bin")
    job = options.build(Job, {"optimizer": "adam", "sample_every": 0, "sync_every": sync_every})
    plan = Plan(job, MODEL, Start(), folder, (folder / "tokens.bin",))
    fleet, cursor, chance = Fleet(job, count), Cursor(plan), random.Random(0)
    seconds, killed = [], 0
    with ConnectedSwarm(fleet, job.swarm).coordinating(cursor, plan, events.ignore) as group:
        group.begin(threading.Event())
        for cycle in range(1, CYCLES + 1):
            while killed < int(cycle * count * LOST_SHARE):
                chance.choice([each for each in fleet.members.values() if not each.is_dead]).is_dead = True
                killed += 1
            while group.averager.cycles < cycle:
                group.advance(plan.job.steps)
            seconds.append(group.averager.cycle_seconds)
        return {
            "seconds": statistics.median(seconds),
            "killed": killed,
            "moved": group.averager.bytes_moved / CYCLES,
        }


def size(hparams: Hparams) -> int:
    return 4 * sum(int(np.prod(shape)) for shape in hparams.weight_shapes().values())


def main() -> None:
    rows = []
    for scheduler, sync_every in PACES.items():
        for count in SIZES:
            run = harness.run([sys.executable, __file__, str(count), str(sync_every)])
            found = json.loads(run.stdout)
            sizes = map(harness.megabytes, (found["moved"], run.peak_bytes))
            rows.append((scheduler, count, found["killed"], f"{found['seconds']:.1f} s", *sizes))
    print(f"{harness.megabytes(size(MODEL))} of weights, median of {CYCLES} cycles; {harness.machine()}\n")
    print(harness.table(("pace", "members", "killed", "cycle", "moved in a cycle", "peak resident"), rows))
    print(f"\n100 members of 1558M move {2 * 100 * size(STOCK['1558M']) / 1e9:,.0f} GB in a cycle")


if __name__ == "__main__":
    if sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(coordinate(int(sys.argv[1]), int(sys.argv[2]), Path(scratch))))
    else:
        main()
