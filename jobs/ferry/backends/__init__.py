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
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ferry.backends import tf1_runtime
from ferry.backends.cache import cache_folder
from ferry.backends.child import Child
from ferry_core import events
from ferry_core.installation import package_folder

if TYPE_CHECKING:
    from ferry_convert import Checkpoint

NAMES = ("tf1", "jax")


class Backend(Protocol):
    name: str
    emitter: Any  # pass this where the callee takes an `Emit`

    def find(self, name: str) -> Any:
        """The back end's `"module:attribute"`, as a function or an argument for `call`."""

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a function from `find`, or one of `ferry_core`'s, on the back end's side."""

    def run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Like `call`, for a function that answers a signal to stop itself, as a training loop does."""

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
    with tf1_child(emit, isolate=isolate, cloud=cloud) as child:
        yield child


def tf1_child(emit: events.Emit, *, isolate: bool = False, cloud: bool = False, stdout: int = 2) -> Child:
    boot, core = package_folder("ferry_tf1") / "boot.py", package_folder("ferry_core")
    python = [tf1_runtime.ensure(emit), "-I", "-X", "utf8", boot, core]
    environment = tf1_runtime.environment(cloud)
    return Child("tf1", "the TF1 process", environment, emit, python, isolate, stdout=stdout)


class _Jax:
    name = "jax"

    def __init__(self, emit: events.Emit) -> None:
        from ferry_jax import devices  # which a job on TF1 need not wait for

        self.emitter, self._explaining_exhaustion = emit, devices.explaining_exhaustion
        devices.keep_compilations(cache_folder("jax"))

    def find(self, name: str) -> Any:
        module, _, attribute = name.partition(":")
        return getattr(importlib.import_module(f"ferry_jax.{module}"), attribute)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        with self._explaining_exhaustion():
            return function(*args, **kwargs)

    run = call

    def create(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.find(name)(*args, **kwargs)


@contextlib.contextmanager
def readable_by(name: str, checkpoint: Checkpoint) -> Iterator[Path]:
    """A path at which the back end can open `checkpoint`. TF1 gets a copy of all but a plain bundle."""
    # This import takes nearly a second, which those who want only `cache` are spared.
    from ferry_convert import write_checkpoint

    if name == "jax" or (checkpoint.format == "tf1" and not checkpoint.renamed):
        yield checkpoint.path
        return
    cache_folder("scratch").mkdir(parents=True, exist_ok=True)  # /tmp is often too small for a model
    with tempfile.TemporaryDirectory(dir=cache_folder("scratch")) as folder:
        write_checkpoint(Path(folder) / "model.ckpt", checkpoint, "tf1")
        yield Path(folder) / "model.ckpt"
