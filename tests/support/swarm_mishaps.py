"""Kill, freeze and poison the real processes of a local swarm, from inside its coordinator. Runs on 3.7.

From inside, because nothing outside can reach a member's weights. For JAX it is a script:
`python -m support.swarm_mishaps PLAN.pickle RAY_FOLDER` prints the findings.
"""

import json
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

from ferry_core import events
from ferry_core.gpt2.member import state_shapes
from ferry_core.gpt2.plan import Course
from ferry_core.gpt2.swarm.fleet import Lost
from ferry_core.gpt2.swarm.link import TRANSFER


def befall(muster, plan):
    seen, course = [], Course(plan)
    shapes = state_shapes(plan.job, plan.hparams)
    with muster.coordinating(course, plan, seen.append) as team:

        def members():
            return team.status()["members"]

        def train_until(condition):
            deadline = time.monotonic() + 600
            while not condition():
                assert time.monotonic() < deadline, (members(), seen[-3:])
                team.advance(course)
                time.sleep(0.1)

        def said(words):
            return any(isinstance(event, events.Note) and words in event.text for event in seen)

        team.begin()
        train_until(lambda: team.averager.cycles >= 2 and all(member["steps"] for member in members()))
        pids, before = [member["pid"] for member in members()], course.step
        os.kill(pids[0], signal.SIGKILL)
        os.kill(pids[1], signal.SIGSTOP)
        poison = {name: np.full(shape, np.nan, np.float32) for name, shape in shapes.items() if shape}
        team.roster.seats["worker2"].link.submit(TRANSFER, lambda remote: remote.write(poison)).result()
        train_until(lambda: said("worker1 is lost: no answer"))
        train_until(lambda: all(said(f"worker{number} has joined") for number in range(3)))
        train_until(lambda: all(member["state"] == "training" for member in members()))
        team.settle(is_last=True)
        states = [
            link.submit(TRANSFER, lambda remote: remote.read(list(shapes))).result()
            for _, link in team.roster.present("training")
        ]
        pids += [member["pid"] for member in members()]
    shared, steps = team.shared.weights, [event for event in seen if isinstance(event, events.Step)]
    return {
        "notes": [event.text for event in seen if isinstance(event, events.Note)],
        "losses": [step.loss for step in steps],
        "steps_before": before,
        "finite": [all(bool(np.isfinite(value).all()) for value in state.values()) for state in states],
        "at_the_mean": [
            all(np.array_equal(state[name], shared[name]) for name in shared) for state in states
        ],
        "updates": [int(state["optimizer_step"]) for state in states],
        "pids": pids,
    }


def connect_by_name(job, hparams, port):
    """To a TPU that a stand-in for the API first calls preempted, and then places on loopback."""
    from ferry_tf1.gpt2.swarm.fleets import Targets

    api = mock.Mock()
    ready = {"state": "READY", "networkEndpoints": [{"ipAddress": "127.0.0.1", "port": port}]}
    api.projects().locations().nodes().get().execute.side_effect = [{"state": "PREEMPTED"}, ready]
    fleet = Targets(job, hparams, api)
    (name,) = fleet.names()
    try:
        fleet.connect(name)
    except Lost as error:
        return str(error), fleet.connect(name).describe()
    raise AssertionError("a preempted TPU answered")


if __name__ == "__main__":
    from ferry.backends.cache import cache_folder
    from ferry_jax.gpt2.swarm import session

    given = pickle.loads(Path(sys.argv[1]).read_bytes())
    print(
        json.dumps(befall(session.muster(given.job, given.hparams, Path(sys.argv[2]), cache_folder), given))
    )
