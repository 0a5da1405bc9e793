"""What a step would ask of a TPU and of a GPU."""

import re

import jax
import numpy as np

from ferry_graph.engine import Session, initial_state

# An accelerator emulates these on 64 bits, at great cost or not at all.
COSTLY = re.compile(
    r"stablehlo\.(sort|scatter|reduce_window|dot_general|bitcast_convert|multiply|divide|remainder)"
)


def blank_feeds(step):
    shards = [step.graph.shards] if step.graph.shards > 1 else []
    return step.feeds({each.name: np.zeros((*shards, *each.shape), each.dtype) for each in step.inputs})


def assert_native(step, feeds, variables=None):
    """No call back to the host, and no arithmetic on 64-bit arrays of a kind that the graph has none of."""
    session = Session(step.graph, {}, devices=jax.devices())
    variables = variables or initial_state(step.graph, step.variables)
    asked = {
        value.kind.replace("u", "i")
        for node in step.graph.with_functions(step.nodes)
        for key, value in node.attrs.items()
        if isinstance(value, np.dtype)
        and value.itemsize >= 8
        and (value.kind == "f" or node.output_shape() != ())
        if node.op not in ("VarHandleOp", "AssignAddVariableOp")
    }
    for platform in ("tpu", "cuda"):
        lowered = session.lower(step, variables, feeds, platform)
        assert not re.search(
            r"custom_call @\w*callback|stablehlo\.(send|recv|infeed|outfeed)", lowered.as_text()
        )
        wide = _wide(lowered.compiler_ir().operation) if platform == "tpu" else ()
        unasked = {
            (op.name, *re.findall(r"ferry_graph/([\w/.]+\":\d+)", str(op.location))[:1])
            for op, kind in wide
            if kind not in asked
        }
        assert not unasked, sorted(unasked)


def _wide(operation):
    for value in (*operation.operands, *operation.results):
        if "xf64>" in str(value.type) or (COSTLY.fullmatch(operation.name) and "f64>" in str(value.type)):
            yield operation, "f"
        elif COSTLY.fullmatch(operation.name) and re.search(r"\dxu?i64>", str(value.type)):
            yield operation, "i"
    for region in operation.regions:
        for block in region:
            for each in block:
                yield from _wide(each.operation)
