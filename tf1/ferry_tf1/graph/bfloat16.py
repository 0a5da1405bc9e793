"""A TPU computes on bfloat16 in float32, and rounds the result. TF 1.15's CPU rounds each term, or cannot."""

from __future__ import annotations

import functools
import re
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

_HALF, _FULL = tf.bfloat16.as_datatype_enum, tf.float32.as_datatype_enum
# Sums, and what Grappler would rewrite into an op without a kernel.
_ALWAYS = re.compile(
    r"Sum|Mean|BiasAddGrad|(Batch)?MatMul(V2)?|.*SegmentSum|L2Loss|.*Softmax.*|Add(N|V2)?|Sub|Mul|(Real)?Div|Pow"
)


def widen(definition: tf.GraphDef) -> None:
    """Put casts around those ops. Every tensor keeps its name."""
    ops = op_def_registry.get_registered_ops()
    for node in list(definition.node):
        types = {key for key, value in node.attr.items() if value.type == _HALF}
        if (
            types
            and node.op in ops
            and (_ALWAYS.fullmatch(node.op) or not _has_kernel(node.op, frozenset(types)))
        ):
            _widen(definition, node, ops[node.op], types)


@functools.lru_cache(maxsize=None)
def _has_kernel(op: str, types: frozenset[str]) -> bool:
    return any(
        kernel.device_type == "CPU"
        and all(_HALF in each.allowed_values.list.type for each in kernel.constraint if each.name in types)
        for kernel in kernels.get_registered_kernels_for_op(op).kernel
    )


def _widen(definition: tf.GraphDef, node: Any, op: Any, types: set[str]) -> None:
    def listed(arguments: Any) -> list[Any]:
        return [x for x in arguments for _ in range(node.attr[x.number_attr].i if x.number_attr else 1)]

    def cast(tensor: str, name: str, source: int, target: int) -> str:
        added = definition.node.add(name=f"{node.name}/ferry_{name}", op="Cast", input=[tensor])
        added.attr["SrcT"].type, added.attr["DstT"].type = source, target
        return added.name

    wide = definition.node.add()
    wide.CopyFrom(node)
    wide.name = f"{node.name}/ferry_float32"
    for key in types:
        wide.attr[key].type = _FULL
    for at, argument in enumerate(listed(op.input_arg)):
        if argument.type_attr in types:
            wide.input[at] = cast(node.input[at], f"input{at}", _HALF, _FULL)
    outputs = listed(op.output_arg)
    dtypes = [each.type or node.attr[each.type_attr].type for each in outputs]
    node.input[:] = [
        cast(f"{wide.name}:{at}", f"output{at}", _FULL, _HALF)
        if each.type_attr in types
        else f"{wide.name}:{at}"
        for at, each in enumerate(outputs)
    ]
    node.op = "IdentityN"
    node.ClearField("attr")
    node.attr["T"].list.type[:] = dtypes
