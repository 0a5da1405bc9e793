"""Channels-first ops between transposes, because TF 1.15's CPU has only channels-last kernels for them."""

from __future__ import annotations

import re

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from ferry_graph.editing import INT32, constant, make, with_nodes
from ferry_graph.graph import Graph, Node
from ferry_graph.passes.ungrouping import ungrouped

_LAST = {"NCHW": "NHWC", "NCDHW": "NDHWC"}
# A letter for each leading input, and then for the first output. x is an image, s has a number for each axis,
# and - does not depend on the layout. BiasAdd and its gradient take either layout.
_LAYOUTS = {
    r"Conv[23]D|DepthwiseConv2dNative|(Max|Avg)Pool(3D)?|DepthToSpace|SpaceToDepth|FusedBatchNorm(V.)?": "x>x",
    r"(Conv[23]D|DepthwiseConv2dNative)BackpropInput(V2)?": "s-x>x",
    r"(Conv[23]D|DepthwiseConv2dNative)BackpropFilter(V2)?": "x-x>-",
    r"AvgPool(3D)?Grad": "sx>x",
    r"MaxPoolV2": "xss>x",
    r"MaxPool(3D)?Grad(Grad)?": "xxx>x",
    r"MaxPoolGrad(Grad)?V2": "xxxss>x",
    r"FusedBatchNormGrad(V.)?": "xx>x",
}
_FOR_EACH_AXIS = ("strides", "ksize", "dilations", "explicit_paddings")


def channels_last(graph: Graph) -> Graph:
    """Every tensor keeps its name and its value. The ops inside functions stay as they are.

    Convolutions also lose their groups, which that CPU lacks in either layout.
    """
    graph = ungrouped(graph)
    added = [each for node in graph.nodes.values() if is_channels_first(node) for each in _wrapped(node)]
    return with_nodes(graph, added) if added else graph


def is_channels_first(node: Node) -> bool:
    """Whether the node is one that `channels_last` replaces."""
    return node.attrs.get("data_format") in _LAST and _layout(node) is not None


def _layout(node: Node) -> str | None:
    return next((layout for pattern, layout in _LAYOUTS.items() if re.fullmatch(pattern, node.op)), None)


def _wrapped(node: Node) -> list[Node]:
    takes, gives = str(_layout(node)).split(">")
    old = node.attrs["data_format"]
    there = np.array([old.index(axis) for axis in _LAST[old]], INT32)
    mark = {"_tpu_replicate": node.attrs["_tpu_replicate"]} if node.replicated else {}
    added: list[Node] = []

    def add(name: str, op: str, inputs: list[str], **attrs: object) -> str:
        added.append(make(f"{node.name}/ferry_{name}", op, inputs, node.controls, **attrs | mark))
        return f"{added[-1].name}:0"

    # The control edges put the constants in the node's loop.
    anchor = add("anchor", "Shape", [node.inputs[takes.index("x")]], T=node.attrs["T"]).removesuffix(":0")
    forth, back = f"{node.name}/ferry_forth", f"{node.name}/ferry_back"
    added.append(constant(forth, there, [anchor], **mark))
    added.append(constant(back, np.argsort(there).astype(INT32), [anchor], **mark))

    inputs = list(node.inputs)
    for at, role in enumerate(takes):
        if role == "x":
            inputs[at] = add(f"input{at}", "Transpose", [inputs[at], f"{forth}:0"], T=node.attrs["T"])
        elif role == "s":
            sizes = node.attrs.get("Tshape", INT32)
            inputs[at] = add(
                f"input{at}", "Gather", [inputs[at], f"{forth}:0"], Tparams=sizes, Tindices=INT32
            )

    attrs = {key: node.attrs.protos[key] for key in node.attrs if not key.startswith("_")}
    for key in attrs.keys() & _FOR_EACH_AXIS:
        moved = (
            np.array(node.attrs[key], np.int64).reshape(len(there), -1)[there]
            if node.attrs[key]
            else there[:0]
        )
        attrs[key] = AttrValue(list={"i": moved.ravel().tolist()})
    first = add("nhwc", node.op, inputs, **attrs | {"data_format": _LAST[old]})

    dtypes = _output_types(node)
    outputs = [f"{node.name}/ferry_nhwc:{at}" for at in range(len(dtypes))]
    if gives == "x":
        outputs[0] = add("output", "Transpose", [first, f"{back}:0"], T=node.attrs["T"])
    return [*added, make(node.name, "IdentityN", outputs, T=AttrValue(list={"type": dtypes}), **mark)]


def _output_types(node: Node) -> list[int]:
    protos = node.attrs.protos
    if not node.op.startswith("FusedBatchNorm"):
        return [protos["T"].type]
    statistics = protos["U" if "U" in node.attrs else "T"].type
    return [protos["T"].type, *[statistics] * (5 if node.op == "FusedBatchNormV3" else 4)]
