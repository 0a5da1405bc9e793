"""`ferry swarm worker`."""

from __future__ import annotations

import os
from typing import NoReturn

from ferry.backends import tf1_runtime
from ferry.gpt2.swarm.options import Worker
from ferry_core import events
from ferry_core.installation import package_folder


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
