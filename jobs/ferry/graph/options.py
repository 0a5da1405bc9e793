"""The flags of the commands that run a saved graph."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ferry_core import options
from ferry_core.errors import UserError
from ferry_core.hardware import Placement, precision_for, precision_option
from ferry_core.options import REQUIRED, group, option

T = TypeVar("T")

RUN_HELP = (
    "The old run: its folder, a checkpoint, a .meta or graph.pbtxt beside one, a SavedModel or a Keras .h5."
)


@dataclass(frozen=True)
class Choices:
    """The step, where the graph leaves a choice."""

    loss: str | None = option(None, "The tensor to report as the loss.")
    train_op: tuple[str, ...] = option(
        (), "The ops of one step, in order, one Session.run each. A+B runs two in one."
    )
    update_ops: tuple[str, ...] = option(
        (),
        "More ops to run in each step. Moving averages and the global step's count run anyway: "
        "auto runs just those, and none not even those.",
    )
    carry: tuple[str, ...] = option(
        (),
        "A recurrent state that each step takes from the last: auto, none, or INITIAL=FINAL for each tensor.",
    )
    feed: tuple[str, ...] = option(
        (), "NAME=VALUE: give a tensor this value in every step, such as keep_prob=0.5 or is_training=true."
    )
    learning_rate: float | None = option(None, "A constant rate in place of the graph's.", minimum=0)

    def __post_init__(self) -> None:
        self.feeds()
        self.carried()

    def carried(self) -> str | dict[str, str] | None:
        """As `find_step` takes it."""
        if len(self.carry) == 1 and "=" not in self.carry[0]:
            return self.carry[0]
        return _pairs(self.carry, "--carry", "INITIAL=FINAL") or None

    def feeds(self) -> dict[str, Any]:
        return {name: _literal(text) for name, text in _pairs(self.feed, "--feed", "NAME=VALUE").items()}


@dataclass(frozen=True)
class Data:
    """Data. By default it comes from the graph's own pipeline."""

    data: tuple[str, ...] = option(
        (), "OLD=NEW: the pipeline's file or folder OLD is now at NEW.", displaces=["batches", "dataset"]
    )
    iterator: tuple[str, ...] = option(
        (), "The initializer or the handle of the training set, if the pipeline can read several datasets."
    )
    epochs: int = option(1, "Run the pipeline to its end this many times.", minimum=1)
    sloppy: bool = option(
        False, "Run the pipeline in any order and start it anew on a resume: faster, but not repeatable."
    )
    batches: str | None = option(
        None,
        "Train on exactly these: an .npz of [step, ...] arrays by tensor name, or an .npy for one input.",
        displaces=["dataset"],
    )
    dataset: str | None = option(
        None, "Text or token files, for a graph whose one input is tokens.", displaces=["batches"]
    )
    batch_size: int | None = option(None, "Rows of --dataset, if the graph leaves that open.", minimum=1)
    sample_ctx: int | None = option(
        None, "Tokens in each row, if the graph leaves that open. Default: n_ctx in hparams.json.", minimum=1
    )
    model_name: str | None = option(None, "The model with the vocabulary, if the run's folder lacks it.")
    combine: int = option(50000, "Join text files into chunks of at least this many characters.", minimum=0)
    encoding: str | None = option(None, "The encoding of text datasets, if it is not UTF-8.")
    seed: int = option(0, "Decides the order of the data, and random ops.", minimum=0, maximum=2**32 - 1)

    def __post_init__(self) -> None:
        self.moves()

    def moves(self) -> dict[str, str]:
        return _pairs(self.data, "--data", "OLD=NEW")


@dataclass(frozen=True)
class Devices:
    """JAX devices."""

    max_cores: int | None = option(
        None, "Spread a step over this many. Default: every accelerator, or one CPU device.", minimum=1
    )
    platform: str | None = option(
        None,
        "Fail unless JAX runs on this kind of device. Default: the best one present.",
        choices=("cpu", "gpu", "tpu"),
        remembered=False,
    )


@dataclass(frozen=True)
class TrainingDevices(Devices):
    """JAX devices and pods."""

    precision: str | None = precision_option()
    fsdp: bool = option(False, "Shard the variables over the devices, instead of copying them to each.")
    pod: bool = option(
        False, "Spread a step over all hosts of a pod. Give every host the same command.", remembered=False
    )

    @property
    def placement(self) -> Placement:
        return Placement(self.platform, precision_for(self.precision), self.pod)


@dataclass(frozen=True)
class Saving:
    """Saving."""

    save_every: int = option(-1, "Save every this many steps; -1 or 0 does not.", minimum=-1)
    save_time: float = option(15.0, "Save every this many minutes; -1 or 0 does not.", minimum=-1)
    max_to_keep: int = option(5, "Checkpoints to keep; -1 or 0 keeps all.", minimum=-1)
    initialize: bool = option(
        False, "Start the weights that the checkpoint lacks from their initializers.", remembered=False
    )
    restore_from: str | None = option(
        None, "The save in --out to go on from, if the newest is damaged.", remembered=False
    )


@dataclass(frozen=True)
class Job:
    run: str = option(REQUIRED, RUN_HELP, positional=True, remembered=False)
    out: str = option(
        REQUIRED, "The folder for the new saves and metrics. A run in it is resumed.", remembered=False
    )
    steps: int | None = option(
        None, "Stop at this step, counting the old run's. Default: when the data ends.", minimum=1
    )
    backend: str | None = option(
        None, "Default: the one last used in --out, else jax.", choices=("tf1", "jax")
    )
    choices: Choices = group(Choices)
    data: Data = group(Data)
    devices: TrainingDevices = group(TrainingDevices)
    saving: Saving = group(Saving)


def as_words(flags: Mapping[str, Any]) -> dict[str, Any]:
    """From Python, `feed`, `data` and `carry` may also be mappings."""

    def pairs(given: Mapping[str, Any]) -> list[str]:
        return [
            f"{key}={value.tolist() if hasattr(value, 'tolist') else value}" for key, value in given.items()
        ]

    return {name: pairs(given) if isinstance(given, Mapping) else given for name, given in flags.items()}


def build(cls: type[T], flags: Mapping[str, Any]) -> T:
    return options.build(cls, as_words(flags))


def _pairs(words: Sequence[str], flag: str, form: str) -> dict[str, str]:
    """A list flag is split at commas, so a part without a name belongs to the value before it."""
    pairs: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if name and value:
            pairs[name] = value
        elif pairs and not equals:
            pairs[next(reversed(pairs))] += f",{word}"
        else:
            raise UserError(f"{flag} takes {form}, not {word!r}")
    return pairs


def _literal(text: str) -> Any:
    """A number, a truth value, a list of them, or else the text itself."""
    try:
        return ast.literal_eval(re.sub(r"(?i)(?<![^\s,[])(true|false)\b", lambda word: word[1].title(), text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
