"""`ferry inspect --outline`: a graph's layers by their scopes, with repeated blocks folded. Nothing is run."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ferry_core.errors import UserError
from ferry_graph import opsets
from ferry_graph.analysis import model
from ferry_graph.analysis.model import layers, patterns, terms
from ferry_graph.analysis.model.lifting import Lifter
from ferry_graph.analysis.model.recipe import Reader
from ferry_graph.analysis.model.sizes import (
    Size,
)
from ferry_graph.analysis.model.terms import Term
from ferry_graph.analysis.model.updates import Unrecognized
from ferry_graph.analysis.step import some_step
from ferry_graph.graph import Graph, node_name
from ferry_graph.inputs import find_inputs
from ferry_graph.protos import PartialShape

# Scopes that TensorFlow's own functions open. They are parts of their layer.
_INNER = re.compile(
    r"(moments|batchnorm|dropout|Tensordot|einsum|embedding_lookup|cond|xentropy|\w*WithLogits)(_\d+)?"
)
_SILENT = ("reshape", "transpose", "broadcast", "cast", "item", "carry", "row")
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "less": "<", "greater": ">"}
_SIGNS |= {"less_equal": "<=", "greater_equal": ">=", "logical_and": "and"}
_WORDS = {
    "mul": "multiply",
    "div": "divide",
    "sub": "subtract",
    "matmul": "matrix product",
    "scan": "end of the loop",
    "sparse_cross_entropy": "softmax cross-entropy",
    "cross_entropy": "softmax cross-entropy",
    "adam": "Adam",
    "rms": "RMSProp",
    "decay": "add weight decay",
    "rate": "scale by the rate",
    "Embed": "embedding",
    "Conv": "convolution",
    "LSTMCell": "LSTM cell",
    "shard_sum": "sum over shards",
    "accumulated": "sum over the step's calls",
    "global norm": "clip by global norm",
    "norm": "clip each by its norm",
}
_COLUMN = 36


@dataclass(frozen=True)
class Scope:
    name: str
    sources: Sequence[str] = ()  # what it reads, unless that is only the scope before it
    steps: Sequence[str] = ()
    weights: Mapping[str, PartialShape] = field(default_factory=dict)
    output: PartialShape = None
    scopes: Sequence[Scope] = ()
    repeats: Sequence[str] = ()  # the names of the scopes after it that are alike

    def lines(self, depth: int = 0) -> Iterator[str]:
        name = self.name + (f" .. {self.repeats[-1]}, {len(self.repeats) + 1} times" if self.repeats else "")
        parts = [f"from {', '.join(self.sources)}:"] if self.sources else []
        parts += [f"{', '.join(self.steps)} -> {_shown(self.output)}"] if self.steps else []
        weights = ", ".join(f"{key} {_shown(shape)}" for key, shape in self.weights.items())
        yield f"{'  ' * depth + name:{_COLUMN}}  {'; '.join(filter(None, [' '.join(parts), weights]))}".rstrip()
        for scope in self.scopes:
            yield from scope.lines(depth + 1)


@dataclass(frozen=True)
class Outline:
    inputs: Sequence[str]
    scopes: Sequence[Scope]
    loss: str
    optimizers: Sequence[str]  # what is done with the gradients, in order

    def lines(self) -> list[str]:
        found = [line for scope in self.scopes for line in scope.lines()]
        ends = [f"loss {self.loss}", *(f"optimizer {each}" for each in self.optimizers)]
        return [*(f"input {each}" for each in self.inputs), "", *found, "", *ends]


def outline(graph: Graph) -> Outline:
    """As the model trains: every flag that it could be fed is on."""
    flags = graph.of_type("Placeholder", "PlaceholderWithDefault")
    modes = {
        f"{x.name}:0": np.array(True)
        for x in flags
        if x.attrs["dtype"] == terms.BOOL and not x.attrs.get("shape")
    }
    ends, optimizers, found = _last_results(graph), [], None
    with contextlib.suppress(UserError):  # a graph for serving has no step
        step, choices = some_step(graph)
        ends = list(choices["loss"].choices) or ends if "loss" in choices else [step.loss]
        optimizers = [_settings(each.name, each.settings) for each in step.optimizers]
        with contextlib.suppress(Unrecognized):
            reader = Reader(replace(step, constants={**modes, **step.constants}), None)
            ends = [tensor for objective in reader.losses()[0] for tensor in objective]
            found = model.find_model(reader.lift, ends, step.nodes)
            optimizers = [
                _settings(each.name, each.settings)
                + (
                    f", for {len(chosen)} of {len(recipe.updates)} weights"
                    if len(chosen) < len(recipe.updates)
                    else ""
                )
                for recipe in reader.recipes(found, any_calls=True)
                for each, chosen in recipe.stages.items()
            ]
    found = found or model.find_model(Lifter(graph, model.given(modes)), ends, list(graph.nodes.values()))
    inputs = [
        " ".join(filter(None, [x.name, x.dtype.name if x.dtype else "", _shown(x.shape), x.feature]))
        for x in find_inputs(graph, ends)
    ]
    ordered = terms.walk(found.results)
    shown = [x for x in ordered if (x.is_activation or x.op == "layer") and x.op not in _SILENT]
    scopes = _Scopes(graph, shown).of([(_path(term), term) for term in shown], {})
    return Outline(inputs, scopes, ", ".join([*ends, *_penalties(ordered)]), optimizers)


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


def _penalties(ordered: Sequence[Term]) -> list[str]:
    users, counts = terms.users(ordered), Counter[str]()
    for term in (x for x in ordered if x.op in ("l2_loss", "sum") and x.sources == {"weight"}):
        scaled = next((user for user in users[term] if user.op == "mul"), term)
        kind = "half the sum of squares" if term.op == "l2_loss" else f"the sum of {term.args[0].op}"
        counts[f"{patterns.scaling(scaled)[1]:g} times {kind}"] += 1
    return [
        f"with {what} of {count} {'weights' if count > 1 else 'weight'}" for what, count in counts.items()
    ]


def _path(term: Term) -> list[str]:
    return list(itertools.takewhile(lambda scope: not _INNER.fullmatch(scope), term.name.split("/")[:-1]))


class _Scopes:
    def __init__(self, graph: Graph, shown: Sequence[Term]) -> None:
        self._graph, self._shown = graph, set(shown)

    def _read_by(self, own: Sequence[Term]) -> list[Term]:
        """The terms that have a line of their own, and the inputs."""
        behind = terms.walk((arg for term in own for arg in term.args), self._shown.__contains__)
        return [term for term in behind if (term in self._shown or term.op == "input") and term not in own]

    def of(self, paths: Sequence[tuple[list[str], Term]], outside: Mapping[Term, str]) -> list[Scope]:
        """`outside` has the names for what the enclosing scope reads."""
        scopes: list[Scope] = []
        labels, previous = dict(outside), list[Term]()
        for name, own, inside in self._groups(paths):
            read = self._read_by(own)
            named = {x: labels.get(x) or x["input"].feature or node_name(x["input"].name) for x in read}
            is_chain = all(x in previous for x in read) or (not previous and set(named.values()) == {"input"})
            sources = [] if is_chain else list(dict.fromkeys(named.values()))
            if any(path for path, _ in inside):
                passed = {
                    x: "input" if x in previous or (not previous and x.is_activation) else f"../{label}"
                    for x, label in named.items()
                    if x.op != "input"
                }
                inner = self.of(inside, passed)
                is_wrapper = len(inner) == 1 and not inner[0].repeats
                scope = (
                    replace(inner[0], name=f"{name}/{inner[0].name}", sources=sources)
                    if is_wrapper
                    else Scope(name, scopes=inner)
                )
            else:
                scope = self._line(name, own, sources)
                wishes = (
                    scope.name if count == 1 else f"{scope.name} #{count}" for count in itertools.count(1)
                )
                scope = replace(scope, name=next(x for x in wishes if all(x != each.name for each in scopes)))
            labels |= dict.fromkeys(own, scope.name)
            previous = own
            if scopes and name and _pattern(scopes[-1]) == _pattern(scope):
                scopes[-1] = replace(scopes[-1], repeats=[*scopes[-1].repeats, name])
            else:
                scopes.append(scope)
        return scopes

    def _groups(
        self, paths: Sequence[tuple[list[str], Term]]
    ) -> Iterator[tuple[str, list[Term], list[tuple[list[str], Term]]]]:
        """A line holds a chain of steps, so one that reads anything else starts the next."""
        for name, members in itertools.groupby(paths, lambda pair: pair[0][0] if pair[0] else ""):
            inside = [(path[1:], term) for path, term in members]
            if any(path for path, _ in inside):
                yield name, [term for _, term in inside], inside
                continue
            chains: list[list[Term]] = []
            for _, term in inside:
                if chains and self._read_by([term]) == chains[-1][-1:]:
                    chains[-1].append(term)
                else:
                    chains.append([term])
            yield from ((name, chain, []) for chain in chains)

    def _line(self, name: str, own: Sequence[Term], sources: Sequence[str]) -> Scope:
        fixed = terms.walk(
            arg for term in own for arg in term.args if not arg.is_activation and arg not in self._shown
        )
        used = [*own, *(term for term in fixed if term.op == "read" and own[-1].shape)]
        variables = [
            weight.variable for x in used for weight in x.attrs.get("layer", layers.Layer()).weights.values()
        ]
        prefix = len(terms.common_scopes(variables))
        weights = {
            "/".join(x.split("/")[prefix:]): self._graph.variables[x].shape
            for x in variables
            if x in self._graph.variables
        }
        steps = list(map(_step, own))
        shape = tuple(
            None if isinstance(size, Size) and "rows" not in repr(size) else int(size)
            for size in own[-1].shape
        )
        is_table = layers.layer_of(own[0], layers.Embed) and "method" not in own[0].attrs
        return Scope(
            name or (min(weights) if is_table else re.sub(r" (\(|with |[-\d]).*", "", steps[0])),
            sources,
            steps,
            weights,
            shape,
        )


def _step(term: Term) -> str:
    layer = term.attrs.get("layer")
    if isinstance(layer, layers.Activation):
        return _settings(layer.name, {"slope": layer.slope}, "({})")
    if layer:
        fields = {
            each.name: getattr(layer, each.name)
            for each in dataclasses.fields(layer)
            if getattr(layer, each.name) != each.default or each.name == "momentum"
        }
        fields = {
            key: x
            for key, x in fields.items()
            if not isinstance(x, layers.Weight) and x != (1,) * (term.rank - 2)
        }
        fields |= {"kernel transposed": any(x.transposed for x in layer.weights.values())}
        return (
            "product with an embedding's table"
            if "method" in term.attrs
            else _settings(type(layer).__name__, fields, "({})")
        )
    numbers = [f"{arg.number:g}" for arg in term.args if arg.number is not None]
    shown = {
        key: term[key]
        for key in ("axes", "axis", "window", "strides", "padding", "widths", "key")
        if key in term.attrs
    }
    return " ".join([_settings(term.attrs.get("type", term.op), shown, "({})"), *numbers])


def _settings(name: str, settings: Mapping[str, Any], form: str = ", {}") -> str:
    word = _WORDS.get(name) or (
        name if " " in name or form.startswith(",") else re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower()
    )
    listed = ", ".join(
        key if x is True else f"{key} {_value(x)}"
        for key, x in settings.items()
        if x is not None and x is not False
    )
    return f"{word}{'' if form.startswith(',') else ' '}{form.format(listed)}" if listed else word


def _value(value: Any) -> str:
    if isinstance(value, slice):
        return ":".join(
            "" if end is None else _value(end) for end in (value.start, value.stop, value.step)
        ).removesuffix(":")
    if isinstance(value, tuple):
        return f"[{', '.join(map(_value, value))}]"
    if not isinstance(value, Term):
        return "?" if isinstance(value, Size) else f"{value:g}" if isinstance(value, float) else str(value)
    if value.op == "cast" or not value.args:
        return (
            _value(value.args[0])
            if value.args
            else _value(value.number)
            if value.number is not None
            else "step"
            if value.op == "step"
            else value.name
        )
    if value.op not in _SIGNS:
        return f"{value.op}({', '.join(map(_value, value.args))})"
    return f" {_SIGNS[value.op]} ".join(
        f"({_value(x)})" if x.behind("cast").op in _SIGNS else _value(x) for x in value.args
    )


def _pattern(scope: Scope) -> object:
    """What stays the same from one block to the next."""
    weights = [(re.sub(r"\d+", "", name), shape) for name, shape in scope.weights.items()]
    inner = [(_pattern(each), each.sources, len(each.repeats)) for each in scope.scopes]
    return re.sub(r"_?\d+", "", scope.name), scope.steps, weights, scope.output, inner


def _shown(shape: PartialShape) -> str:
    return "" if shape is None else str(list(shape)).replace("None", "?")
