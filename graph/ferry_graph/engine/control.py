"""Branches, v2 loops and function calls. The interpreter itself has Merge, and `blocks` the nodes of a v1 loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph import blocks, opsets
from ferry_graph.editing import constant, make
from ferry_graph.engine import bounds, branches, loops, merging
from ferry_graph.engine.context import Context, Memory
from ferry_graph.engine.interpreter import Edge, run_block, special
from ferry_graph.graph import Function, node_name
from ferry_graph.values import Tensor, Unsupported, is_static

MAX_CALL_DEPTH = 32

_block = lru_cache(256)(blocks.of_function)


@special("Identity", "RefIdentity", "IdentityN", "NextIteration", "RefNextIteration", refs=True)
@special("PlaceholderWithDefault", "LoopCond", "Print")
def identity(_: Context, *inputs: Any) -> list[Any]:
    return list(inputs)


@special("NoOp", "ControlTrigger", "Merge", "RefMerge", "TPUReplicateMetadata")
@special(*(op for op, used in opsets.REPORTERS.items() if not used))
def nothing(*_: Any) -> list[Any]:
    return []


@special("Assert")
def assertion(context: Context, condition: Tensor) -> list[Any]:
    if context.on_tpu:
        return []
    graph = context.trace.graph
    known = [
        graph.constant(name)
        for name in context.node.inputs[1:]
        if node_name(name) in graph.nodes and not context.path
    ]
    texts = [
        each.item().decode(errors="replace")
        for each in known
        if each is not None and each.dtype == object and each.size == 1
    ]
    context.check(
        condition.reshape(()), "assertion failed:" + "".join(f" [{text}]" for text in texts[:2] if text)
    )
    return []


@special("Switch", "RefSwitch", refs=True)
def switch(context: Context, value: Any, predicate: Tensor) -> list[Any]:
    predicate = context.value(predicate)
    if is_static(predicate):
        return [
            Edge(value, context.guard, context.after) if side == predicate else None for side in (False, True)
        ]
    return [Edge(value, context.given(predicate, side), context.after) for side in (False, True)]


def _inside(context: Context, function: str) -> tuple[blocks.Block, Context]:
    if context.path.count(":") > MAX_CALL_DEPTH:
        raise Unsupported(f"functions call each other more than {MAX_CALL_DEPTH} deep")
    outer = context.path or ("TPU:" if context.node.replicated else "")
    path = f"{outer}{context.node.name}:"
    used = context.attrs.get(blocks.USED)
    return _block(context.trace.graph.functions[function], used), replace(context, path=path)


@special("PartitionedCall", "StatefulPartitionedCall")
def call(context: Context, *inputs: Any) -> list[Any]:
    is_direct = context.node.op in context.trace.graph.functions
    block, inner = _inside(context, context.node.op if is_direct else context.attrs["f"])
    results = run_block(block, inner, inputs)
    context.after = inner.after
    return results


@special("SymbolicGradient")
def symbolic_gradient(context: Context, *inputs: Any) -> list[Any]:
    """The gradient of a `Defun`, which TensorFlow derives only when the graph runs."""
    block, inner = _inside(context, context.attrs["f"])
    count = len(block.parameters)
    values = [bounds.plain(context.value(each, resources=True)) for each in inputs]
    floats = {
        at: value for at, value in enumerate(values[:count]) if jnp.issubdtype(value.dtype, jnp.inexact)
    }

    def forward(floats: dict[int, Tensor]) -> Tensor:
        apart = replace(inner, trace=replace(context.trace, differentiable=True), memory=Memory({}, context))
        results = run_block(block, apart, [floats.get(at, value) for at, value in enumerate(values[:count])])
        pairs = zip(results, values[count:], strict=True)
        return sum(
            jnp.vdot(x, grad).astype(float) for x, grad in pairs if jnp.issubdtype(grad.dtype, jnp.inexact)
        )

    gradients = jax.grad(forward)(floats)
    return [
        gradients[at] if at in floats else np.zeros(values[at].shape, values[at].dtype) for at in range(count)
    ]


def _branches(context: Context, cases: Sequence[tuple[str, Tensor]], inputs: Sequence[Any]) -> list[Any]:
    """Each function with the condition for it. Exactly one of those holds."""
    results, after = {}, context.after
    for at, (function, condition) in enumerate(cases):
        if not is_static(condition) or condition:
            block, inner = _inside(context, function)
            inner.path += f"{function}/"
            inner.guard = context.guard if is_static(condition) else context.given(condition, True)
            run = partial(run_block, block, inner, [x[at] if isinstance(x, list) else x for x in inputs])
            is_skipped = not is_static(condition) and blocks.is_costly(block.items)
            results[at] = branches.only_if(inner, condition, True, run) if is_skipped else run()
            after |= inner.after
    context.after = after

    def merged(*values: Any) -> Any:
        # The branches' optionals hold unrelated things. Each is kept, for the same branch of the gradient's cond.
        if any(value is None or isinstance(value, tuple) for value in values):
            return [dict(zip(results, values, strict=True)).get(at) for at in range(len(cases))]
        chosen = values[0]
        for at, value in list(zip(results, values, strict=True))[1:]:
            chosen = merging.choose(cases[at][1], value, chosen)
        return chosen

    return list(map(merged, *results.values()))


@special("If", "StatelessIf")
def if_(context: Context, condition: Tensor, *inputs: Any) -> list[Any]:
    condition = bounds.plain(condition)
    taken = np.bool_(condition.size) if condition.ndim else condition.astype(bool)
    return _branches(
        context, [(context.attrs["then_branch"], taken), (context.attrs["else_branch"], ~taken)], inputs
    )


@special("Case")
def case(context: Context, index: Tensor, *inputs: Any) -> list[Any]:
    *others, last = context.attrs["branches"]
    index = bounds.plain(index)
    cases = [(function, index == at) for at, function in enumerate(others)]
    return _branches(context, [*cases, (last, (index < 0) | (index >= len(others)))], inputs)


@special("While", "StatelessWhile")
def while_(context: Context, *inputs: Any) -> list[Any]:
    (condition, _), (body, inner) = (_inside(context, context.attrs[name]) for name in ("cond", "body"))
    results = loops.run(inner, condition, body, inputs, run_block)
    context.after = inner.after
    return results


@special("For")
def for_(context: Context, *inputs: Any) -> list[Any]:
    """A while loop whose first variables are the counter, its limit and its step."""
    if any(bounds.plain(each).ndim for each in inputs[:3]):
        raise Unsupported("its start, limit and delta must be scalars")
    if len(context.trace.graph.functions[context.attrs["body"]].results) != len(inputs) - 3:
        raise Unsupported("its body does not return one value for each variable")
    names = [f"argument_{at}:0" for at in range(len(inputs))]
    counter, limit, step, *values = names
    made = [
        *(make(node_name(name), "_Arg") for name in names),
        make("left", "Sub", [limit, counter]),
        make("direction", "Sign", [step]),
        make("ahead", "Mul", ["left:0", "direction:0"]),
        constant("zero", np.array(0, np.int32)),
        make("again", "Greater", ["ahead:0", "zero:0"]),
        make("next", "Add", [counter, step]),
        make("body", "PartitionedCall", [counter, *values], f=context.node.attrs.protos["body"]),
    ]
    results = "next:0", limit, step, *(f"body:{at}" for at in range(len(values)))
    nodes = {node.name: node for node in made}
    condition, body = (
        blocks.of_function(Function(nodes, tuple(names), each, ())) for each in (("again:0",), results)
    )
    _, inner = _inside(context, context.attrs["body"])
    after = loops.run(inner, condition, body, inputs, run_block)
    context.after = inner.after
    return after[3:]


# The gradient of a v2 cond gets each branch's intermediate values as optionals.
@special("OptionalFromValue")
def optional(_: Context, *values: Any) -> list[Any]:
    return [tuple(map(merging.freeze, values))]


@special("OptionalNone", "FakeParam")
def absent(_: Context) -> list[Any]:
    return [None]


@special("OptionalGetValue")
def optional_value(context: Context, values: tuple[Any, ...] | None) -> list[Any]:
    if values is None:
        types = zip(context.attrs["output_shapes"], context.attrs["output_types"], strict=True)
        return [np.zeros(shape, dtype) for shape, dtype in types]
    return list(map(merging.thaw, values))
