"""Watching real swarms from outside, as a user does."""

import contextlib
import time
from pathlib import Path

import psutil

from ferry.gpt2.swarm import control
from ferry_core import wire
from ferry_core.errors import UserError

TESTS = Path(__file__).parent.parent
PATIENCE = 600  # seconds; only a failing test waits that long


def until(condition, process=None):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return result


def status(run="run1"):
    with contextlib.suppress(UserError):
        return control.status(run)
    return {"running": False, "step": 0, "cycles": 0, "members": []}


def states():
    return [member["state"] for member in status()["members"]]


def trains_on(process, steps=3):
    goal = status()["step"] + steps
    until(lambda: status()["step"] >= goal, process)


def in_child(backend, function):
    """A function of `swarm_mishaps`, for `backend.call`."""
    backend.call(wire.Named("site:addsitedir"), str(TESTS))
    return wire.Named(f"support.swarm_mishaps:{function}")


def living(pids):
    alive = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                alive.append(pid)
    return alive


def descendants(process):
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
