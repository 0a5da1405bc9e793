"""The process that runs the TPU compiler."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from ferry_core import network, wire
from ferry_core.accelerators import Accelerator
from ferry_core.errors import JobFailed, UserError
from ferry_core.memory import Memory

Measure = Callable[[str, tuple[Any, ...]], Memory]  # a function of `ferry_jax.fit`, and its arguments


def is_installed() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def environment(accelerator: Accelerator) -> dict[str, str]:
    """libtpu asks the cloud's metadata host for whatever these do not tell it."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TPU_")}
    return inherited | {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": accelerator.name,
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_LOG_DIR": "disabled",
        # On a TPU host, leave the chips and their lock to the job that has them.
        "JAX_PLATFORMS": "cpu",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


@contextlib.contextmanager
def start(accelerator: Accelerator) -> Iterator[Measure]:
    """The compiler has no network at all, where the system grants a namespace."""
    if not is_installed():
        hint = "on Linux x86-64, `pip install 'tpu-ferry[tpu]'` brings it; no TPU is needed"
        raise UserError("the TPU compiler, libtpu, is not installed", hint=hint)
    command = [sys.executable, "-P", "-m", "ferry_jax.fit"]  # -P: the user's folder may hold a `tokenize.py`
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            network.isolated(command) if network.can_isolate() else command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment(accelerator),
            start_new_session=True,  # Ctrl-C is ours to answer
        )
        with contextlib.suppress(BrokenPipeError), process:
            try:
                yield lambda trainer, arguments: _ask(process, log, (trainer, arguments))
            finally:
                process.kill()


def _ask(process: subprocess.Popen[bytes], log: IO[bytes], request: Any) -> Memory:
    assert process.stdin and process.stdout
    try:
        wire.send(process.stdin, request)
        reply = wire.receive(process.stdout)
    except (EOFError, BrokenPipeError):
        status = process.wait()
        log.seek(0)
        last_words = log.read()[-2000:].decode(errors="replace").strip()
        hint = "; this host may have run out of memory" if status == -signal.SIGKILL else f":\n{last_words}"
        raise JobFailed(f"the TPU compiler ended with status {status}{hint}") from None
    if isinstance(reply, Exception):
        raise reply
    return reply
