"""Kill, freeze and poison the real processes of a local swarm, from inside its coordinator. Runs on 3.7.

From inside, because nothing outside can reach a member's weights.
"""

import os
import signal
import threading
import time
from unittest import mock

import numpy as np

from ferry_core import events
from ferry_core.gpt2.member import state_shapes
from ferry_core.gpt2.plan import Cursor
from ferry_core.gpt2.swarm.connection import TRANSFER
from ferry_core.gpt2.swarm.fleet import MemberLost


def befall(connected, plan):
    seen, cursor = [], Cursor(plan)
    shapes = state_shapes(plan.job, plan.hparams)
    with connected.coordinating(cursor, plan, seen.append) as group:

        def members():
            return group.status()["members"]

        def train_until(condition):
            deadline = time.monotonic() + 600
            while not condition():
                assert time.monotonic() < deadline, (members(), seen[-3:])
                group.advance(plan.job.steps)
                time.sleep(0.1)

        def said(words):
            return any(isinstance(event, events.Note) and words in event.text for event in seen)

        group.begin(threading.Event())
        train_until(lambda: group.averager.cycles >= 2 and all(member["steps"] for member in members()))
        pids, before = [member["pid"] for member in members()], cursor.step
        os.kill(pids[0], signal.SIGKILL)
        os.kill(pids[1], signal.SIGSTOP)
        poison = {name: np.full(shape, np.nan, np.float32) for name, shape in shapes.items() if shape}
        group.membership.members["worker2"].connection.submit(
            TRANSFER, lambda remote: remote.write(poison)
        ).result()
        train_until(lambda: said("worker1 is lost: no answer"))
        train_until(lambda: all(said(f"worker{number} has joined") for number in range(3)))
        train_until(lambda: all(member["state"] == "training" for member in members()))
        group.settle(is_last=True)
        states = [
            connection.submit(TRANSFER, lambda remote: remote.read(list(shapes))).result()
            for _, connection in group.membership.present("training")
        ]
        pids += [member["pid"] for member in members()]
    averaged, steps = group.averaged.weights, [event for event in seen if isinstance(event, events.Step)]
    return {
        "notes": [event.text for event in seen if isinstance(event, events.Note)],
        "losses": [step.loss for step in steps],
        "steps_before": before,
        "finite": [all(bool(np.isfinite(value).all()) for value in state.values()) for state in states],
        "at_the_mean": [
            all(np.array_equal(state[name], averaged[name]) for name in averaged) for state in states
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
    except MemberLost as error:
        return str(error), fleet.connect(name).describe()
    raise AssertionError("a preempted TPU answered")


def replace_often(connected, plan):
    """The coordinator's threads and descriptors at first, and once its member has been replaced twice."""
    cursor = Cursor(plan)
    with connected.coordinating(cursor, plan, events.ignore) as group:

        def train_until(condition):
            deadline = time.monotonic() + 120
            while not condition() and time.monotonic() < deadline:
                group.advance(plan.job.steps)

        def worker():
            return group.status()["members"][0]

        def held():
            return np.array([len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")])

        group.begin(threading.Event())
        train_until(lambda: cursor.step > 2)
        before = held()
        for _ in range(2):
            os.kill(worker()["pid"], signal.SIGKILL)
            goal = cursor.step + 3
            train_until(lambda goal=goal: cursor.step > goal)
        train_until(lambda: (held() <= before + 1).all())
        return before, held()
