"""The coordinator of a swarm on Ray, in a process of its own.

Ray listens on every interface, reads its settings once on import, takes over signals and ends a driver whose
cluster has gone. A child can have a private network and its own environment, and the caller's stay untouched.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ferry.backends.cache import cache_folder
from ferry_core import events, network, stopping
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.plan import Plan
from ferry_core.gpt2.swarm.coordinator import Ending

_ALWAYS = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address loopback
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or the first member would take most of a GPU's memory
}
_MAX_SCRATCH_PATH = 24  # Ray adds up to 80 characters to it for its sockets, which may have 107 in all


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UserError("a swarm on JAX needs Ray", hint="pip install 'tpu-ferry[swarm]'")


def environment(is_local: bool) -> dict[str, str]:
    """For a coordinator. A local swarm gets a new token, which never reaches the disk."""
    local = _LOCAL | {"RAY_AUTH_TOKEN": secrets.token_hex(32)} if is_local else {}
    return os.environ | _ALWAYS | local


class Driver:
    """The parent's end. It stands in for a `Muster`."""

    def __init__(self, process: subprocess.Popen[bytes], connection: Connection) -> None:
        self._process, self._connection = process, connection

    def train(self, plan: Plan, emit: events.Emit) -> Ending:
        asked = threading.Event()

        def pass_on(number: int, frame: Any) -> None:
            if asked.is_set() and number == signal.SIGINT:
                raise KeyboardInterrupt
            asked.set()
            self._process.terminate()

        with stopping.handling(pass_on):
            return self.ask(plan, emit)

    def ask(self, request: object, emit: events.Emit = events.ignore) -> Any:
        with self._reporting_death():
            self._connection.send(request)
        while True:
            with self._reporting_death():
                answer = self._connection.recv()
            if isinstance(answer, Exception):
                raise answer
            if not isinstance(answer, events.Event):
                return answer
            emit(answer)

    @contextlib.contextmanager
    def _reporting_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            cause = (
                f"the coordinator ended with status {self._process.wait()}, as it does if Ray's head is lost"
            )
            raise JobFailed(f"{cause}; the same command goes on from the last save") from None


@contextlib.contextmanager
def start(job: Job, hparams: Hparams) -> Iterator[Driver]:
    """Connect to the members. A local swarm needs loopback to be the only network, or a namespace to make it so."""
    is_local = not job.swarm.ray_address
    short = None if len(tempfile.gettempdir()) + len("/ferry-12345678") <= _MAX_SCRATCH_PATH else "/tmp"
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryDirectory(prefix="ferry-", dir=short, ignore_cleanup_errors=True) as scratch:
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), scratch]
        with theirs:
            process = subprocess.Popen(
                network.isolated(command) if is_local and not network.loopback_only() else command,
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=environment(is_local),
                start_new_session=True,  # so that the terminal's Ctrl-C does not end Ray before the save
            )
        with process, Connection(ours.detach()) as connection:
            try:
                driver = Driver(process, connection)
                driver.ask((job, hparams))
                yield driver
            finally:
                _end_session(process.pid)


def _end_session(leader: int) -> None:
    """Kill what the child started. Ray gives workers groups of their own, but all stay in the child's session."""
    for _ in range(2):  # once more, for one that was being started
        doomed = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == leader and process.pid != os.getpid():
                    process.kill()
                    doomed.append(process)
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                for _ in range(500):
                    if process.status() == psutil.STATUS_ZOMBIE:
                        break
                    time.sleep(0.01)


def _die_with_parent(scratch: Path) -> NoReturn:
    """Nothing is ever written to the child's input: the read returns when the parent is gone."""
    os.read(0, 1)
    _end_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _serve(connection: Connection, scratch: Path) -> None:
    watcher = threading.Thread(target=_die_with_parent, args=(scratch,), daemon=True)
    watcher.start()
    from ferry_jax.gpt2.swarm import session

    with contextlib.suppress(EOFError, ConnectionError):
        try:
            job, hparams = connection.recv()
            muster = session.muster(job, hparams, scratch, cache_folder)
            signal.signal(signal.SIGTERM, lambda *_: None)  # the loop will take it, and Ray would not save
            connection.send(None)
            connection.send(muster.train(connection.recv(), connection.send))
        except (UserError, JobFailed, OSError) as error:
            connection.send(error)
        except Exception:
            connection.send(RuntimeError("in the coordinator's process:\n" + traceback.format_exc()))
    watcher.join()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))
