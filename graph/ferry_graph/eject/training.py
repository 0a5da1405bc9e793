"""The part of train.py that is particular to one step: its schedules, its optimizers and their gradients."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ferry_graph.analysis.model import terms
from ferry_graph.analysis.model.recipe import Recipe
from ferry_graph.analysis.model.rules import Rule
from ferry_graph.analysis.model.terms import Term
from ferry_graph.analysis.model.updates import Stage
from ferry_graph.eject import names
from ferry_graph.eject.expressions import Unwritable
from ferry_graph.eject.functions import Function, Hints, Holders
from ferry_graph.eject.structure import Builder

_TRANSFORMS = {
    "rate": "optax.scale_by_learning_rate",
    "momentum": "optax.trace",
    "decay": "optax.add_decayed_weights",
    "trust ratio": "optax.scale_by_trust_ratio",
    "rms": "optax.scale_by_rms",
    "centered rms": "optax.scale_by_stddev",
    "adadelta": "optax.scale_by_adadelta",
    "adagrad": "scale_by_keras_adagrad",
    "scale": "optax.scale",
    "clip": "optax.clip",
    "norm": "clip_each_by_norm",
    "global norm": "optax.clip_by_global_norm",
    "average": "keep_average",
}
_ADAMS = {"tf": "scale_by_tf_adam", "optax": "optax.scale_by_adam", None: "scale_by_uncorrected_adam"}
_SELECTORS = {"decay": "is_decayed", "trust ratio": "has_trust_ratio", "average": "is_averaged"}
_JOINS = ("shard_sum", "accumulated")


def source(head: str, body: Sequence[str]) -> str:
    return "\n".join([head, *(textwrap.indent(line, "    ") for line in body)])


class Functions:
    """The small functions that optimizers are given.

    `paths` has each weight's path in the model, and `inputs` how a function reads each input from `batch`.
    """

    def __init__(self, paths: Mapping[str, str], inputs: Mapping[Term, str], holders: Holders) -> None:
        self._paths, self._inputs, self._holders = paths, inputs, holders
        self._names: dict[Any, str] = {}
        self.definitions: list[str] = []

    def _defined(self, key: Any, wish: str, signature: str, body: Sequence[str]) -> str:
        if key not in self._names:
            self._names[key] = names.first_free([wish], self._names.values())
            self.definitions.append(source(f"def {self._names[key]}{signature}:", body))
        return self._names[key]

    def selector(self, wish: str, chosen: Collection[str], among: Collection[str]) -> str:
        """The name of a function that tells these weights from the others."""
        sides = [self._paths[x] for x in chosen], [self._paths[x] for x in among if x not in chosen]
        tests = (
            [names.selector(*sides), f"not {names.selector(*sides[::-1])}"]
            if all(sides)
            else [str(bool(chosen))]
        )
        test = min(tests, key=len)
        return self._defined(test, wish, "(name: str) -> bool", [f"return {test}"])

    def _lines(
        self, results: Sequence[Term], given: Mapping[Term, str], hints: Mapping[Term, str]
    ) -> list[str]:
        block = Builder([x for x in terms.walk(results) if x not in given], results, []).flat()
        return Function(given, self._holders, Hints(hints, hints)).lines(block.body, results)

    def schedule(self, term: Term, wish: str) -> str:
        is_fed = "input" in term.sources
        given = {
            x: self._inputs[x] if is_fed else "step" for x in terms.walk([term]) if x.op in ("step", "input")
        }
        signature = f"({'batch: Batch' if is_fed else 'step: jax.Array'}) -> jax.Array"
        return self._defined(term, wish, signature, self._lines([term], given, {}))

    def rule(self, rule: Rule) -> str:
        own = ["weight", "grad"]
        for slot in rule.slots:
            wish = names.stem(slot)
            own.append(names.first_free(["slot" if wish == "variable" else wish, "slot"], own))
        ordered = terms.walk(rule.results)
        given = {
            x: "step" if x.op == "step" else self._inputs[x] for x in ordered if x.op in ("step", "input")
        }
        hints = {x: f"new_{name}" for x, name in zip(rule.results, ["weight", *own[2:]], strict=True)}
        lines = self._lines(rule.results, given | dict(zip(rule.arguments, own, strict=True)), hints)
        if not rule.slots:
            lines[-1] += ","
        fed = ["batch"] if any(x.op == "input" for x in ordered) else []
        return self._defined(rule, "update_rule", f"({', '.join([*own, '*', 'step', *fed])})", lines)


class Training:
    """The optimizer and the gradients of one turn. `name` is empty if it is the only one."""

    def __init__(
        self,
        name: str,
        recipe: Recipe,
        shards: int,
        weights: Collection[str],
        functions: Functions,
        reports: bool,
    ) -> None:
        self.name, self.recipe, self.reports, self._functions = name, recipe, reports, functions
        self.loss_fn = f"{name}_loss" if name else "loss_fn"
        self.is_fed = any("input" in term.sources for term in terms_of(recipe))
        stages = [each for each in recipe.stages if each.name != "shard_sum" or shards > 1]
        joins = [each for each in stages if each.name in _JOINS]
        needed = [x for x, count in zip(_JOINS, (shards, recipe.micro_batches), strict=True) if count > 1]
        if needed and (needed[1:] or name or [each.name for each in joins] != needed):
            raise Unwritable("neither sums its gradients once over its shards, nor once over micro-batches")
        self._by_rows = [x for x, each in recipe.updates.items() if each.by_rows]
        if self._by_rows and stages[0].name != "global norm":
            raise Unwritable(f"changes the sparse gradient of {self._by_rows[0]} before it takes its norm")
        cut = stages.index(joins[0]) if joins else 1 if self._by_rows else 0
        self._early, self._late = stages[:cut], [each for each in stages[cut:] if each not in joins]
        self.trained, self.constants = "nnx.Param", list[str]()
        if recipe.updates.keys() != set(weights):
            self.trained = f"{name.upper()}_WEIGHTS" if name else "TRAINED"
            test = functions.selector(f"is_in_{name}" if name else "is_trained", recipe.updates, weights)
            self.constants.append(
                f"{self.trained} = nnx.All(nnx.Param, lambda path, _: {test}(name_of(path)))"
            )

    def _setting(self, stage: Stage, key: str, value: Any) -> str:
        if not isinstance(value, Term):
            return repr(value)
        if not value.sources <= {"rate": {"step", "input"}, "average": {"step"}}.get(stage.name, set()):
            raise Unwritable(f"has an optimizer whose {key} changes, at {value.name}")
        return self._functions.schedule(value, key if stage.name == "rate" else "average_decay")

    def _call(self, stage: Stage) -> str:
        settings = stage.settings
        if rule := settings.get("rule"):
            return f"by_rule({self._functions.rule(rule)}, slots={len(rule.slots)})"
        function = _ADAMS[settings.pop("correction")] if stage.name == "adam" else _TRANSFORMS[stage.name]
        if stage.name == "adagrad" and not settings["eps"]:
            function = "optax.scale_by_rss"
        if "input" in getattr(settings.get("learning_rate"), "sources", ()):
            function = "scale_by_fed_rate"
        is_named = len(settings) > 1 or stage.name == "adagrad"
        arguments = (
            (f"{key}=" if is_named else "") + self._setting(stage, key, x) for key, x in settings.items()
        )
        return f"{function}({', '.join(arguments)})"

    def _transform(self, stage: Stage) -> str:
        call, chosen = self._call(stage), self.recipe.stages[stage]
        call = f"on_seen_rows({call})" if stage.lazy else call
        if len(chosen) == len(self.recipe.updates):
            return call
        wish = "is_table" if stage.lazy else _SELECTORS.get(stage.name, f"uses_{names.snake(stage.name)}")
        return f"only({self._functions.selector(wish, chosen, self.recipe.updates)}, {call})"

    def _gradients(self, has_aux: bool) -> Iterator[str]:
        wrt = f"nnx.Any({self.trained}, nnx.Perturbation)" if self._by_rows else self.trained
        options = [
            self.loss_fn,
            *(["argnums=wanted"] if wrt != "nnx.Param" else []),
            *(["has_aux=True"] if has_aux else []),
        ]
        if wrt != "nnx.Param":
            yield f"wanted = nnx.DiffState(0, {wrt})"
        yield f"{'(_, loss)' if has_aux else 'loss'}, grads = nnx.value_and_grad({', '.join(options)})(model, batch)"
        early = list(self._early)
        if self._by_rows:
            dense = [x for x in self.recipe.updates if x not in self._by_rows]
            others = self._functions.selector("is_dense", dense, self.recipe.updates)
            yield "# Clip by the global norm as TensorFlow took it: see MeasuredEmbed."
            yield "rows, grads = nnx.split_state(grads, nnx.Perturbation, ...)"
            yield f"norm = jnp.sqrt(sum(jax.tree.leaves(rows)) + sum(jnp.sum(g**2) for g in weights(grads, {others})))"
            yield f"grads = optax.tree.scale(jnp.minimum(1.0, {early.pop(0).settings['max_norm']!r} / norm), grads)"
        if early:
            chain = ", ".join(map(self._transform, early))
            yield f"transform = {f'optax.chain({chain})' if early[1:] else chain}"
            yield f"params = nnx.state(model, {self.trained})"
            yield "grads, _ = transform.update(grads, transform.init(params), params)"
        yield "return loss, grads"

    def definitions(self, has_aux: bool) -> list[str]:
        prefix, chain = (
            self.name and f"{self.name}_",
            [f"    {self._transform(each)}," for each in self._late],
        )
        head = f"def {prefix}gradients(model: Model, batch: Batch) -> tuple[jax.Array, nnx.State]:"
        return [
            source(
                f"def make_{prefix}optimizer() -> optax.GradientTransformation:",
                ["return optax.chain(", *chain, ")"],
            ),
            source(head, list(self._gradients(has_aux))),
        ]

    def rate(self) -> str | None:
        """As `train_step` reports it."""
        if not (stage := next((each for each in self._late if each.name == "rate"), None)):
            return None
        text = self._setting(stage, "learning_rate", rate := stage.settings["learning_rate"])
        if not isinstance(rate, Term):
            return text
        return f"{text}({'batch' if 'input' in rate.sources else 'optimizer.step[...].astype(jnp.int32)'})"


def terms_of(recipe: Recipe) -> list[Term]:
    """Its schedules, and the results of its rules."""
    settings = [x for each in recipe.stages for _, x in each.pairs]
    return [y for x in settings for y in (x.results if isinstance(x, Rule) else [x]) if isinstance(y, Term)]
