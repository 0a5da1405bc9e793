"""Grouped convolutions as plain ones, because TF 1.15's CPU has no kernel for groups.

The filter becomes block-diagonal, which costs as many times the work as there are groups. Their number may depend on
the data, as in StyleGAN2, which has a group for each image.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ferry_graph.editing import INT32, constant, make, with_nodes
from ferry_graph.graph import Graph, Node, output_index

_OPS = ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")


def ungrouped(graph: Graph) -> Graph:
    """Every tensor keeps its name and its value."""
    added = [x for node in graph.of_type(*_OPS) if _may_have_groups(graph, node) for x in _Dense(node).nodes]
    return with_nodes(graph, added) if added else graph


def _channel_axis(node: Node) -> int:
    return 1 if node.attrs.get("data_format") == "NCHW" else 3


def _may_have_groups(graph: Graph, node: Node) -> bool:
    """Unless the recorded shapes rule it out. A graph without them is taken to have none."""
    own = f"{node.name}:0"
    image = own if node.op == "Conv2DBackpropInput" else node.inputs[0]
    kernel = own if node.op == "Conv2DBackpropFilter" else node.inputs[1]
    shapes = [graph.node(each).output_shape(output_index(each)) for each in (image, kernel)]
    channels, taken = shapes[0] and shapes[0][_channel_axis(node)], shapes[1] and shapes[1][2]
    return "_output_shapes" in node.attrs and (channels is None or channels != taken)


class _Dense:
    def __init__(self, node: Node) -> None:
        self._node, self._dtype = node, node.attrs["T"]
        self._mark = {"_tpu_replicate": node.attrs["_tpu_replicate"]} if node.replicated else {}
        self.nodes: list[Node] = []
        first, second, *rest = node.inputs
        is_of_input, is_of_filter = node.op == "Conv2DBackpropInput", node.op == "Conv2DBackpropFilter"
        self._add("Shape", node.inputs[-1], T=self._dtype)  # after which the constants lie in the node's loop
        image = first if is_of_input else self._add("Shape", first, T=self._dtype)
        kernel = second if is_of_filter else self._add("Shape", second, T=self._dtype)
        height, width, taken, given = (self._size(kernel, axis) for axis in range(4))
        channels = self._size(image, _channel_axis(node))
        groups = self._add("FloorDiv", channels, taken)
        mask = self._mask(channels, given, groups)
        if not is_of_filter:
            one = self._constant(1)
            tiled = self._add("Tile", second, self._pack(one, one, groups, one), T=self._dtype)
            self.nodes.append(
                replace(node, inputs=(first, self._add("Mul", tiled, mask, T=self._dtype), *rest))
            )
            return
        sizes = self._pack(height, width, channels, given)
        self.nodes.append(replace(node, name=f"{node.name}/ferry_dense", inputs=(first, sizes, *rest)))
        masked = self._add("Mul", f"{node.name}/ferry_dense:0", mask, T=self._dtype)
        blocks = self._add("Reshape", masked, self._pack(height, width, groups, taken, given), T=self._dtype)
        axis = self._constant(2)
        self.nodes.append(make(node.name, "Sum", [blocks, axis], T=self._dtype, **self._mark))

    def _mask(self, channels: str, given: str, groups: str) -> str:
        """1 where an input channel and an output channel are of one group."""

        def group_of_each(count: str) -> str:
            places = self._add("Range", self._constant(0), count, self._constant(1), Tidx=INT32)
            return self._add("FloorDiv", places, self._add("FloorDiv", count, groups))

        rows = self._add("ExpandDims", group_of_each(channels), self._constant(1))
        same = self._add("Equal", rows, group_of_each(given))
        return self._add("Cast", same, SrcT=np.dtype(bool), DstT=self._dtype)

    def _size(self, shape: str, axis: int) -> str:
        return self._add("Gather", shape, self._constant(axis), Tparams=INT32, Tindices=INT32)

    def _pack(self, *sizes: str) -> str:
        return self._add("Pack", *sizes, N=len(sizes), T=INT32)

    def _constant(self, value: int) -> str:
        self.nodes.append(constant(self._name(), np.array(value, INT32), [self.nodes[0].name], **self._mark))
        return f"{self.nodes[-1].name}:0"

    def _add(self, op: str, *inputs: str, **attrs: Any) -> str:
        self.nodes.append(make(self._name(), op, inputs, **(attrs or {"T": INT32}), **self._mark))
        return f"{self.nodes[-1].name}:0"

    def _name(self) -> str:
        return f"{self._node.name}/ferry_group{len(self.nodes)}"
