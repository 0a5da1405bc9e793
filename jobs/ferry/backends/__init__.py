"""Call a back end the same way whichever it is: JAX in this process, TF1 in a child on Python 3.7.

    with backends.start("tf1", emit) as backend:
        member = backend.create("gpt2.member:Member", job, hparams)
        backend.run(loop.train_alone, member, plan, backend.emitter)
        member.score(tokens)

Names are relative to `ferry_tf1` or `ferry_jax`, whose modules are twins. Arguments and results are
plain values, arrays, paths and `ferry_core`'s dataclasses.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from ferry.backends import tf1_runtime
from ferry.backends.cache import cache_folder
from ferry_convert import Checkpoint, write_checkpoint
from ferry_core import events, network, stopping, wire
from ferry_core.errors import JobFailed

NAMES = ("tf1", "jax")

# Google's libraries ask the cloud's metadata host who they are, unless told not to.
_QUIET_TF = {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE", "NO_GCE_CHECK": "True"}


class Backend(Protocol):
    name: str
    emitter: Any  # pass this where the callee takes an `Emit`

    def find(self, name: str) -> Any:
        """The back end's `"module:attribute"`, as a function or an argument for `call`."""

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a function from `find`, or one of `ferry_core`'s, on the back end's side."""

    def run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Like `call`, for a function that answers Ctrl-C and SIGTERM itself, as a training loop does."""

    def create(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Make an object on the back end's side, and return something with its methods."""


@contextlib.contextmanager
def start(
    name: str, emit: events.Emit = events.ignore, *, isolate: bool = False, cloud: bool = False
) -> Iterator[Backend]:
    """Start a back end.

    For TF1, `isolate` puts the child in a private network namespace, and `cloud` lets it look for
    Google credentials: set it only when the user named something in the cloud.
    """
    if name == "jax":
        yield _Jax(emit)
        return
    child = _Tf1(emit, isolate, cloud)
    try:
        yield child
    finally:
        child.close()


class _Jax:
    name = "jax"

    def __init__(self, emit: events.Emit) -> None:
        self.emitter = emit
        self.find("devices:keep_compilations")(cache_folder("jax"))

    def find(self, name: str) -> Any:
        module, _, attribute = name.partition(":")
        return getattr(importlib.import_module(f"ferry_jax.{module}"), attribute)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        with self.find("devices:explaining_exhaustion")():
            return function(*args, **kwargs)

    run = call

    def create(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.find(name)(*args, **kwargs)


class _Tf1:
    name = "tf1"
    emitter: Any = wire.Emitter()

    def __init__(self, emit: events.Emit, isolate: bool, cloud: bool) -> None:
        self._emit = emit
        python = tf1_runtime.ensure(emit)
        requests, replies, lifeline = os.pipe(), os.pipe(), os.pipe()
        theirs = (requests[0], replies[1], lifeline[0])
        boot = tf1_runtime.package_folder("ferry_tf1") / "boot.py"
        core = tf1_runtime.package_folder("ferry_core")
        command = [str(word) for word in (python, "-I", "-X", "utf8", boot, core, *theirs)]
        quiet = {name: value for name, value in _QUIET_TF.items() if not (cloud and name == "NO_GCE_CHECK")}
        # Its own session keeps the terminal's Ctrl-C from reaching it twice; standard output is ours.
        self._process = subprocess.Popen(
            network.isolated(command) if isolate else command,
            stdout=2,
            pass_fds=theirs,
            env={**quiet, **os.environ},
            start_new_session=True,
        )
        for descriptor in theirs:
            os.close(descriptor)
        self._requests, self._replies = os.fdopen(requests[1], "wb"), os.fdopen(replies[0], "rb")
        self._lifeline = lifeline[1]

    def find(self, name: str) -> Any:
        return wire.Named(f"ferry_tf1.{name}")

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.request(function, "__call__", args, kwargs)

    def run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        asked = False

        def pass_on(number: int, frame: Any) -> None:
            nonlocal asked
            if asked and number == signal.SIGINT:
                raise KeyboardInterrupt
            asked = True
            self._process.send_signal(signal.SIGTERM)

        with stopping.handling(pass_on):
            return self.call(function, *args, **kwargs)

    def create(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.request(self.find(name), "__call__", args, kwargs, keep=True)

    def request(self, target: Any, method: str, args: Any, kwargs: Any, keep: bool = False) -> Any:
        args = [arg.kept if isinstance(arg, _Proxy) else arg for arg in args]
        with self._reporting_death():
            wire.send(self._requests, (target, method, args, kwargs, keep))
        while True:
            with self._reporting_death():
                kind, value = wire.receive(self._replies)
            if kind == "return":
                return _Proxy(self, value) if isinstance(value, wire.Kept) else value
            if kind == "raise":
                raise value
            self._emit(value)

    @contextlib.contextmanager
    def _reporting_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, BrokenPipeError):
            status = self._process.wait()
            hint = "; the system may have run out of memory" if status == -signal.SIGKILL else ""
            raise JobFailed(f"the TF1 process ended with status {status}{hint}") from None

    def close(self) -> None:
        # A kill is safe, since every save is atomic, and nothing else ends a session whose target froze.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._lifeline)
        self._replies.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()


class _Proxy:
    """An object in the TF1 child. Only its methods can be reached or, of a generator, its items."""

    def __init__(self, child: _Tf1, kept: wire.Kept) -> None:
        self._child, self.kept = child, kept

    def __iter__(self) -> Iterator[Any]:
        while (item := self._child.call(wire.Named("builtins:next"), self, None)) is not None:
            yield item

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._child.request(self.kept, method, args, kwargs)


@contextlib.contextmanager
def readable_by(name: str, checkpoint: Checkpoint) -> Iterator[Path]:
    """A path at which the back end can open `checkpoint`. TF1 reads only bundles, so it gets a copy."""
    if name == "jax" or checkpoint.format == "tf1":
        yield checkpoint.path
        return
    cache_folder("scratch").mkdir(parents=True, exist_ok=True)  # /tmp is often too small for a model
    with tempfile.TemporaryDirectory(dir=cache_folder("scratch")) as folder:
        write_checkpoint(Path(folder) / "model.ckpt", checkpoint, "tf1")
        yield Path(folder) / "model.ckpt"
