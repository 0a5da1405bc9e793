"""The graph's optimizer slots, and their places in an Optax state."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ferry_graph import Graph, Step

# For each field of an Optax state, what TensorFlow's optimizers, Keras's and BERT's call that slot.
_FIELDS = {
    "mu": ("Adam", "AdamW", "Nadam", "adam_m", "m", "RMSProp/mg"),
    "nu": ("Adam_1", "AdamW_1", "Nadam_1", "adam_v", "v", "RMSProp", "rms"),
    "trace": ("Momentum", "momentum", "RMSProp_1"),
    "sum_of_squares": ("Adagrad", "accumulator"),
    "e_g": ("Adadelta", "accum_grad"),
    "e_x": ("Adadelta_1", "accum_var"),
}


def find(graph: Graph) -> dict[str, dict[str, str]]:
    """For each kind of slot, the variable that holds it for each weight. A slot is named after its weight."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name, variable in graph.variables.items():
        *scopes, kind = name.split("/")
        owners = (graph.variables.get("/".join(scopes[start:])) for start in range(len(scopes)))
        weight = next((x for x in owners if x and x.trainable and x.shape == variable.shape), None)
        if weight and not variable.trainable:
            found[kind][weight.name] = name
    return dict(found)


def kind_of(field: str, kinds: Collection[str]) -> str | None:
    return next((kind for kind in _FIELDS.get(field, ()) if kind in kinds), None)


def adam_count(step: Step, state: Mapping[str, Any], default: int) -> int:
    """TensorFlow's Adam keeps a power of beta in place of a count, and that starts anew if it was not saved."""
    beta = next((each.settings["beta2"] for each in step.optimizers if "beta2" in each.settings), None)
    powers = [float(state[name]) for name in state if re.search(r"beta2_power(_\d+)?$", name)]
    if beta and beta < 1 and powers and powers[0] > 1e-30:
        return round(math.log(powers[0]) / math.log(beta)) - 1
    return default


def visit(state: Any, change: Callable[[str, Any, Any], Any]) -> Any:
    """An Optax state in which each field is `change(its name, its value, its named tuple)`, innermost first."""

    def is_record(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields")

    def changed(node: Any) -> Any:
        if not is_record(node):
            return node
        fields = ((name, visit(getattr(node, name), change)) for name in node._fields)
        return type(node)(*(change(name, value, node) for name, value in fields))

    return jax.tree.map(changed, state, is_leaf=is_record)


def with_counts(state: Any, adam: int, number: int) -> Any:
    """A schedule counts the run's steps."""

    def counted(name: str, value: Any, record: Any) -> Any:
        is_count = name == "count" and hasattr(value, "dtype")
        return jnp.asarray(adam if hasattr(record, "nu") else number, value.dtype) if is_count else value

    return visit(state, counted)
