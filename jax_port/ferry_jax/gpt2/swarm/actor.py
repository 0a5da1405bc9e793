"""The two ends of a member on Ray: the actor, and the coordinator's handle to it."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray

from ferry_core import files
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import Outcome, StepInfo
from ferry_core.gpt2.swarm.fleet import Hosted, MemberLost


@ray.remote(num_cpus=0, max_restarts=0)
class Actor:
    """Ray runs its calls one at a time, so reads and writes fall between steps."""

    def start(self, job: Job, hparams: Hparams, cache_folder: Callable[[str], Path]) -> int:
        from ferry_jax import devices  # here, so that only the members' processes load JAX
        from ferry_jax.gpt2.member import Member

        devices.keep_compilations(cache_folder("jax"))
        self._member = Hosted(Member(job, hparams))
        return os.getpid()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._member, method)(*args)

    def step(self, windows: np.ndarray, clock: StepInfo) -> Outcome:
        return Outcome(*map(float, self._member.step(windows, clock)))

    def begin_sample(self, *args: Any) -> None:
        self._tokens = self._member.generate(*args)

    def next_tokens(self) -> np.ndarray | None:
        return next(self._tokens, None)

    def graph_files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self._member.save_graph(Path(folder))
            return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


class Handle:
    """See `ferry_core.gpt2.swarm.fleet.Remote`."""

    def __init__(self, actor: Any, is_local: bool, *start: Any) -> None:
        self._actor, self._is_local = actor, is_local
        self.pid: int = _wait(actor.start.remote(*start))

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def _call(self, method: str, *args: Any) -> Any:
        return _wait(self._actor.call.remote(method, *args))

    def step(self, windows: np.ndarray, clock: StepInfo) -> Outcome:
        return _wait(self._actor.step.remote(windows, clock))

    def generate(self, *args: Any) -> Iterator[np.ndarray]:
        _wait(self._actor.begin_sample.remote(*args))
        while (tokens := _wait(self._actor.next_tokens.remote())) is not None:
            yield tokens

    def save_graph(self, folder: Path) -> None:
        for name, content in _wait(self._actor.graph_files.remote()).items():
            files.write_bytes(folder / Path(name).name, content)

    def close(self) -> None:
        """An actor holds its node's accelerators until it is dead."""
        ray.kill(self._actor)
        if self._is_local:  # a frozen one does not hear Ray
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _wait(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError | JobFailed):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise MemberLost(f"its actor has gone ({type(error).__name__})") from None
