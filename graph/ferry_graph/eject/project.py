"""From a step to the source files of its project. Nothing is run, and nothing is written to disk."""

from __future__ import annotations

import ast
import re
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import numpy as np

from ferry_core.errors import UserError
from ferry_graph.analysis import dropout
from ferry_graph.analysis.model import find_model, layers, terms
from ferry_graph.analysis.model.layers import layer_of
from ferry_graph.analysis.model.recipe import Reader, Recipe
from ferry_graph.analysis.model.terms import Size, Term
from ferry_graph.analysis.model.updates import Unrecognized
from ferry_graph.analysis.step import Step
from ferry_graph.eject import expressions, losses, names
from ferry_graph.eject.expressions import Unwritable
from ferry_graph.eject.modules import Modules, Reach
from ferry_graph.eject.settings import Fields
from ferry_graph.eject.structure import Builder
from ferry_graph.eject.training import Training, source
from ferry_graph.graph import Node, tensor_name
from ferry_graph.inputs import Input, find_inputs
from ferry_graph.runner import Batch

# The ops of a pipeline that only reads, parses, shuffles and batches tf.Examples.
_PLAIN_PIPELINE = re.compile(
    r"(Experimental)?(TFRecord|TensorSlice|FlatMap|(Parallel)?Interleave|Shuffle(AndRepeat)?|Repeat|(Parallel)?Map"
    r"|MapAndBatch|Batch|Prefetch|Optimize|Model|ParseExample|Shard)Dataset(V2)?|.*Iterator.*|Parse(Single)?Example"
    r"|Const|Identity|Cast|Reshape|Squeeze|ExpandDims|_Arg|NoOp|Equal|LogicalAnd|Select|Maximum|Shape|StridedSlice"
)
_MODEL_HEAD = '''"""{summary}"""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import optax
from flax import nnx
'''


@dataclass(frozen=True)
class Project:
    files: Mapping[str, str]
    loss: str  # the graph's tensor that `loss_fn` reports
    inputs: Mapping[str, Input]  # by the project's names
    shapes: Mapping[str, tuple[int | None, ...]]  # of each input, with None where the project takes any size
    weights: Mapping[str, layers.Weight]  # by their paths in the model
    constants: Mapping[str, np.ndarray]  # the graph's large constants, which are among the weights
    recipe: Recipe
    has_dropout: bool
    noise: Sequence[str]  # the kinds of random numbers that the model draws, besides dropout's
    reads_records: bool
    has_fixed_rows: bool = False  # which only running it shows


def template(name: str, flags: Collection[str] = (), /, **values: Any) -> str:
    """A line that ends in `#: flag` is kept only with that flag, and one that ends in `#: not flag` only without."""
    lines = []
    for line in (resources.files(__package__) / "templates" / f"{name}.in").read_text("utf-8").splitlines():
        code, _, condition = line.partition("  #: ")
        if not condition or (condition.removeprefix("not ") in flags) != condition.startswith("not "):
            lines.append(code)
    return string.Template("\n".join(lines) + "\n").substitute(values)


def _with_helpers(definitions: Sequence[str]) -> list[str]:
    """The helpers that this code uses, and those that they use."""
    library = template("helpers.py")
    known = {re.findall(r"(?:class |def |)(\w+)", code)[0]: code for code in library.strip().split("\n\n\n")}
    used: list[str] = list(definitions)
    for code in used:
        called = (
            node.id
            for node in ast.walk(ast.parse(code))
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        )
        stored = {
            node.id
            for node in ast.walk(ast.parse(code))
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        used += [
            known[name]
            for name in dict.fromkeys(called)
            if name in known and name not in stored and known[name] not in used
        ]
    return [code for code in known.values() if code in used]


def with_early_loss(step: Step) -> Step:
    """Where a step's last call only applies accumulated gradients, the loss is that of the call before it."""
    graph, calls = step.graph, list(step.calls)
    at = next(at for at, call in enumerate(calls) if step.loss in call.fetches)
    if (
        at
        and calls[at].inputs
        and calls[at - 1].inputs
        and not find_inputs(graph, calls[at].targets, step.constants)
    ):
        calls[at - 1] = replace(calls[at - 1], fetches=(*calls[at - 1].fetches, step.loss))
        calls[at] = replace(
            calls[at], fetches=tuple(x for x in calls[at].fetches if x != step.loss), inputs=()
        )
    return replace(step, calls=tuple(calls))


def with_settings(step: Step, batches: Sequence[Batch]) -> tuple[Step, list[Batch]]:
    """A flag or a rate of dropout that all batches have alike is a setting, and no input."""
    graph = step.graph
    rates = {dropout.setting(graph, each.level) for each in dropout.find(graph, step.nodes)}
    dealt = [
        {name: np.asarray(x) for feeds in step.feeds(batch) for name, x in feeds.items()} for batch in batches
    ]
    found = {
        name: value
        for name, value in dealt[0].items()
        if not value.shape
        and (name in rates or value.dtype == terms.BOOL)
        and all(each[name] == value for each in dealt)
    }
    calls = tuple(
        replace(call, inputs=tuple(x for x in call.inputs if x.name not in found)) for call in step.calls
    )
    others = [{key: x for key, x in batch.items() if tensor_name(key) not in found} for batch in batches]
    return replace(step, calls=calls, constants={**step.constants, **found}), list(others)


def write(
    step: Step,
    number: int,
    batch: Batch,
    state: Mapping[str, np.ndarray],
    pipeline: Sequence[Node] = (),
) -> Project:
    """`batch` is an example of what it is fed, and `pipeline` the nodes that made that, with their functions'."""
    graph, fed = step.graph, {name: x for feeds in step.feeds(batch) for name, x in feeds.items()}
    shapes = {
        name: np.shape(x)[graph.shards > 1 and graph.node(name).replicated :] for name, x in fed.items()
    }
    try:
        return _write(step, Reader(step, number, shapes, state), pipeline)
    except (Unrecognized, Unwritable) as error:
        hint = "`ferry graph train` can still train it, and `ferry parity port` checks a port of your own"
        raise UserError(str(error), step.graph.path, hint=hint) from None


def _write(step: Step, reader: Reader, pipeline: Sequence[Node]) -> Project:
    parts, reported = reader.losses()
    model = find_model(reader.lift, [*parts, reported], step.nodes)
    _refuse_unknown([*model.results, *model.states.values()])
    recipe = reader.recipe(model)
    objective, loss = losses.scalars(model.results)
    wanted = [objective] if objective is loss else [objective, loss]
    roots, penalties = losses.with_penalties([*wanted, *model.states.values()])
    results, stored = roots[: len(wanted)], roots[len(wanted) :]

    ordered = terms.walk(roots)
    rates = [x for each in recipe.stages for _, x in each.pairs if isinstance(x, Term)]
    fed = losses.input_names([*roots, *rates], step)
    keys = {term: f'batch["{name}"]' for term, name in fed.items()}
    inside = losses.model_part(ordered, stored)
    users = terms.users(ordered)
    outputs = [
        x for x in inside if x.is_activation and (x in results or not set(inside).issuperset(users[x]))
    ]
    hints = losses.value_names(ordered, outputs, fed)
    root = Builder(inside, [*outputs, *stored], [x for x in ordered if x.op == "input"]).nested()
    holders = {x.variable: layer for layer in model.layers for x in layer.weights.values()}
    root.outputs, root.stores = (
        outputs,
        {holders[name]: x for name, x in zip(model.states, stored, strict=True)},
    )
    root.inputs.sort(key=lambda term: list(fed).index(term))
    extra = [x["layer"] for x in ordered if x.op == "read"] + [
        x for x in model.layers if x not in root.layers and x.weights
    ]
    fields = Fields(roots)
    modules = Modules(
        root,
        [x for x in extra if x not in root.layers],
        fields,
        hints,
        [x for x, y in recipe.updates.items() if y.by_rows],
    )
    weights = modules.weights()
    if odd := [
        x.variable
        for x in weights.values()
        if x.variable in step.graph.variables and step.graph.variables[x.variable].dtype != terms.FLOAT
    ]:
        raise Unwritable(
            f"keeps {odd[0]} as {step.graph.variables[odd[0]].dtype}, and ferry writes only float32 weights"
        )

    statistics = {
        x.variable
        for layer in model.layers
        if isinstance(layer, layers.BatchNorm)
        for x in (layer.mean, layer.var)
    }
    paths = {
        x.variable: path
        for path, x in weights.items()
        if x.variable not in {*statistics, *model.constants, *model.states}
    }
    training = Training(recipe, step.graph.shards, paths, keys, Reach(modules, modules.root, own="model"))
    definitions = [losses.loss_function(results, root, modules, keys, hints)]
    for name, (kind, chosen) in penalties.items():
        selector = training.selector("is_regularized", chosen, paths)
        total = f"sum({losses.PENALTIES[kind]}.sum() for w in weights(model, {selector}))"
        definitions.append(source(f"def {name}(model: Model) -> jax.Array:", [f"return {total}"]))
    definitions += training.definitions(
        len(results) > 1,
        any(x.op == "step" for x in ordered) or any(x.sources >= {"input", "step"} for x in rates),
    )

    inputs = {name: term["input"] for term, name in fed.items() if term.op == "input"}
    sizes = {
        name: tuple(None if isinstance(x, Size) else x for x in term.shape)
        for term, name in fed.items()
        if term.op == "input"
    }
    noise = sorted({x["kind"] for x in ordered if x.op == "random"})
    flags = {
        "records": _is_plain(pipeline, inputs, sizes) and recipe.micro_batches == 1,
        "micro": recipe.micro_batches > 1,
        "shards": step.graph.shards > 1,
    }
    chosen_flags = [name for name, holds in flags.items() if holds]
    rows = next((term.shape[0] for term in fed if term.shape), 1) * step.graph.shards
    files = {
        "model.py": _model_file(step, modules, fields),
        "train.py": template(
            "train.py",
            chosen_flags,
            definitions="\n\n\n".join(
                filter(None, [*definitions, *_with_helpers([training.constants, *definitions])])
            ),
            constants=training.constants,
            trained=training.trained,
            rows_axis=int(flags["micro"]),
            rows_spec='None, "rows"' if flags["micro"] else '"rows"',
            batch_size=rows,
        ),
        "data.py": _data_file(inputs, sizes, recipe, chosen_flags),
        "checkpoints.py": template("checkpoints.py"),
        "test_model.py": template(
            "test_model.py", ["noise"] if noise else [], noise=", ".join(f"{kind}=draw" for kind in noise)
        ),
    }
    has_dropout = any(
        isinstance(x, layers.Dropout | layers.Attention) and expressions.takes_mode(x) for x in model.layers
    )
    return Project(
        files, reported, inputs, sizes, weights, model.constants, recipe, has_dropout, noise, flags["records"]
    )


def _refuse_unknown(results: Sequence[Term]) -> None:
    first: dict[str, Term] = {}
    for term in terms.walk(results):
        if term.op == "unknown" and (not first or not any("unknown" in arg.sources for arg in term.args)):
            first.setdefault(term["type"], term)
        elif isinstance(rate := getattr(layer_of(term), "rate", getattr(layer_of(term), "dropout", 0)), str):
            raise Unwritable(
                f"has dropout at {term.name} whose rate changes, {rate}; give it one value with --feed"
            )
        elif term.op == "gradient":
            raise Unwritable(f"has a loss that is computed from gradients, at {term.name}")
    if first:
        listed = (f"{op} at {x['node']}" + (f" ({x['why']})" if x["why"] else "") for op, x in first.items())
        raise Unwritable(f"has ops that ferry cannot write in Flax: {'; '.join(listed)}")


def _model_file(step: Step, modules: Modules, fields: Fields) -> str:
    classes = modules.definitions()
    config = source("@dataclass(frozen=True)\nclass Config:", fields.lines() or ["pass"])
    summary = f"The model of the TensorFlow graph {names.text(step.graph.path.name)}, in Flax NNX."
    return (
        "\n\n\n".join([_MODEL_HEAD.format(summary=summary), config, *_with_helpers(classes), *classes]) + "\n"
    )


def _is_plain(
    pipeline: Sequence[Node], inputs: Mapping[str, Input], sizes: Mapping[str, Sequence[int | None]]
) -> bool:
    """Whether the batches are the features of uncompressed tf.Examples, as they are."""
    texts = [x.attrs["value"] for x in pipeline if x.op == "Const" and x.attrs["value"].dtype.kind == "O"]
    features = [each.feature for each in inputs.values()]
    return (
        any(node.op == "TFRecordDataset" for node in pipeline)
        and all(_PLAIN_PIPELINE.fullmatch(node.op) for node in pipeline)
        and not any(text.size == 1 and text.item() in (b"GZIP", b"ZLIB") for text in texts)
        and all(features)
        and not any(None in shape[1:] for shape in sizes.values())
    )


def _data_file(
    inputs: Mapping[str, Input],
    sizes: Mapping[str, tuple[int | None, ...]],
    recipe: Recipe,
    flags: Collection[str],
) -> str:
    entries = []
    for name, each in inputs.items():
        dtype = np.dtype((each.dtype or terms.FLOAT).name.replace("64", "32").replace("bfloat16", "float32"))
        aliases = tuple(
            dict.fromkeys(
                x for x in (each.feature, each.name, each.name.removesuffix(":0")) if x and x != name
            )
        )
        feature = f", {each.feature!r}" if "records" in flags else ""
        entries.append(f"{name!r}: Input(np.{dtype.name}, {sizes[name]!r}, {aliases!r}{feature}),")
    shape = "(MICRO_BATCHES, *wanted.shape)" if "micro" in flags else "wanted.shape"
    text = template(
        "data.py", flags, inputs="\n".join(entries), micro_batches=recipe.micro_batches, shape=shape
    )
    return text + (f"\n\n{template('records.py')}" if "records" in flags else "")
