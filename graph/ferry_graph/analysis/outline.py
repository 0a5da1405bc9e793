"""`ferry inspect --outline`: a graph's model as its scopes, with repeated blocks folded. Nothing is run."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ferry_core.errors import UserError
from ferry_graph import Graph, Node, opsets
from ferry_graph.analysis import dropout
from ferry_graph.analysis.inputs import find_inputs
from ferry_graph.analysis.layers import Describer
from ferry_graph.analysis.step import some_step
from ferry_graph.graph import node_name
from ferry_graph.protos import PartialShape

# Scopes that TensorFlow's own functions open. They are parts of their layer.
_INNER = re.compile(
    r"(moments|batchnorm|dropout|Tensordot|embedding_lookup|kernel|weights|Regularizer|l2_\w+)(_\d+)?"
)
_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike")
_COLUMN = 36


@dataclass(frozen=True)
class Scope:
    name: str
    steps: Sequence[str] = ()
    weights: Mapping[str, PartialShape] = field(default_factory=dict)
    output: PartialShape = None
    scopes: Sequence[Scope] = ()
    repeats: Sequence[str] = ()  # the names of the scopes after it that are alike

    def lines(self, depth: int = 0) -> Iterator[str]:
        name = self.name + (f" .. {self.repeats[-1]}, {len(self.repeats) + 1} times" if self.repeats else "")
        if len(self.scopes) == 1 and not (self.steps or self.weights or self.repeats):
            yield from replace(self.scopes[0], name=f"{name}/{self.scopes[0].name}").lines(depth)
            return
        weights = ", ".join(f"{key} {_shown(shape)}" for key, shape in self.weights.items())
        steps = ", ".join(self.steps) + f" -> {_shown(self.output)}" * bool(
            self.steps and self.output is not None
        )
        yield f"{'  ' * depth + name:{_COLUMN}}  {'; '.join(filter(None, [steps, weights]))}".rstrip()
        for scope in self.scopes:
            yield from scope.lines(depth + 1)


@dataclass(frozen=True)
class Outline:
    inputs: Sequence[str]
    scopes: Sequence[Scope]
    loss: str
    optimizers: Sequence[str]

    def lines(self) -> list[str]:
        """A scope has a line for each stretch of its nodes, so the lines are in the order of computation."""
        model = [line for scope in self.scopes for line in scope.lines()]
        ends = [f"loss {self.loss}", *(f"optimizer {each}" for each in self.optimizers)]
        return [*(f"input {each}" for each in self.inputs), "", *model, "", *ends]


def outline(graph: Graph) -> Outline:
    ends, optimizers = _last_results(graph), []
    with contextlib.suppress(UserError):  # a graph for serving has no step
        step, choices = some_step(graph)
        ends = list(choices["loss"].choices) or ends if "loss" in choices else [step.loss]
        optimizers = [
            ", ".join([each.name, *(f"{name} {value}" for name, value in each.settings.items())])
            + f", with its rate from {each.learning_rate}"
            * ("learning_rate" not in each.settings and bool(each.learning_rate))
            for each in step.optimizers
        ]
    nodes = graph.needed(ends)
    describer = Describer(graph, computed := _computed(graph, nodes), list(dropout.find(graph, nodes)))
    shown = [node for node in nodes if node.name in computed and node.op not in opsets.SOURCES]
    inputs = [
        " ".join(filter(None, [x.name, x.dtype.name if x.dtype else "", _shown(x.shape), x.feature]))
        for x in find_inputs(graph, ends)
    ]
    paths = [(_path(node), node) for node in shown if not _is_read(graph, node)]
    return Outline(inputs, _scopes(graph, describer, paths, ""), ", ".join(ends), optimizers)


def _last_results(graph: Graph) -> list[str]:
    """The results that nothing reads, and that follow from an input."""
    fed: set[str] = set()
    for node in graph.nodes.values():
        if node.op in opsets.SOURCES or fed.intersection(map(node_name, node.inputs)):
            fed.add(node.name)
    ends = (x for x in graph.nodes.values() if x.name in fed and x.inputs and not graph.consumers[x.name])
    return [
        f"{x.name}:0"
        for x in ends
        if not opsets.writes(x.op) and not x.name.startswith(("save", "gradients"))
    ]


def _computed(graph: Graph, nodes: Sequence[Node]) -> set[str]:
    found: set[str] = set()
    for node in (*nodes, *nodes):  # twice, for what comes round a loop
        kind = getattr(node.attrs.get("DstT") or node.attrs.get("T"), "kind", "f")
        is_given = node.op in opsets.SOURCES or node.name in graph.variables
        follows = node.op not in _SHAPES and not found.isdisjoint(map(node_name, node.inputs))
        if is_given or (follows and (kind in "fV" or node.op in ("Reshape", "OneHot", "ExpandDims"))):
            found.add(node.name)
    return found


def _is_read(graph: Graph, node: Node) -> bool:
    return (
        node_name(graph.origin(node.name, ("Identity", "ReadVariableOp", "Enter", "RefEnter")))
        in graph.variables
    )


def _path(node: Node) -> list[str]:
    return list(itertools.takewhile(lambda scope: not _INNER.fullmatch(scope), node.name.split("/")[:-1]))


def _scopes(
    graph: Graph, describer: Describer, paths: Sequence[tuple[list[str], Node]], prefix: str
) -> list[Scope]:
    scopes: list[Scope] = []
    for name, members in itertools.groupby(paths, lambda pair: pair[0][0] if pair[0] else ""):
        inside = [(path[1:], node) for path, node in members]
        if name and any(path for path, _ in inside):
            scope = Scope(name, scopes=_scopes(graph, describer, inside, f"{prefix}{name}/"))
        else:
            scope = _layer(
                graph, describer, name, [node for _, node in inside], prefix + f"{name}/" * bool(name)
            )
        if not (scope.steps or scope.weights or scope.scopes):
            continue
        if scopes and name and _pattern(scopes[-1]) == _pattern(scope):
            scopes[-1] = replace(scopes[-1], repeats=[*scopes[-1].repeats, name])
        else:
            scopes.append(scope)
    return scopes


def _layer(graph: Graph, describer: Describer, name: str, nodes: Sequence[Node], prefix: str) -> Scope:
    read = (
        graph.origin(x, ("Identity", "ReadVariableOp", "Enter", "RefEnter"))
        for node in nodes
        for x in node.inputs
    )
    variables = (graph.variables[each] for each in map(node_name, read) if each in graph.variables)
    weights = {each.name.removeprefix(prefix): each.shape for each in variables}
    return Scope(name or ".", describer.steps(nodes), weights, nodes[-1].output_shape())


def _pattern(scope: Scope) -> object:
    """What stays the same from one block to the next."""
    weights = [(re.sub(r"\d+", "", name), shape) for name, shape in scope.weights.items()]
    inner = [(_pattern(each), len(each.repeats)) for each in scope.scopes]
    return re.sub(r"_?\d+", "", scope.name), scope.steps, weights, scope.output, inner


def _shown(shape: PartialShape) -> str:
    return "" if shape is None else str(list(shape)).replace("None", "?")
