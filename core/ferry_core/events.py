"""What a job tells the outside world. Jobs never print: they call an `Emit` with one of these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Mapping


class Event:
    """The base of all events. A listener ignores the kinds it does not know."""


@dataclass(frozen=True)
class Note(Event):
    """One line for the user."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class Progress(Event):
    """How far a long task is. It ends when `done` reaches `total`, or when another label starts."""

    label: str
    done: int
    total: int | None
    unit: str = ""  # "bytes" is scaled for display


@dataclass(frozen=True)
class Step(Event):
    """A finished training step. Steps count from 1, and `loss` is from before the update."""

    step: int
    loss: float
    learning_rate: float  # NaN for a graph in which none was found
    tokens_per_second: float = 0.0
    last_step: int | None = None
    member: str | None = None  # set in a swarm
    share_of_peak: float | None = None  # set on a known accelerator


@dataclass(frozen=True)
class Validation(Event):
    """Scores after `step`: `val_loss` or `val_accuracy`."""

    step: int
    scores: Mapping[str, float]


@dataclass(frozen=True)
class Sampled(Event):
    """Token ids generated after `step`. The modern side decodes them."""

    step: int
    rows: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Saved(Event):
    """A checkpoint is whole on disk."""

    step: int
    path: str


Emit = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The `Emit` of a caller who does not listen."""


@dataclass
class Relay:
    """An `Emit` that can be redirected: a back end starts before there is a folder to record in."""

    emit: Emit

    def __call__(self, event: Event) -> None:
        self.emit(event)
