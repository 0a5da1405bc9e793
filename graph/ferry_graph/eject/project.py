"""From a step to the source files of its project. Nothing is run, and nothing is written to disk."""

from __future__ import annotations

import ast
import re
import string
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import numpy as np

from ferry_core.errors import UserError
from ferry_graph import opsets
from ferry_graph.analysis.model import Model, find_model, layers, terms
from ferry_graph.analysis.model.layers import layer_of
from ferry_graph.analysis.model.recipe import Reader, Recipe
from ferry_graph.analysis.model.sizes import (
    Size,
)
from ferry_graph.analysis.model.terms import Term
from ferry_graph.analysis.model.updates import Unrecognized
from ferry_graph.analysis.optimizers import written
from ferry_graph.analysis.step import Step
from ferry_graph.eject import classes, expressions, losses, names, settling, stepping
from ferry_graph.eject.expressions import Unwritable
from ferry_graph.eject.functions import Hints
from ferry_graph.eject.modules import Modules
from ferry_graph.eject.settings import Fields
from ferry_graph.eject.structure import Block, Builder
from ferry_graph.eject.training import Functions, Training, source, terms_of
from ferry_graph.graph import Node
from ferry_graph.inputs import Input
from ferry_graph.runner import Batch

# The ops of a pipeline that only reads, parses, shuffles and batches tf.Examples.
_PLAIN_PIPELINE = re.compile(
    r"(Experimental)?(TFRecord|TensorSlice|FlatMap|(Parallel)?Interleave|Shuffle(AndRepeat)?|Repeat|(Parallel)?Map"
    r"|MapAndBatch|Batch|Prefetch|Optimize|Model|ParseExample|Shard)Dataset(V2)?|.*Iterator.*|Parse(Single)?Example"
    r"|Const|Identity|Cast|Reshape|Squeeze|ExpandDims|_Arg|NoOp|Equal|LogicalAnd|Select|Maximum|Shape|StridedSlice"
)
_DRAWS = {"candidates": ("exponential", "poisson")}  # the functions of jax.random behind a kind of noise
_MODEL_HEAD = '''"""{summary}"""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
'''


@dataclass(frozen=True)
class Project:
    files: Mapping[str, str]
    loss: str  # the graph's tensor that is reported
    inputs: Mapping[str, Input]  # by the project's names
    shapes: Mapping[str, tuple[int | None, ...]]  # of each input, with None where the project takes any size
    weights: Mapping[str, layers.Weight]  # by their paths in the model
    constants: Mapping[str, np.ndarray]  # the graph's large constants, which are among the weights
    calls: Mapping[str, int]  # how many of the step's calls read each input
    recipes: Mapping[str, Recipe]  # by the names of their turns, or by "" if there is one
    loss_fn: str  # the function that reports the loss
    left_out: Sequence[str]  # variables that the step writes, and that training does not read
    racing: Sequence[
        str
    ]  # statistics that one call moves several times, in an order that TensorFlow leaves open
    has_true_gradients: bool  # which TensorFlow's cross entropy may lack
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


def write(
    step: Step,
    number: int,
    batch: Batch,
    state: Mapping[str, np.ndarray],
    pipeline: Sequence[Node] = (),
) -> Project:
    """`batch` is an example of what it is fed, and `pipeline` the nodes that made that, with their functions'."""
    example = settling.one_call(step, batch)
    try:
        reader = Reader(step, number, {name: x.shape for name, x in example.items()}, state)
        return _write(step, reader, example, pipeline)
    except (Unrecognized, Unwritable) as error:
        hint = "`ferry graph train` can still train it, and `ferry parity port` checks a port of your own"
        raise UserError(str(error), step.graph.path, hint=hint) from None


def _write(step: Step, reader: Reader, example: Batch, pipeline: Sequence[Node]) -> Project:
    objectives, reported = reader.losses()
    model = find_model(reader.lift, [*(x for each in objectives for x in each), reported], step.nodes)
    _refuse_unknown([*model.results, *model.states.values()])
    recipes = _named(reader.recipes(model))
    scalars = losses.scalars(model.results, list(map(len, objectives)))
    roots = losses.with_tensorflows_gradients([*scalars, *model.states.values()], example)
    roots, penalties = losses.with_penalties(roots)
    *minimized, loss = roots[: len(scalars)]
    ordered, rates = terms.walk(roots), [x for each in recipes.values() for x in terms_of(each)]
    fed = losses.input_names([*roots, *rates], step)
    keys = {term: f'batch["{name}"]' for term, name in fed.items()}
    root, modules, hints = _modules(
        model, roots, fed, [x for each in recipes.values() for x, y in each.updates.items() if y.by_rows]
    )
    weights = modules.weights()
    _refuse_narrow(step, weights.values())

    norms = [x["layer"] for x in ordered if layer_of(x, layers.BatchNorm)]
    statistics = [x.variable for layer in norms for x in (layer.mean, layer.var)]
    paths = {x.variable: path for path, x in weights.items()}
    trainable = [x for x in paths if x not in {*statistics, *model.constants, *model.states}]
    functions = Functions(paths, keys, classes.Reach(modules, modules.root, own="model"))
    # The loss is that of the last call.
    last = max(
        zip(recipes, minimized, strict=True), key=lambda pair: (recipes[pair[0]].calls[-1:], pair[1] is loss)
    )[0]
    trainings = [
        Training(name, x, step.graph.shards, trainable, functions, name == last)
        for name, x in recipes.items()
    ]
    loss_code, step_code = [], []
    for training, objective in zip(trainings, minimized, strict=True):
        results = [objective, loss] if training.reports and objective is not loss else [objective]
        loss_code.append(losses.loss_function(training.loss_fn, results, root, modules, keys, hints))
        step_code += training.definitions(len(results) > 1)
    for name, (kind, chosen) in penalties.items():
        selector = functions.selector("is_regularized", chosen, trainable)
        total = f"sum({losses.PENALTIES[kind]}.sum() for w in weights(model, {selector}))"
        loss_code.append(source(f"def {name}(model: Model) -> jax.Array:", [f"return {total}"]))

    inputs = {name: term for term, name in fed.items() if term.op == "input"}
    readers = {
        name: [
            at for at, call in enumerate(step.calls) if term["input"].name in (x.name for x in call.inputs)
        ]
        for name, term in inputs.items()
    }
    reads_step = any(x.op == "step" for x in ordered) or any(x.sources >= {"input", "step"} for x in rates)
    if trainings[1:]:
        kept = _kept_statistics(step, [x for x in norms if not x.frozen and x.momentum < 1], functions)
        step_code += stepping.in_turns(trainings, readers, kept, reads_step)
    else:
        step_code += stepping.one_update(trainings[0], step.graph.shards, reads_step)

    calls = {name: len(each) for name, each in readers.items()}
    project = Project(
        files={"model.py": _model_file(step, modules)},
        loss=reported,
        inputs={name: term["input"] for name, term in inputs.items()},
        shapes={
            name: tuple(None if isinstance(x, Size) else x for x in term.shape)
            for name, term in inputs.items()
        },
        weights=weights,
        constants=model.constants,
        calls=calls,
        recipes=recipes,
        loss_fn=next(each.loss_fn for each in trainings if each.reports),
        left_out=reader.left_out(model, list(recipes.values())),
        racing=[
            x.variable
            for layer, count in Counter(norms).items()
            if count > 1 and layer.momentum < 1
            for x in (layer.mean, layer.var)
        ],
        has_true_gradients=all(x.op != "tf_cross_entropy" for x in ordered),
        has_dropout=any(
            isinstance(x, layers.Dropout | layers.Attention) and expressions.takes_mode(x)
            for x in model.layers
        ),
        noise=sorted({y for x in ordered if x.op == "random" for y in _DRAWS.get(x["kind"], [x["kind"]])}),
        reads_records=max(calls.values(), default=1) == 1 and _is_plain(pipeline, list(inputs.values())),
    )
    definitions = [*loss_code, *functions.definitions, *step_code]
    has_sequences = any(layer_of(x, layers.Dense) and x.rank > 2 for x in ordered)
    rows = next((term.shape[0] for term in fed if term.shape), 1) * step.graph.shards
    return _with_scripts(project, definitions, trainings, step.graph.shards, rows, has_sequences)


def _named(recipes: Sequence[Recipe]) -> dict[str, Recipe]:
    """Each turn after the scope of the weights that it trains."""
    found: dict[str, Recipe] = {}
    for at, recipe in enumerate(recipes, 1):
        scopes = [names.snake(scope) for scope in terms.common_scopes(recipe.updates)]
        found[names.first_free([*scopes, f"turn{at}"], found) if recipes[1:] else ""] = recipe
    return found


def _modules(
    model: Model, roots: Sequence[Term], fed: Mapping[Term, str], counts_rows: Collection[str]
) -> tuple[Block, Modules, Hints]:
    """`roots` are the losses, and then the next values of the model's states."""
    ordered, count = terms.walk(roots), len(roots) - len(model.states)
    results, stored = roots[:count], roots[count:]
    inside, users = losses.model_part(ordered, stored), terms.users(ordered)
    within = set(inside)
    outputs = [x for x in inside if not within.issuperset(users[x]) or x in results]
    outputs = [x for x in outputs if x.is_activation or "random" in x.sources]
    hints = losses.value_names(ordered, outputs, fed)
    root = Builder(inside, [*outputs, *stored], [x for x in ordered if x.op == "input"]).nested()
    holders = {x.variable: layer for layer in model.layers for x in layer.weights.values()}
    root.outputs = outputs
    root.stores = {holders[name]: x for name, x in zip(model.states, stored, strict=True)}
    root.inputs.sort(key=list(fed).index)
    extra = [x["layer"] for x in ordered if x.op == "read"] + [x for x in model.layers if x.weights]
    return (
        root,
        Modules(root, [x for x in extra if x not in root.layers], Fields(roots), hints, counts_rows),
        hints,
    )


def _kept_statistics(step: Step, norms: Sequence[layers.BatchNorm], functions: Functions) -> dict[int, str]:
    """Every turn runs the whole model. For the calls that moved only some batch norms, a test for the others."""
    statistics, found = [x.variable for layer in norms for x in (layer.mean, layer.var)], {}
    for at, call in enumerate(step.calls):
        moved = {written(step.graph, x) for x in step.graph.needed(call.targets) if opsets.writes(x.op)}
        if others := [name for name in statistics if name not in moved]:
            found[at] = functions.selector("stays", others, statistics)
    return found


def _with_scripts(
    project: Project,
    definitions: Sequence[str],
    trainings: Sequence[Training],
    shards: int,
    rows: int,
    has_sequences: bool,
) -> Project:
    micro_batches = trainings[0].recipe.micro_batches
    flags = {
        "records": project.reads_records,
        "micro": micro_batches > 1,
        "calls": max(project.calls.values(), default=1) > 1,
        "shards": shards > 1,
        "turns": len(trainings) > 1,
        "sequences": has_sequences,
        "noise": bool(project.noise),
    }
    chosen = [name for name, holds in flags.items() if holds]
    constants = [f"SHARDS = {shards}  # the TPU cores that the run was built for"] if shards > 1 else []
    constants += [line for each in trainings for line in each.constants]
    values = {
        "constants": "\n".join(constants),
        "definitions": "\n\n\n".join([*definitions, *_with_helpers([*constants, *definitions])]),
        "trained": trainings[0].trained,
        "batch_size": rows,
        "inputs": "\n".join(_inputs(project, micro_batches)),
        "micro_batches": micro_batches,
        "noise": ", ".join(f"{kind}=draw" for kind in project.noise),
    }
    files = {
        x: template(x, chosen, **values) for x in ("train.py", "data.py", "checkpoints.py", "test_model.py")
    }
    files["data.py"] += f"\n\n{template('records.py')}" if project.reads_records else ""
    return replace(project, files={**project.files, **files})


def _refuse_unknown(results: Sequence[Term]) -> None:
    if gradient := next((term for term in terms.walk(results) if term.op == "gradient"), None):
        raise Unwritable(f"has a loss that is computed from gradients, at {gradient.name}")
    first: dict[str, Term] = {}
    for term in terms.walk(results):
        if term.op == "unknown" and (not first or not any("unknown" in arg.sources for arg in term.args)):
            first.setdefault(term["type"], term)
        elif isinstance(rate := getattr(layer_of(term), "rate", getattr(layer_of(term), "dropout", 0)), str):
            raise Unwritable(
                f"has dropout at {term.name} whose rate changes, {rate}; give it one value with --feed"
            )
    if first:
        listed = (f"{op} at {x['node']}" + (f" ({x['why']})" if x["why"] else "") for op, x in first.items())
        raise Unwritable(f"has ops that ferry cannot write in Flax: {'; '.join(listed)}")


def _refuse_narrow(step: Step, weights: Iterable[layers.Weight]) -> None:
    for variable in filter(None, (step.graph.variables.get(x.variable) for x in weights)):
        if variable.dtype.name not in ("float32", "float64"):
            raise Unwritable(
                f"keeps {variable.name} as {variable.dtype}, and ferry writes only float32 weights"
            )


def _model_file(step: Step, modules: Modules) -> str:
    parts = classes.definitions(modules)
    config = source("@dataclass(frozen=True)\nclass Config:", modules.fields.lines() or ["pass"])
    summary = f"The model of the TensorFlow graph {names.text(step.graph.path.name)}, in Flax NNX."
    return "\n\n\n".join([_MODEL_HEAD.format(summary=summary), config, *_with_helpers(parts), *parts]) + "\n"


def _is_plain(pipeline: Sequence[Node], inputs: Sequence[Term]) -> bool:
    """Whether the batches are the features of uncompressed tf.Examples, as they are."""
    texts = [x.attrs["value"] for x in pipeline if x.op == "Const" and x.attrs["value"].dtype.kind == "O"]
    return (
        any(node.op == "TFRecordDataset" for node in pipeline)
        and all(_PLAIN_PIPELINE.fullmatch(node.op) for node in pipeline)
        and not any(text.size == 1 and text.item() in (b"GZIP", b"ZLIB") for text in texts)
        and all(term["input"].feature for term in inputs)
        and not any(isinstance(size, Size) for term in inputs for size in term.shape[1:])
    )


def _inputs(project: Project, micro_batches: int) -> Iterator[str]:
    for name, each in project.inputs.items():
        dtype = np.dtype((each.dtype or terms.FLOAT).name.replace("64", "32").replace("bfloat16", "float32"))
        known = (each.feature, each.name, each.name.removesuffix(":0"))
        parts = [
            f"np.{dtype.name}",
            repr(project.shapes[name]),
            repr(tuple(dict.fromkeys(x for x in known if x and x != name))),
        ]
        parts += [repr(each.feature)] if project.reads_records else []
        if (count := project.calls[name]) > 1:
            parts.append(f"calls={'MICRO_BATCHES' if count == micro_batches else count}")
        yield f"{name!r}: Input({', '.join(parts)}),"
