"""Queue runners, which fed a graph before tf.data: threads that each ran an op to fill a queue."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ferry_convert.bundle import messages
from ferry_graph import opsets
from ferry_graph.graph import Graph, Node, needed, node_name
from ferry_graph.protos import decoding

_FILES_AHEAD = 16  # a reader passes over empty files, so one read may take several names
_DEFINITION = messages.declare(
    {"QueueRunner": {"queue": (1, "string"), "enqueues": (2, ["string"]), "close": (3, "string")}}
)["QueueRunner"]


@dataclass(frozen=True)
class Runner:
    queue: str
    enqueues: Sequence[str]  # one for each thread
    close: str


def is_queue(node: Any) -> bool:
    return bool(re.fullmatch(r"(PaddingFIFO|FIFO|RandomShuffle|Priority)Queue(V2)?", node.op))


def runners_of(graph: Graph, queue: Node) -> list[Runner]:
    """Empty if Python filled the queue, as `numpy_input_fn` does."""
    collections = graph.meta.collection_def
    listed = collections["queue_runners"].bytes_list.value if "queue_runners" in collections else ()
    with decoding(graph.path):
        own = [each for each in map(_DEFINITION.FromString, listed) if node_name(each.queue) == queue.name]
    runners = [
        Runner(queue.name, [graph.node(name).name for name in each.enqueues], graph.node(each.close).name)
        for each in own
    ]
    enqueues = [graph.node(name) for each in runners for name in each.enqueues]
    given = (graph.node(name) for node in enqueues for name in node.inputs[1:])
    return [] if any(node.op in opsets.PLACEHOLDERS for node in given) else runners


def taken_by(graph: Graph, targets: Iterable[str]) -> dict[str, int]:
    """How many elements each queue must hold, so that one run of `targets` never waits."""
    counts: dict[str, int] = {}
    for node in needed(graph.nodes, targets, stop=()):
        if node.op.startswith(("QueueDequeue", "ReaderRead")):
            is_read = node.op.startswith("Reader")
            queue = graph.node(graph.origin(node.inputs[is_read]))
            if is_read or len(node.inputs) == 1:
                count = _FILES_AHEAD if is_read else 1
            elif (stated := graph.constant(node.inputs[1])) is not None:
                count = int(stated)
            else:
                count = queue.attrs.get("capacity", 0)
            counts[queue.name] = counts.get(queue.name, queue.attrs.get("min_after_dequeue", 0)) + count
    return counts
