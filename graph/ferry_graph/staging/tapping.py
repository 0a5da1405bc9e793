"""Lets one call run twice, on two sessions, though its side effects happen once.

In the first run each node that reaches outside the graph reports to Python what it took and gave. In the second, Python
stands in for those nodes, and gives the same. All other nodes are the program's own.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import ml_dtypes
import numpy as np

from ferry_core.scripts import RECORD, REPLAY
from ferry_graph import live
from ferry_graph.editing import constant, make, with_nodes
from ferry_graph.graph import Graph, Node, node_name
from ferry_graph.protos import OPAQUE, STRING, decode_dtype
from ferry_graph.staging.partition import Request

_BOOL, _FLOAT, _BFLOAT = (live.code_of(np.dtype(x)) for x in (bool, np.float32, ml_dtypes.bfloat16))
_ALIASES = {"Identity", "Switch", "Merge", "Enter", "Exit", "NextIteration"}
_INSIDE = ("TensorArray", "Stack", "Assert", "Stateful", "Variable", "Assign", "Resource", "Temporary")


class Taps:
    def __init__(self, request: Request) -> None:
        self._graph = request.graph
        self.outside: list[str] = []  # the nodes whose results the graph does not decide
        self._handles: set[str] = set()  # their resources and variants, which Python cannot hold
        for name, node in request.nodes.items():
            takes_handle = not self._handles.isdisjoint(node.inputs)
            has_state = live.STATEFUL in node.attrs and not any(word in node.op for word in _INSIDE)
            is_outside = name in request.foreign and (
                has_state or "PyFunc" in node.op or name in request.pinned
            )
            if takes_handle or is_outside:
                self._handles.update(
                    f"{name}:{at}" for at, x in enumerate(live.type_codes(node)) if _is_handle(x)
                )
                if name not in request.shared and not (takes_handle and node.op in _ALIASES):
                    self.outside.append(name)

    def recording(self, names: Collection[str]) -> tuple[Graph, list[str]]:
        """The graph in which these of the outside nodes report, and the nodes that this adds."""
        added: list[Node] = []
        for node in map(self._graph.nodes.__getitem__, names):
            real, codes = replace(node, name=f"{node.name}/ferry_real"), list(live.type_codes(node))
            outputs = [f"{real.name}:{at}" for at in range(len(codes))]
            given = [(x, code) for x, code in zip(outputs, codes, strict=True) if not _is_handle(code)]
            values = [*self._values(node), *given]
            tap = _python(node, f"{RECORD}{len(given)}:{node.name}", values, [], [real.name], added)
            added += [real, _joined(node, outputs, codes, [tap])]
        return with_nodes(self._graph, added), [node.name for node in added]

    def replaying(self) -> Graph:
        """The graph in which Python stands in for the outside nodes, and a boolean for each of their handles."""
        added: list[Node] = []
        for name in {*self.outside, *map(node_name, self._handles)}:
            node = self._graph.nodes[name]
            codes = [
                _BOOL if f"{name}:{at}" in self._handles else x for at, x in enumerate(live.type_codes(node))
            ]
            if name in self.outside:
                handles = [(x, _BOOL) for x in node.inputs if x in self._handles]
                added.append(make(f"{name}/ferry_handles", "NoOp", (), self._after(name, handles, added)))
                kinds = [_FLOAT if x == _BFLOAT else x for x in codes]
                token = (
                    f"{REPLAY}{''.join('h' if x in self._handles else 'v' for x in _outputs(node))}:{name}"
                )
                controls = [*node.controls, added[-1].name] if handles else node.controls
                tap = _python(node, token, self._values(node), kinds, controls, added)
                outputs = [
                    _cast(f"{tap}:{at}", kinds[at], x, f"{tap}/out{at}", added) for at, x in enumerate(codes)
                ]
                added.append(_joined(node, outputs, codes, [tap]))
            elif node.inputs:
                attrs = {**node.attrs.protos, "T": live.type_attribute(_BOOL), **live.giving(*codes)}
                added.append(make(name, node.op, node.inputs, node.controls, **attrs))
            else:
                added.append(constant(name, np.array(True), **live.giving(_BOOL)))
        return with_nodes(self._graph, added)

    def _after(self, name: str, handles: list[tuple[str, int]], added: list[Node]) -> list[str]:
        """A handle may come through one side of a Switch, so only a node that takes it shows whether it came."""
        copies = [
            make(f"{name}/ferry_handle{at}", "Identity", [tensor], T=live.type_attribute(code))
            for at, (tensor, code) in enumerate(handles)
        ]
        added += copies
        return [node.name for node in copies]

    def _values(self, node: Node) -> list[tuple[str, int]]:
        coded = ((tensor, live.type_code(self._graph, tensor)) for tensor in node.inputs)
        return [(tensor, live.without_ref(code)) for tensor, code in coded if not _is_handle(code)]


def _outputs(node: Node) -> list[str]:
    return [f"{node.name}:{at}" for at in range(len(live.type_codes(node)))]


def _is_handle(code: int) -> bool:
    return decode_dtype(code) == OPAQUE or (decode_dtype(code) == STRING and live.is_ref(code))


def _python(
    node: Node,
    token: str,
    values: list[tuple[str, int]],
    gives: list[int],
    controls: Collection[str],
    added: list[Node],
) -> str:
    name, kinds = f"{node.name}/ferry_tap", [_FLOAT if code == _BFLOAT else code for _, code in values]
    inputs = [_cast(x, code, kinds[at], f"{name}/in{at}", added) for at, (x, code) in enumerate(values)]
    types = {"Tin": live.types_attribute(kinds), "Tout": live.types_attribute(gives)}
    added.append(make(name, "PyFunc", inputs, list(controls), token=token, **types, **live.giving(*gives)))
    return name


def _cast(tensor: str, source: int, target: int, name: str, added: list[Node]) -> str:
    """Python gets bfloat16 as float32."""
    if source == target:
        return tensor
    types = {"SrcT": live.type_attribute(source), "DstT": live.type_attribute(target)}
    added.append(make(name, "Cast", [tensor], **types, **live.giving(target)))
    return f"{name}:0"


def _joined(node: Node, outputs: list[str], codes: list[int], controls: list[str]) -> Node:
    if not outputs:
        return make(node.name, "NoOp", (), controls, **live.giving())
    return make(
        node.name, "IdentityN", outputs, controls, T=live.types_attribute(codes), **live.giving(*codes)
    )
