"""What the two sides of `ferry run` tell each other: the script on TF 1.15, which is the host, and its device."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple, Sequence

KERNEL = ("-m", "ipykernel_launcher")  # the script that runs a notebook's cells
RECORD, REPLAY = (
    "ferry_record ",
    "ferry_replay ",
)  # begin the tokens of parity's own `PyFunc`s, and are equally long


CORES_PER_HOST = 8  # of a TPU
# Notes on a TPU computation's metadata: the core of each shard, and that each call is one iteration of its loop.
CORES, ONE_ITERATION = "_cores", "_one_iteration"


@dataclass(frozen=True)
class Setup:
    words: Sequence[str]  # SCRIPT ... or -m MODULE ...
    backend: str
    shards: int | None
    steps: int | None
    seed: int
    devices: int  # how many JAX has, and 0 on the tf1 back end
    packages: str | None  # a folder of further packages
    compared_steps: int = 0  # for parity, which ends the script after that many training calls
    needs_only_shapes: bool = False  # for `ferry tpu fit`, which can do without weights and data


@dataclass(frozen=True)
class Growth:
    """What a graph has gained since its session last described it."""

    definition: bytes  # a GraphDef
    trainable: frozenset[str]
    stateful_ops: frozenset[str]  # among those in its functions


class Signature(NamedTuple):
    """A kind of call."""

    fetches: tuple[str, ...]  # tensors and ops
    fed: tuple[str, ...]
    connections: tuple[
        tuple[str, str], ...
    ] = ()  # a callable's: a tensor, and the placeholder that takes its value


@dataclass(frozen=True)
class HostStage:
    definition: bytes  # a GraphDef with its nodes, of which the host may have some already
    feeds: Mapping[str, str]  # each of the program's tensors, and its name in the definition
    fetches: Mapping[str, str]
    targets: Sequence[str]
    used: Sequence[str]  # variables
    written: Sequence[str]
    may_wait: bool  # for another thread, as a queue does


@dataclass(frozen=True)
class DeviceStage:
    number: int
    inputs: Sequence[str]
    dtypes: Mapping[str, str]  # of its outputs
    used: Sequence[str]
    written: Sequence[str]


class TpuLoop(NamedTuple):
    """The calls that take the place of a loop on a TPU: `settle`, `begin`, and `step` while any are `remaining`."""

    settle: str
    begin: str
    remaining: str  # the steps that are sure to follow
    step: str


@dataclass(frozen=True)
class Reading:
    """An iterator's next batch, where the program cannot notice that it was read early."""

    iterator: str
    stage: HostStage


@dataclass(frozen=True)
class Plan:
    """How a kind of call runs."""

    stages: Sequence[HostStage | DeviceStage]
    variables: Mapping[str, str]  # the fetches that are a variable as the call leaves it
    accessors: (
        bytes  # a GraphDef: each variable's `ferry_read`, `ferry_load`, `ferry_value` and `ferry_is_set`
    )
    streams: Mapping[
        str, Any
    ]  # the first values of the variables of ferry's own, such as those that count draws
    trains: bool
    label: str
    loops: Sequence[TpuLoop] = ()  # which run first
    readings: Sequence[Reading] = ()  # and then these, before the stages
    restarted: Sequence[str] = ()  # iterators
    may_overlap: bool = True  # whether the host may go on while the device works
    reference: HostStage | None = None  # for parity: the program's whole call
    racing: frozenset[str] = frozenset()  # and the nodes whose values TensorFlow leaves to chance


class Computed(NamedTuple):
    """The device's answer to a stage. Times are those of `time.monotonic`, which all processes share."""

    values: Mapping[str, Any] = {}
    counters: Mapping[str, Any] = {}  # the scalar integers that it wrote, such as the step
    began: float = math.nan  # when its inputs were on the device
    ended: float = math.nan
    failure: str | None = None  # why it changed nothing, and left the stage to the host
    calls: float = 1  # for how many calls it leaves it there, this one included
    inputs: Sequence[Any] = ()  # with a late failure, since the program may have changed its arrays by then


class Started(NamedTuple):
    """The device's answer to a stage that the host does not wait for."""

    earlier: Computed | None  # of the stage that was under way
    failure: Computed | None = None  # if this one has failed at once
    must_repeat: bool = False  # nothing was done, since the host must first take over the earlier stage
