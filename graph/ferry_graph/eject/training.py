"""The part of train.py that is particular to one step: its schedules, its optimizer and its gradients."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ferry_graph.analysis.model import terms
from ferry_graph.analysis.model.recipe import Recipe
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

_TRAIN_STEP = """@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Model, optimizer: nnx.Optimizer, batch: Batch, key: jax.Array) -> dict[str, jax.Array]:"""
_ON_SHARDS = '''
def summed_over_shards(model: Model, batch: Batch, key: jax.Array) -> tuple[jax.Array, nnx.State]:
    """Each TPU core computed gradients from its own rows. The loss and any statistics are the first core's."""
    graphdef, state = nnx.split(model)

    def on_one_shard(shard: Batch, key: jax.Array):
        copy = nnx.merge(graphdef, state, copy=True)
        nnx.reseed(copy, default=key)
        return *gradients(copy, shard), nnx.state(copy, nnx.BatchStat)

    shards = jax.tree.map(lambda x: x.reshape(SHARDS, -1, *x.shape[1:]) if x.ndim else x.repeat(SHARDS), batch)
    losses, grads, statistics = jax.vmap(on_one_shard)(shards, jax.random.split(key, SHARDS))
    nnx.update(model, jax.tree.map(lambda x: x[0], statistics))
    return losses[0], jax.tree.map(lambda x: x.sum(0), grads)
'''
_ACCUMULATED = '''
def accumulated(model: Model, batch: Batch) -> tuple[jax.Array, nnx.State]:
    """The sum of the micro-batches' gradients."""

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    def add(carry, micro_batch):
        model, total = carry
        loss, grads = gradients(model, micro_batch)
        return (model, optax.tree.add(total, jax.tree.leaves(grads))), loss

    zeros, structure = jax.tree.flatten(optax.tree.zeros_like(nnx.state(model, {trained})))
    (_, total), losses = add((model, zeros), batch)
    return {loss}, jax.tree.unflatten(structure, total)
'''


def source(head: str, body: Sequence[str]) -> str:
    return "\n".join([head, *(textwrap.indent(line, "    ") for line in body)])


class Training:
    """`paths` has each weight's path in the model, and `inputs` how a function reads each input from `batch`."""

    def __init__(
        self,
        recipe: Recipe,
        shards: int,
        paths: Mapping[str, str],
        inputs: Mapping[Term, str],
        holders: Holders,
    ) -> None:
        self._holders = holders
        self._recipe, self._shards, self._paths, self._inputs = recipe, shards, paths, inputs
        self._selectors: dict[frozenset[str], str] = {}
        self._schedules: dict[Term, str] = {}
        self._definitions: list[str] = []
        self.fed_rate: str | None = None
        self.constants = ""
        stages = [each for each in recipe.stages if each.name != "shard_sum" or shards > 1]
        joins = [each for each in stages if each.name in _JOINS]
        needed = [
            name for name, count in zip(_JOINS, (shards, recipe.micro_batches), strict=True) if count > 1
        ]
        if needed and (needed[1:] or [each.name for each in joins] != needed):
            raise Unwritable("neither sums its gradients once over its shards, nor once over micro-batches")
        self._by_rows = [name for name, each in recipe.updates.items() if each.by_rows]
        if self._by_rows and stages[0].name != "global norm":
            raise Unwritable(f"changes the sparse gradient of {self._by_rows[0]} before it takes its norm")
        cut = stages.index(joins[0]) if joins else 1 if self._by_rows else 0
        self._early, self._late = stages[:cut], [each for each in stages[cut:] if each not in joins]
        self._is_all = recipe.updates.keys() == paths.keys()
        self.trained = "nnx.Param" if self._is_all else "TRAINED"

    def selector(self, wish: str, chosen: Collection[str], among: Collection[str]) -> str:
        """The name of a function that tells these weights from the others."""
        if (key := frozenset(chosen)) not in self._selectors:
            self._selectors[key] = name = names.first_free([wish], self._selectors.values())
            sides = [self._paths[x] for x in chosen], [self._paths[x] for x in among if x not in key]
            test = (
                min(names.selector(*sides), f"not {names.selector(*sides[::-1])}", key=len)
                if all(sides)
                else str(bool(chosen))
            )
            self._definitions.append(source(f"def {name}(name: str) -> bool:", [f"return {test}"]))
        return self._selectors[key]

    def _schedule(self, term: Term, wish: str) -> str:
        if term not in self._schedules:
            self._schedules[term] = name = names.first_free([wish], self._schedules.values())
            ordered = terms.walk([term])
            is_fed = "input" in term.sources
            given = {x: self._inputs[x] if is_fed else "step" for x in ordered if x.op in ("step", "input")}
            block = Builder([x for x in ordered if x not in given], [term], []).flat()
            lines = Function(given, self._holders, Hints({}, ())).lines(block.body, [term])
            self._definitions.append(
                source(f"def {name}({'batch: Batch' if is_fed else 'step: jax.Array'}) -> jax.Array:", lines)
            )
        return self._schedules[term]

    def _transform(self, stage: Stage) -> str:
        settings: dict[str, Any] = stage.settings
        function = _ADAMS[settings.pop("correction")] if stage.name == "adam" else _TRANSFORMS[stage.name]
        if stage.name == "adagrad" and not settings["eps"]:
            function = "optax.scale_by_rss"
        for key, value in settings.items():
            if isinstance(value, Term) and (
                stage.name not in ("rate", "average") or not value.sources <= {"step", "input"}
            ):
                raise Unwritable(f"has an optimizer whose {key} changes, at {value.name}")
            settings[key] = (
                self._schedule(value, key if stage.name == "rate" else "average_decay")
                if isinstance(value, Term)
                else repr(value)
            )
        if stage.name == "rate" and "input" in getattr(stage.settings["learning_rate"], "sources", ()):
            if self.fed_rate:
                raise Unwritable("is fed several learning rates")
            function, self.fed_rate = "scale_by_fed_rate", f"{settings.pop('learning_rate')}(batch)"
        arguments = (
            settings.values()
            if len(settings) == 1 and stage.name != "adagrad"
            else (f"{key}={x}" for key, x in settings.items())
        )
        call, chosen = f"{function}({', '.join(arguments)})", self._recipe.stages[stage]
        if len(chosen) == len(self._recipe.updates):
            return call
        wish = _SELECTORS.get(stage.name, f"uses_{names.snake(stage.name)}")
        return f"only({self.selector(wish, chosen, self._recipe.updates)}, {call})"

    def _gradients(self, has_aux: bool) -> Iterator[str]:
        wrt = f"nnx.Any({self.trained}, nnx.Perturbation)" if self._by_rows else self.trained
        options = [
            "loss_fn",
            *([f"argnums=nnx.DiffState(0, {wrt})"] if wrt != "nnx.Param" else []),
            *(["has_aux=True"] if has_aux else []),
        ]
        yield f"{'(_, loss)' if has_aux else 'loss'}, grads = nnx.value_and_grad({', '.join(options)})(model, batch)"
        early = list(self._early)
        if self._by_rows:
            others = self.selector(
                "is_dense", [x for x in self._recipe.updates if x not in self._by_rows], self._recipe.updates
            )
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

    def definitions(self, has_aux: bool, reads_step: bool) -> list[str]:
        constants = (
            [f"SHARDS = {self._shards}  # the TPU cores that the run was built for"]
            if self._shards > 1
            else []
        )
        if not self._is_all:
            test = self.selector("is_trained", self._recipe.updates, self._paths)
            constants.append(f"TRAINED = nnx.All(nnx.Param, lambda path, _: {test}(name_of(path)))")
        chain = [f"    {self._transform(each)}," for each in self._late]
        optimizer = source(
            "def make_optimizer() -> optax.GradientTransformation:", ["return optax.chain(", *chain, ")"]
        )
        parts = [
            optimizer,
            source(
                "def gradients(model: Model, batch: Batch) -> tuple[jax.Array, nnx.State]:",
                list(self._gradients(has_aux)),
            ),
        ]
        body, count = (
            ["nnx.reseed(model, default=key)", "loss, grads = gradients(model, batch)"],
            self._recipe.micro_batches,
        )
        if self._shards > 1:
            parts, body = [*parts, _ON_SHARDS], ["loss, grads = summed_over_shards(model, batch, key)"]
        elif count > 1:
            parts, body = (
                [
                    *parts,
                    _ACCUMULATED.format(
                        trained=self.trained,
                        loss="losses.mean()" if self._recipe.reports_mean else "losses[-1]",
                    ),
                ],
                [body[0], "loss, grads = accumulated(model, batch)"],
            )
        if reads_step:
            shape = "data.MICRO_BATCHES" if count > 1 else "()"
            body.insert(
                0,
                f'batch = {{**batch, "step": jnp.full({shape}, optimizer.step[...], jnp.int32)}}',
            )
        rates = [each.settings["learning_rate"] for each in self._late if each.name == "rate"]
        rate = self.fed_rate or (
            f"{self._schedules[rates[0]]}(optimizer.step[...].astype(jnp.int32))"
            if isinstance(rates[0], Term)
            else repr(rates[0])
        )
        body += [
            f"rate = {rate}",
            f"optimizer.update(model, grads{', rate=rate' if self.fed_rate else ''})",
            'return {"loss": loss, "learning_rate": rate}',
        ]
        self.constants = "\n".join(constants)
        return [*self._definitions, *parts, source(_TRAIN_STEP, body)]
