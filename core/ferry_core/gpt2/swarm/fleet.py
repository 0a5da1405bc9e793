"""All that the coordinator knows of a back end: a fleet, which has members to connect to."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ferry_core.compat import Protocol
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.member import Member
from ferry_core.gpt2.swarm import deltas

Tensors = Mapping[str, np.ndarray]


class MemberLost(JobFailed):
    """A member died, froze or cannot be reached. That is no fault of the job's, and it may come back."""


class Remote(Member, Protocol):
    """A member in a swarm. One thread makes all calls but `close`, and any of them may raise `MemberLost` or hang.

    The anchor is the member's copy of the shared weights, from which bfloat16 transfers are measured.
    """

    pid: int | None  # of the process that serves it, if the fleet knows

    def write_anchor(self, tensors: Tensors) -> None:
        """Set the weights, and the anchor with them."""

    def read_deltas(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """The weights less the anchor, as the bits of bfloat16."""

    def write_deltas(self, encoded: Tensors) -> None:
        """Move the anchor by this much, and set the weights to it."""

    def close(self) -> None: ...


class Fleet(Protocol):
    backend: str
    is_local: bool  # the members share this machine's cores

    def names(self) -> Sequence[str]:
        """Who is on offer now. Asked again and again, so members can arrive late."""

    def name_for(self, text: str) -> str:
        """The name of the member that a user means, or a UserError."""

    def connect(self, name: str) -> Remote:
        """A new member that holds no state. Called in a thread of its own."""

    def open_checkpoint(self, path: Path) -> Tensors: ...

    def write_checkpoint(self, path: Path, names: Sequence[str], parts: Iterable[Tensors]) -> None:
        """Write on this machine, holding one part at a time. The parts bring `names` in their order."""


class Workers:
    """The names of a local swarm's members."""

    is_local = True

    def __init__(self, count: int) -> None:
        self._count = count

    def names(self) -> Sequence[str]:
        return [f"worker{number}" for number in range(self._count)]

    def name_for(self, text: str) -> str:
        if not re.fullmatch(r"worker(0|[1-9][0-9]?)", text):
            raise UserError(f"the members of a local swarm are worker0, worker1 and so on, not {text!r}")
        return text


class Hosted:
    """A `Remote` made of a member in this process. It keeps the anchor in the host's memory."""

    pid = None

    def __init__(self, member: Member) -> None:
        self._member = member
        self._anchor: dict[str, np.ndarray] = {}

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return getattr(self._member, method)

    def write_anchor(self, tensors: Tensors) -> None:
        self._anchor.update({name: np.array(value) for name, value in tensors.items()})
        self._member.write(tensors)

    def read_deltas(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        return {
            name: deltas.encode(value, self._anchor[name]) for name, value in self._member.read(names).items()
        }

    def write_deltas(self, encoded: Tensors) -> None:
        self.write_anchor({name: deltas.decode(bits, self._anchor[name]) for name, bits in encoded.items()})

    def close(self) -> None:
        """The member goes with its last reference."""


class InOrder(Tensors):
    """Parts as one mapping, for a writer that asks for each tensor once, in order."""

    def __init__(self, names: Sequence[str], parts: Iterable[Tensors]) -> None:
        self._names, self._parts = names, iter(parts)
        self._part: Tensors = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._part:
            self._part = next(self._parts)
        return self._part[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
