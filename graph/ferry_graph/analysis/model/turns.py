"""What a step differentiates. Losses whose gradients meet, as those of a GPU's towers do, are one objective.

Objectives that train apart, as a GAN's two do, take turns.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ferry_graph import opsets
from ferry_graph.analysis.model.updates import Unrecognized
from ferry_graph.graph import ALIASES, Graph, Node, node_name

_SEED = re.compile(r".*gradients(_\d+)?/(Fill(_\d+)?|grad_ys_\d+)")


@dataclass(frozen=True)
class Turn:
    objective: tuple[str, ...]  # the tensors whose sum is differentiated
    writes: frozenset[str]  # the nodes that write what follows from their gradients


def find_turns(graph: Graph, nodes: Sequence[Node]) -> list[Turn]:
    found: list[Turn] = []
    for seed in (node for node in nodes if node.op != "Const" and _SEED.fullmatch(node.name)):
        reached = {seed.name}
        for name in (todo := [seed.name]):
            users = (x for x in graph.consumers[name] if name in map(node_name, x.inputs))
            todo += (new := {x.name for x in users} - reached)
            reached |= new
        if not (writes := frozenset(x.name for x in nodes if x.name in reached and opsets.writes(x.op))):
            continue
        if seed.op != "Fill":
            raise Unrecognized(f"gives tf.gradients its own grad_ys, at {seed.name}")
        met = [each for each in found if each.writes & writes]
        objective = (*(x for each in met for x in each.objective), *_differentiated(graph, seed))
        found = [*(x for x in found if x not in met), Turn(objective, writes.union(*(x.writes for x in met)))]
    if not found:
        raise Unrecognized("never calls tf.gradients")
    return found


def _differentiated(graph: Graph, seed: Node) -> list[str]:
    """`tf.gradients` names each of its ops after the one that it differentiates."""
    prefix, names = seed.name.rpartition("/")[0] + "/", dict[str, None]()
    for user in (reached := list(graph.consumers[seed.name])):
        match = re.match(r"(.+?)_grad(_\d+)?/", user.name.removeprefix(prefix))
        if match and match[1] in graph.nodes:
            names[match[1]] = None
        elif user.op in ALIASES:
            reached += graph.consumers[user.name]
    # A sum hands the seed on to its terms.
    inner = {node.name for name in names for node in graph.needed(graph.nodes[name].inputs)}
    return [f"{name}:0" for name in names if name not in inner]
