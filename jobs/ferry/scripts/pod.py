"""`ferry run` on a pod. The first host alone runs the script, as one machine drove a TPU pod in TF1.

It passes on each call that concerns the devices, and the other hosts make the same calls in the same order. So no
script need be deterministic, and its hooks, which may go by the clock, cannot make the hosts disagree.
Of a batch they hear only the shape: its rows go from device to device.
"""

from __future__ import annotations

import contextlib
import io
from typing import Any

import numpy as np

from ferry.scripts.server import Server
from ferry.scripts.stores import is_scattered
from ferry_core import stopping, wire
from ferry_core.errors import JobFailed, UserError
from ferry_core.scripts import Growth, Signature
from ferry_jax import pod

_END = "end"
_TAKE_INPUTS = ("run", "start", "receive")
_LOOKS = ("on_host", "learning_rate", "shard_copies")  # they change nothing, and need no device


class _Host(Server):
    def _broadcast(self, message: bytes) -> bytes:
        """After any step that is under way, since a CPU would run the collectives of both at once and mix them up."""
        for device in self.devices.values():
            device.wait()
        return pod.broadcast(message)


class Leader(_Host):
    def run(self, compared_steps: int = 0) -> int:
        self.callback(self._tell, _END)  # after all else, or the others would leave while a save is uploaded
        return super().run(compared_steps)

    def create(self, number: int, backend: str, precision: str, host_seed: int, seed: int) -> None:
        self._tell("create", number, backend, precision, host_seed, seed)
        super().create(number, backend, precision, host_seed, seed)

    def device(self, session: int, method: str, *args: Any) -> Any:
        if method in _TAKE_INPUTS:
            number, inputs, *others = args
            shapes = [(x.shape, x.dtype.name) if x is not None and is_scattered(x) else x for x in inputs]
            self._tell("device", session, method, number, shapes, *others)
        elif method not in _LOOKS:
            self._tell("device", session, method, *args)
        return super().device(session, method, *args)

    def close_session(self, session: int) -> None:
        self._tell("close_session", session)
        super().close_session(session)

    def _tell(self, *message: Any) -> None:
        buffer = io.BytesIO()
        wire.send(buffer, message)
        self._broadcast(buffer.getvalue())


class Follower(_Host):
    def run(self, compared_steps: int = 0) -> int:
        """The first host decides when to stop, and reports the failures, which it meets at the same call."""
        self.enter_context(stopping.on_stop(lambda: None))
        self._choose_devices()
        calls: dict[str, Any] = {
            "create": self.create,
            "device": self.device,
            "close_session": self.close_session,
        }
        while (message := wire.receive(io.BytesIO(self._broadcast(b"")), only=[Growth, Signature]))[
            0
        ] != _END:
            with contextlib.suppress(UserError, JobFailed):
                calls[message[0]](*message[1:])
        return 0

    def device(self, session: int, method: str, *args: Any) -> Any:
        if method in _TAKE_INPUTS:
            inputs = [
                np.broadcast_to(np.zeros((), x[1]), x[0]) if isinstance(x, tuple) else x for x in args[1]
            ]
            args = args[0], inputs, *args[2:]
        return super().device(session, method, *args)

    def fall_back(self, text: str) -> None:
        """The first host says it, or refuses."""
