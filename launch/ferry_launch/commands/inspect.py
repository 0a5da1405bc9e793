from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ferry_core.errors import some
from ferry_core.options import REQUIRED, option
from ferry_launch.command import command

if TYPE_CHECKING:
    from ferry.graph.summary import GraphSummary
    from ferry.inspection import Inspection, TensorInfo

_MODELS = {"gpt2": "GPT-2", "bert": "BERT", "unknown": "neither GPT-2 nor BERT"}
_KINDS = ("weight", "optimizer state", "run position", "unknown")
_UNKNOWN_SHOWN = 10


@dataclass(frozen=True)
class Inspect:
    path: str = option(
        REQUIRED,
        "A checkpoint by its folder, prefix or any file; a SavedModel, a frozen .pb or a Keras .h5.",
        positional=True,
    )
    tensors: bool = option(False, "List every tensor.")
    outline: bool = option(False, "Print the model in its graph, scope by scope, to port from.")
    verify: bool = option(True, "Read every tensor, to check its checksum and look for NaN.")
    model_name: str | None = option(None, "The model it was trained from, which supplies the head count.")
    n_head: int | None = option(None, "The number of attention heads, which no tensor records.", minimum=1)
    batches: str | None = option(None, "An .npz of batches, for the sizes that the graph leaves open.")
    json: bool = option(False, "Print the result as JSON.")


@command("inspect", Inspect, example="ferry inspect checkpoint/run1 --tensors")
def inspect(options: Inspect) -> int:
    """Say what a checkpoint and its graph hold, and check that the checkpoint is sound.

    Exits with 1 if a weight is missing, damaged or not finite.
    """
    from ferry import inspection
    from ferry_launch import console

    if options.outline:
        return _outline(options)
    with console.showing() as emit:
        found = inspection.inspect(
            options.path,
            model_name=options.model_name,
            n_head=options.n_head,
            verify=options.verify,
            batches=options.batches,
            emit=emit,
        )
    if options.json:
        console.print_json(dataclasses.asdict(found))
    else:
        _print(_summary(found))
        # Of a model that ferry does not know, no tensor stands out as unknown.
        is_known = found.family != "unknown" or not found.graph
        unknown = [tensor for tensor in found.tensors if tensor.kind == "unknown" and is_known]
        _list(found.tensors if options.tensors else unknown, None if options.tensors else _UNKNOWN_SHOWN)
        if found.graph:
            print()
            _print(_graph(found.graph))
    for problem in found.problems:
        print(f"ferry: {_printable(problem)}", file=sys.stderr)
    return 1 if found.problems else 0


def _outline(options: Inspect) -> int:
    from ferry.graph import prepare
    from ferry_graph.analysis.outline import outline
    from ferry_launch import console

    with console.showing() as emit:
        found = outline(prepare.open_graph(options.path, emit))
    if options.json:
        console.print_json(dataclasses.asdict(found))
    else:
        print("\n".join(map(_printable, found.lines())))
    return 0


def _print(rows: Iterable[tuple[str, str]]) -> None:
    for label, text in rows:
        print(f"{label:<17}{_printable(text)}")


def _summary(found: Inspection) -> Iterator[tuple[str, str]]:
    from rich.filesize import decimal

    if found.container:
        yield "file", found.container
    if found.format == "none":
        return
    yield "checkpoint", f"{found.path} ({found.format})"
    yield (
        "model",
        ", ".join([_MODELS[found.family], *(f"{name} {size}" for name, size in found.sizes.items())]),
    )
    if found.family != "unknown":
        known = f"{found.heads}, from {found.heads_from}"
        yield "attention heads", known if found.heads else "not recorded: give --n_head or --model_name"
    for kind in _KINDS:
        tensors = [tensor for tensor in found.tensors if tensor.kind == kind]
        numbers = sum(math.prod(tensor.shape) for tensor in tensors)
        dtypes = " and ".join(sorted({tensor.dtype for tensor in tensors}))
        size = decimal(sum(tensor.bytes for tensor in tensors))
        text = (
            f"{len(tensors):,} {'tensor' if len(tensors) == 1 else 'tensors'}, {numbers:,} x {dtypes}, {size}"
        )
        if kind == "run position" and found.position:
            text = ", ".join(f"{name} {value}" for name, value in found.position.items())
        yield "weights" if kind == "weight" else kind, text if tensors else "none"
    if found.counter is not None:
        yield "counter", f"{found.counter}, from the folder's file of that name"
    for reason in sorted(set(found.skipped.values())):
        names = (name for name, why in found.skipped.items() if why == reason)
        yield "not read", f"{some(names, limit=1)}: {reason}"
    sound = "every tensor reads, and the weights are finite" if found.verified else "names and shapes only"
    yield "checked", "FAILED" if found.problems else sound


def _graph(graph: GraphSummary) -> Iterator[tuple[str, str]]:
    yield "graph", f"{graph.path}, {graph.nodes:,} nodes" if graph.nodes else graph.path
    for index, each in enumerate(graph.inputs):
        shape = "any shape" if each["shape"] is None else str(list(each["shape"])).replace("None", "?")
        words = (each["name"], each["dtype"], shape, each["feature"])
        yield "" if index else "inputs", " ".join(filter(None, words))
    if graph.train_op or graph.choices:
        yield from _step(graph)
    if graph.unsupported and graph.command:
        yield "left to TF 1.15", some(graph.unsupported, _UNKNOWN_SHOWN)
    if graph.runnable:
        yield "can ferry run it", "yes, given its batches" if graph.needs_data else "yes"
    else:
        yield "can ferry run it", f"{'not sure' if graph.runnable is None else 'no'}: {graph.why_not}"
    if graph.instead:
        yield "instead", graph.instead
    if graph.command:
        yield "command", graph.command


def _step(graph: GraphSummary) -> Iterator[tuple[str, str]]:
    if graph.needs_data:
        yield "data", f"give --batches or --dataset: {graph.needs_data}"
    elif graph.inputs:
        yield (
            "data",
            f"its own pipeline, which reads {some(graph.files, _UNKNOWN_SHOWN)}"
            if graph.files
            else "its own pipeline",
        )
    modes = [f"{name}={str(value).lower()}" for name, value in graph.modes.items()]
    rows = {
        "loss": [graph.loss] if graph.loss else [],
        "train op": graph.train_op,
        "other updates": graph.update_ops,
        "training mode": modes,
        "not in the save": graph.lost_weights,
    }
    yield from ((label, some(names, _UNKNOWN_SHOWN)) for label, names in rows.items() if names)
    for each in graph.optimizers:
        settings = {"learning_rate": f"from {each['rate'] or 'an unknown tensor'}", **each["settings"]}
        listed = ", ".join(f"{name} {value}" for name, value in settings.items())
        yield "optimizer", f"{each['name']} on {each['variables']:,} variables: {listed}"
    yield "shards", str(graph.shards)
    for flag, names in graph.choices.items():
        yield "choose", f"--{flag} among {some(names, _UNKNOWN_SHOWN)}" if names else f"--{flag}"


def _list(tensors: Sequence[TensorInfo], limit: int | None) -> None:
    shown = tensors[:limit]
    if not shown:
        return
    print()
    width = max(len(tensor.name) for tensor in shown)
    for tensor in shown:
        print(
            f"{_printable(tensor.name):<{width}}  {tensor.kind:<15}  {tensor.dtype:<8}  {list(tensor.shape)}"
        )
    if len(shown) < len(tensors):
        print(f"and {len(tensors) - len(shown)} more; --tensors lists them all")


def _printable(text: str) -> str:
    """Names come from the file, and must not reach a terminal as control codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
