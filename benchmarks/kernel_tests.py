"""Holds the graph engine to TensorFlow's own kernel tests, whose calls `kernel_tests_tf1.py` has recorded.

    python benchmarks/kernel_tests.py CALLS [PATTERN]

It prints each call that is not right in JAX, and then how many calls had each verdict.
"""

from __future__ import annotations

import collections
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tensorboard.compat.proto.tensor_pb2 import TensorProto

from ferry_core.errors import JobFailed, UserError
from ferry_graph import Graph, live, parse_graph
from ferry_graph.engine import Session
from ferry_graph.graph import node_name
from ferry_graph.opsets import is_random
from ferry_graph.passes import streams
from ferry_graph.protos import decode_tensor

# Relative to a tensor's largest element.
TOLERANCES = {
    "float64": 1e-6,
    "complex128": 1e-6,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 2e-2,
    "bfloat16": 5e-2,
}
# TensorFlow does not define these ops' values, or the signs of their vectors.
UNDEFINED = re.compile(r"Empty|Svd|Qr|SelfAdjointEigV2")

Call = Mapping[str, Any]


def calls_in(path: Path) -> Iterator[Call]:
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def decoded(tensors: Mapping[str, bytes]) -> dict[str, np.ndarray]:
    return {name: np.array(decode_tensor(TensorProto.FromString(data))) for name, data in tensors.items()}


def difference(ours: np.ndarray, theirs: np.ndarray) -> str | None:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype}{ours.shape} for {theirs.dtype}{theirs.shape}"
    if tolerance := TOLERANCES.get(theirs.dtype.name):
        ours, theirs = (each.astype(complex if each.dtype.kind == "c" else float) for each in (ours, theirs))
        scale = max(np.abs(theirs[np.isfinite(theirs)]).max(initial=0), 1e-2)
        wrong = ~np.isclose(ours, theirs, 0, tolerance * scale, equal_nan=True)
    else:
        wrong = ours != theirs
    return f"{ours[wrong][:3]} for {theirs[wrong][:3]}" if wrong.any() else None


def is_undefined(graph: Graph) -> bool:
    return any(
        is_random(node.op) or UNDEFINED.fullmatch(node.op) or not node.attrs.get("sorted", True)
        for node in graph.with_functions(graph.nodes.values())
    )


def with_tensorflows_draws(graph: Graph) -> tuple[Graph, dict[str, np.ndarray]]:
    """As under `ferry run`. They are those of the recorded call only if that was their kernels' first."""
    drawing = [node for node in graph.nodes.values() if streams.has_twin(node) and streams.seeds_of(node)]
    for node in drawing:
        dtype = node.attrs.get("Tout") or node.attrs["dtype"]
        node.attrs.protos[live.DTYPES].CopyFrom(live.giving(dtype)[live.DTYPES])
    return streams.with_streams(graph, drawing, 0) if drawing else (graph, {})


def judge(call: Call) -> tuple[str, str]:
    """The verdict, and what is behind it. `ferry run` hands TensorFlow a call that the engine refuses."""
    try:
        graph = parse_graph(call["graph"], Path("graph"))
        seeded, states = with_tensorflows_draws(graph)
        session = Session(seeded, decoded(call["before"]) | states)
        feeds = {
            name: value for name, value in decoded(call["feeds"]).items() if node_name(name) in graph.nodes
        }
        result = session.run(call["fetches"], feeds, call["targets"])
        ours = {name: result[name] for name in result} | session.read(call.get("after", ()))
    except UserError as error:
        return ("right: both raise", "") if "error" in call else ("refused", str(error))
    except JobFailed as error:
        return ("right: both raise", "") if "error" in call else ("WRONG: raises", str(error))
    except Exception as error:
        return "WRONG: crashes", repr(error)
    if re.search("^Unimplemented|No OpKernel", call.get("error", "")):  # on TensorFlow's CPU
        return "undefined", ""
    if "error" in call:
        return "WRONG: does not raise", call["error"]
    for name, theirs in decoded(call["results"] | call["after"]).items():
        if found := difference(ours[name], theirs) if name in ours else "absent":
            verdict = "undefined" if is_undefined(graph) else "WRONG: differs"
            return verdict, f"{name}: {found}"
    return "right", ""


def main(folder: str, pattern: str = "") -> None:
    counts = collections.Counter[str]()
    for path in sorted(Path(folder).glob("*.calls")):
        for number, call in enumerate(calls_in(path)):
            if re.search(pattern, name := f"{path.stem}:{number}:{call['test']}"):
                verdict, detail = judge(call)
                counts[verdict] += 1
                if detail:
                    print(verdict, name, " ".join(detail.split())[:300], sep=" | ", flush=True)
        jax.clear_caches()
    for verdict, count in counts.most_common():
        print(f"{count:6,} {count / counts.total():6.1%} {verdict}")


if __name__ == "__main__":
    main(*sys.argv[1:])
