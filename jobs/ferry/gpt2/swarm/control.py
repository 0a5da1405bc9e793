"""`ferry swarm`: a running swarm's status and orders, which go through its folder, and a TF1 worker."""

from __future__ import annotations

import json
import os
import socket
import time
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ferry.backends import tf1_runtime
from ferry.gpt2.presets import run_folder
from ferry.gpt2.swarm.options import Worker
from ferry_core import events, files, textfiles
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.swarm import commands
from ferry_core.installation import package_folder

SILENCE_SECONDS = 60.0  # after which a coordinator counts as gone
_POLL_SECONDS = 0.1


def find(run: str) -> Path:
    if run.startswith("gs://"):
        hint = "in the folder where the swarm was started, name the run as ./commands/.."
        raise UserError("a swarm is reached through its folder on the coordinator", run, hint=hint)
    named = run_folder(run)
    for folder in (named, Path(run)):
        if (folder / commands.STATUS_FILE).is_file():
            return folder
    if named.is_dir() or Path(run).is_dir():
        raise UserError("no swarm has run here", named if named.is_dir() else run)
    raise UserError("there is no such run", named)


def status(run: str) -> dict[str, Any]:
    """What the coordinator last posted. A killed one could not post its end, so `running` is checked here."""
    path = find(run) / commands.STATUS_FILE
    posted = textfiles.read_json(path)
    try:
        if posted.pop("format") > commands.FORMAT:
            raise UserError("a newer ferry wrote this", path, hint="upgrade ferry")
        commands.summary(posted)
        is_dead = posted["host"] == socket.gethostname() and not _is_alive(posted["pid"])
        posted["running"] &= not is_dead and time.time() - posted["updated"] < SILENCE_SECONDS
    except (KeyError, TypeError, ValueError):
        raise UserError("is not a swarm's status", path) from None
    if not posted["running"]:
        posted["tokens_per_second"] = 0.0
        for member in posted["members"]:
            member.update(state="stopped", tokens_per_second=0.0, pid=None)
    return posted


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def control(run: str, command: str, *values: str) -> str:
    """Give a running swarm an order, and return its answer."""
    commands.check(command, values)
    folder = find(run)
    if not status(run)["running"]:
        raise UserError("this swarm is not running", folder)
    order = folder / commands.REQUESTS_FOLDER / f"{time.time_ns()}-{os.getpid()}.order"
    reply, deadline = order.with_suffix(".reply"), time.monotonic() + SILENCE_SECONDS
    try:
        files.write_json(order, {"format": commands.FORMAT, "command": command, "values": values})
        while not reply.exists():
            if (time.monotonic() > deadline or not status(run)["running"]) and not reply.exists():
                raise JobFailed(f"{folder}: the coordinator did not answer")
            time.sleep(_POLL_SECONDS)
        answer = json.loads(reply.read_bytes())
    finally:
        files.remove(order)
        files.remove(reply)
    if "refused" in answer:
        raise UserError(answer["refused"])
    return str(answer["done"])


def become_server(worker: Worker, emit: events.Emit) -> NoReturn:
    """Replace this process, so that a signal to it, SIGSTOP included, is a signal to the server."""
    python = tf1_runtime.ensure(emit)
    script = package_folder("ferry_tf1") / "gpt2" / "swarm" / "server.py"
    emit(
        events.Note(
            f"Starting a TF 1.15 server with {worker.cores} cores, on every interface. Its target here is:"
        )
    )
    os.execve(
        python,
        [str(python), "-I", str(script), str(worker.port), str(worker.cores)],
        tf1_runtime.environment(),
    )
