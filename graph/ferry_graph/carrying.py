"""A tensor of one step as an input of the next, by way of a variable, so that a checkpoint holds it too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ferry_core.errors import UserError
from ferry_graph import opsets
from ferry_graph.editing import ANY_SHAPE, constant, make, with_nodes
from ferry_graph.graph import Graph, Variable, node_name
from ferry_graph.inputs import describe

PREFIX = "ferry/graph/carried/"


def keeper(first: str) -> str:
    """The op that keeps the value for `first`."""
    return f"{PREFIX}{node_name(first)}/keep"


def carried(graph: Graph, states: Mapping[str, str]) -> Graph:
    """Each key is an initial state. It starts as zeros, and then is what its `keeper` last saw in the final state."""
    nodes, variables = [], dict(graph.variables)
    for first, last in states.items():
        node, given = graph.node(first), describe(graph, first)
        graph.node(last)
        dtype, name = given.dtype or node.attrs.get("T"), PREFIX + node.name
        shapes = (given.shape, describe(graph, last).shape)
        shape: Any = next((each for each in shapes if each and None not in each), None)
        if dtype is None or (shape is None and node.op in opsets.SOURCES):
            hint = "give it in --batches"
            raise UserError(
                f"leaves the shape of {first} open, so it cannot be carried", graph.path, hint=hint
            )
        # Where the rows are open, the variable starts as one zero, which the old initial state spreads.
        start = constant(f"{name}/zeros", np.zeros(shape or (), dtype))
        old = replace(start if shape else node, name=f"{name}/old")
        nodes += [
            start,
            old,
            make(name, "VariableV2", dtype=dtype, shape=shape or ANY_SHAPE),
            make(f"{name}/read", "Identity", [f"{name}:0"], T=dtype),
            make(node.name, "Add", [f"{old.name}:0", f"{name}/read:0"], T=dtype),
            make(keeper(first), "Assign", [f"{name}:0", last], T=dtype, validate_shape=False),
        ]
        variables[name] = Variable(
            name,
            dtype,
            shape,
            trainable=False,
            local=False,
            initial_value=f"{start.name}:0",
            saved_as=name,
            in_saver=False,
        )
    return replace(with_nodes(graph, nodes), variables=variables) if states else graph
