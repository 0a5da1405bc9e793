"""Runs single ops on TF 1.15, for `op_cases`. Python 3.7."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import test_util


def run(cases):
    """For each case: its NodeDef, the value of each input, and TensorFlow's outputs and variables afterwards."""
    removed = tf.get_default_graph()._get_op_def(cases[0][0]).deprecation.version
    if removed:  # only old graphs may hold it
        test_util.set_producer_version(tf.get_default_graph(), removed - 1)
    feeds, built = {}, []
    for op, arguments in cases:
        given, variables = {}, []

        def build(argument, op=op, given=given, variables=variables):
            kind, value = argument
            if kind == "list":
                return [build(each) for each in value]
            if kind == "attribute":
                return tf.as_dtype(value.name) if isinstance(value, np.dtype) else value
            tensor = tf.placeholder(tf.as_dtype(value.dtype.name), value.shape)
            feeds[tensor] = value.copy()  # the Inplace ops write into an array that happens to be aligned
            if kind == "variable":
                resource = op.startswith(("Resource", "Stateful")) or op.endswith("VariableOp")
                variables.append(tf.Variable(tensor, use_resource=resource))
                tensor = variables[-1].handle if resource else variables[-1]._ref()
            given[tensor.name] = argument
            return tensor

        keywords = {name: build(argument) for name, argument in arguments.items()}
        getattr(tf.raw_ops, op)(**keywords)
        graph = tf.get_default_graph()
        node = graph._nodes_by_id[graph._last_id]
        inputs = [given.get(each.name) or ("const", tf.get_static_value(each)) for each in node.inputs]
        built.append((node, inputs, variables))

    config = tf.ConfigProto(inter_op_parallelism_threads=-1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Session(config=config) as session:
        session.run(tf.global_variables_initializer(), feeds)
        outputs = session.run([(node, node.outputs) for node, _, _ in built], feeds)
        after = session.run([variables for _, _, variables in built])
    return [
        (
            node.node_def.SerializeToString(),
            inputs,
            variables + results
            if node.type.startswith(("Stateful", "ResourceCountUpTo", "CountUpTo"))
            else variables or results,
        )
        for (node, inputs, _), (_, results), variables in zip(built, outputs, after)
    ]


def typed_by_t(serialized):
    """For each node, which inputs and outputs have the type `T`; None if `T` cannot have 16 bits."""
    found = []
    for node in map(tf.NodeDef.FromString, serialized):
        definition = tf.get_default_graph()._get_op_def(node.op)
        allowed = [each.allowed_values.list.type for each in definition.attr if each.name == "T"]
        narrows = allowed and (
            not allowed[0] or {tf.bfloat16, tf.float16} & set(map(tf.as_dtype, allowed[0]))
        )

        def flags(arguments, node=node):
            counts = [node.attr[each.number_attr].i if each.number_attr else 1 for each in arguments]
            return [
                each.type_attr in ("T", "TInput")
                for each, count in zip(arguments, counts)
                for _ in range(count)
            ]

        narrows = narrows and node.attr["T"].type == tf.float32
        found.append((flags(definition.input_arg), flags(definition.output_arg)) if narrows else None)
    return found
