"""Runs a block's nodes in order, while JAX traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from ferry_graph import opsets
from ferry_graph.blocks import Block, Loop
from ferry_graph.engine import bounds, loops, merging, padding
from ferry_graph.engine.merging import Items
from ferry_graph.engine.site import Guard, Ref, Site
from ferry_graph.graph import Node, is_merge, node_name
from ferry_graph.ops import OPS
from ferry_graph.values import NotStatic, Padded, Unsupported, is_static

Function = TypeVar("Function", bound=Callable[..., Any])

# The ops that need more than their inputs' values. Each takes its site and its inputs, and returns a list.
SPECIAL: dict[str, Callable[..., list[Any]]] = {}
_PASS_REFS: set[str] = set()


def special(*names: str, refs: bool = False) -> Callable[[Function], Function]:
    """With `refs`, ref variables arrive unread."""

    def register(function: Function) -> Function:
        SPECIAL.update(dict.fromkeys(names, function))
        _PASS_REFS.update(names if refs else ())
        return function

    return register


class Flow(NamedTuple):
    """What an edge carries. A dead edge, in a branch that is known not to be taken, has None instead."""

    value: Any
    guard: Guard
    after: int


Flows = dict[str, Flow | None]  # by tensor, and by node for control edges


class AtNode(Exception):
    """Marks an `Unsupported` whose message already names its node."""


class _Refused(Unsupported, AtNode): ...


class _RefusedAsDynamic(NotStatic, AtNode): ...


def run_block(block: Block, site: Site, arguments: Sequence[Any] = ()) -> list[Any]:
    """The block's results. Afterwards `site` comes after every write in it."""
    flows = flows_of(block, site, arguments)
    results = []
    for name in block.results:
        if (flow := flows[name]) is None:
            raise Unsupported(f"{name} is in a branch that is not taken")
        results.append(replace(site, after=flow.after).value(flow.value))
    for item in block.items:
        if flow := flows.get(item.name):
            site.after |= flow.after
    return results


def flows_of(block: Block, site: Site, arguments: Sequence[Any] = ()) -> Flows:
    given = dict(site.trace.fed) if block.nodes is site.trace.graph.nodes else {}
    given |= {name: value for names, value in zip(block.parameters, arguments, strict=True) for name in names}
    flows = _Flows()
    for name, value in given.items():
        flows[name] = flows[node_name(name)] = Flow(value, site.guard, site.after)
    for item in block.items:
        try:
            with jax.named_scope(item.name):  # so that a jaxpr or a profile names the graph's nodes
                outputs = (
                    _run_loop(item, site, flows) if isinstance(item, Loop) else _run_node(item, site, flows)
                )
        except AtNode:
            raise
        except (Unsupported, ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
            # JAX's complaints about shapes and types come from the graph or from what it was fed.
            what = f"the loop {item.name}" if isinstance(item, Loop) else f"{item.name} ({item.op})"
            refused = _RefusedAsDynamic if isinstance(error, NotStatic) else _Refused
            raise refused(f"{what}: {str(error).strip().partition(chr(10))[0]}") from error
        flows |= {name: flow for name, flow in outputs.items() if name not in given}
    return flows


class _Flows(Flows):
    def __missing__(self, tensor: str) -> None:
        if self.get(node_name(tensor), True) is not None:
            raise Unsupported(f"there is no tensor {tensor}")


def _joined(site: Site, flows: Sequence[Flow], node: Node) -> Site:
    guard, after = site.guard, site.after
    for flow in flows:
        after |= flow.after
        guard = guard | flow.guard if flow.guard else guard
    return Site(site.trace, site.memory, site.path, site.loops, guard, after, node)


def _run_loop(loop: Loop, outer: Site, flows: Flows) -> Flows:
    edges = [flows[name] for name in (*loop.inputs, *loop.controls)]
    live = [flow for flow in edges if flow]
    if len(live) < len(edges):
        return dict.fromkeys(loop.exits)
    site = _joined(outer, live, loop.body.nodes[next(iter(loop.exits))])
    values = loops.run(
        site, loop.condition, loop.body, [flow.value for flow in live[: len(loop.inputs)]], run_block
    )
    outputs: Flows = {loop.name: Flow(None, site.guard, site.after)}
    for name, index in loop.exits.items():
        outputs[name] = outputs[f"{name}:0"] = Flow(values[index], site.guard, site.after)
    return outputs


def _run_node(node: Node, outer: Site, flows: Flows) -> Flows:
    if node.op in opsets.SOURCES:
        return {node.name: Flow(None, outer.guard, outer.after)}  # what is used of it has been fed
    inputs = [flows[name] for name in node.used_inputs]
    edges = inputs + [flows[name] for name in node.controls]
    live = [flow for flow in edges if flow]
    site = _joined(outer, live, node)
    if node.op == "ControlTrigger":  # which runs whichever way the branches went
        site.guard, results = outer.guard, []
    elif is_merge(node) and any(inputs):
        results = _merge(site, inputs)
    elif len(live) < len(edges):
        return {node.name: None}
    else:
        results = _evaluate(site, [flow.value for flow in live[: len(inputs)]])
    outputs: Flows = {node.name: Flow(None, site.guard, site.after)}
    for index, result in enumerate(results):
        is_flow = isinstance(result, Flow) or (result is None and node.op.endswith("Switch"))
        outputs[f"{node.name}:{index}"] = result if is_flow else Flow(result, site.guard, site.after)
    return outputs


def _merge(site: Site, inputs: Sequence[Flow | None]) -> list[Any]:
    """The input whose own branch was taken, and its index."""
    live = sorted(
        ((flow, index) for index, flow in enumerate(inputs) if flow), key=lambda pair: len(pair[0].guard)
    )
    site.guard = frozenset.intersection(*(flow.guard for flow, _ in live))
    (first, index), *others = live
    value, taken = site.value(first.value), np.int32(index)
    for flow, index in others:
        if own := flow.guard - site.guard:
            value = merging.choose(site.holds(own), site.value(flow.value), value)
            taken = merging.choose(site.holds(own), np.int32(index), taken)
    return [value, taken]


def _evaluate(site: Site, inputs: list[Any]) -> list[Any]:
    op = site.node.op
    if op in _PASS_REFS:
        return SPECIAL[op](site, *inputs)
    if op in site.trace.graph.functions:
        return SPECIAL["PartitionedCall"](site, *map(site.value, inputs))
    if op in SPECIAL:
        return SPECIAL[op](site, *map(site.value, inputs))
    if inputs and (isinstance(inputs[0], Items | tuple | list) or inputs[0] is None):
        return SPECIAL[f"{op} of a variant"](site, *inputs)
    updated = inputs[: OPS[op].updates]
    if not all(isinstance(each, Ref) for each in updated):
        raise Unsupported("it writes to something that is not a variable")
    values = [site.memory.read(ref.name) for ref in updated]
    results = compute(site, values + [site.value(each, resources=True) for each in inputs[len(updated) :]])
    if not updated:
        return results
    for ref, result in zip(updated, results, strict=True):
        site.write(ref.name, bounds.plain(result))
    return [] if updated[0].resource else updated[:1]


def compute(site: Site, inputs: list[Any]) -> list[Any]:
    """An op of the registry, on values that may be padded or bounded."""
    if padding.applies(site.node.op, inputs):
        return padding.run(site, inputs)
    results = site.call(inputs)
    if any(is_static(each) or isinstance(each, Padded) for each in results) or OPS[site.node.op].updates:
        return results
    return bounds.propagate(site.node.op, inputs, results, site.call)
