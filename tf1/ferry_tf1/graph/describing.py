"""A graph's new nodes, with what only TensorFlow knows about them. `ferry_graph.live` reads these notes."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph, WhileCondFuncGraph

from ferry_core.scripts import Growth


class Describer:
    def __init__(self, graph: tf.Graph) -> None:
        self._graph, self._version = graph, 0
        self._functions: set[str] = set()

    def growth(self) -> Growth | None:
        """Since the last call."""
        graph = self._graph
        with graph._session_run_lock():  # so that no other thread is in the middle of a cond or a loop
            version, functions = graph.version, dict(graph._functions)
            if version == self._version:
                return None
            definition = tf.GraphDef(versions=graph.graph_def_versions)
            for op in filter(None, map(graph._nodes_by_id.get, range(self._version + 1, version + 1))):
                _describe(op, definition.node.add(), op.type in functions)
        for name in functions.keys() - self._functions:
            definition.library.function.append(functions[name].definition)
            _note_types(definition.library.function[-1], getattr(functions[name], "graph", None))
            if functions[name].grad_func_name:
                definition.library.gradient.add(
                    function_name=name, gradient_func=functions[name].grad_func_name
                )
        self._version, self._functions = version, set(functions)
        registered = op_def_registry.get_registered_ops()
        called = {node.op for each in functions.values() for node in each.definition.node_def}
        return Growth(
            definition.SerializeToString(),
            frozenset(
                each.name.partition(":")[0] for each in graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
            ),
            frozenset(op for op in called & registered.keys() if registered[op].is_stateful),
        )


def _note_types(function: Any, graph: Any) -> None:
    """The body of a TPU's loop becomes part of the graph."""
    if isinstance(graph, (WhileBodyFuncGraph, WhileCondFuncGraph)):
        parameters = {each.op for each in graph.inputs}
        ops = [op for op in graph.get_operations() if op not in parameters]
        for node, op in zip(function.node_def, ops):  # by their order, since some are renamed
            _note_outputs(op, node)


def _note_outputs(op: tf.Operation, node: Any) -> None:
    node.attr["_dtypes"].list.type[:] = [each.dtype.as_datatype_enum for each in op.outputs]
    node.attr["_dtypes"].list.SetInParent()


def _describe(op: tf.Operation, node: Any, is_function: bool) -> None:
    node.CopyFrom(op.node_def)
    _note_outputs(op, node)
    node.attr["_output_shapes"].list.Clear()
    node.attr["_output_shapes"].list.shape.extend(each.shape.as_proto() for each in op.outputs)
    if op._is_stateful:
        node.attr["_stateful"].b = True
    if not is_function and not _has_cpu_kernel(op.type):
        node.attr["_no_cpu_kernel"].b = True


@functools.lru_cache(maxsize=None)
def _has_cpu_kernel(op: str) -> bool:
    return any(
        each.device_type in ("CPU", "DEFAULT") for each in kernels.get_registered_kernels_for_op(op).kernel
    )
