"""`train_step`: one update, from the gradients of a batch, of its shards or of micro-batches; or several in turns."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from ferry_graph.eject.training import Training, source

_TRAIN_STEP = """@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Model, optimizer: {}, batch: Batch, key: jax.Array) -> dict[str, jax.Array]:"""
_RESEED = "nnx.reseed(model, default=key)"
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


def _numbered(shape: str) -> str:
    return f'batch = {{**batch, "step": jnp.full({shape}, optimizer.step[...], jnp.int32)}}'


def one_update(training: Training, shards: int, reads_step: bool) -> list[str]:
    recipe, parts, body = training.recipe, [], [_RESEED, "loss, grads = gradients(model, batch)"]
    if shards > 1:
        parts, body = [_ON_SHARDS], ["loss, grads = summed_over_shards(model, batch, key)"]
    elif recipe.micro_batches > 1:
        loss = "losses.mean()" if recipe.reports_mean else "losses[-1]"
        parts = [_ACCUMULATED.format(trained=training.trained, loss=loss)]
        body = [_RESEED, "loss, grads = accumulated(model, batch)"]
    if reads_step:
        body.insert(0, _numbered("data.MICRO_BATCHES" if recipe.micro_batches > 1 else "()"))
    rate = training.rate()
    body += [
        *([f"rate = {rate}"] if rate else []),
        f"optimizer.update(model, grads{', batch=batch' if training.is_fed else ''})",
        'return {"loss": loss, "learning_rate": rate}' if rate else 'return {"loss": loss}',
    ]
    return [*parts, source(_TRAIN_STEP.format("nnx.Optimizer"), body)]


def in_turns(
    trainings: Sequence[Training],
    readers: Mapping[str, Sequence[int]],
    kept: Mapping[int, str],
    reads_step: bool,
) -> list[str]:
    """`readers` has the calls that read each input. `kept` tells the statistics that a call does not move."""
    held = [
        f"self.{x.name} = nnx.Optimizer(model, make_{x.name}_optimizer(), wrt={x.trained})" for x in trainings
    ]
    init = source("def __init__(self, model: Model):", ["self.step = nnx.Variable(jnp.uint32(0))", *held])
    body = [*([_numbered("()")] if reads_step else []), _RESEED, "metrics = {}"]
    calls = sorted({at for each in trainings for at in each.recipe.calls})
    for turns, group in itertools.groupby(calls, lambda at: [x for x in trainings if at in x.recipe.calls]):
        first, *others = group
        lines = list(_call(turns, readers, first, bool(others), kept.get(first)))
        body += ["", *([source(f"for at in range({len(others) + 1}):", lines)] if others else lines)]
    body += ["", "optimizer.step[...] += 1", "return metrics"]
    return [source("class Optimizers(nnx.Module):", [init]), source(_TRAIN_STEP.format("Optimizers"), body)]


def _call(
    turns: Sequence[Training],
    readers: Mapping[str, Sequence[int]],
    call: int,
    repeats: bool,
    kept: str | None,
) -> Iterator[str]:
    own = []
    for name, calls in readers.items():
        first = calls.index(call) if call in calls else 0
        place = f"{first} + at".removeprefix("0 + ") if repeats and call in calls else first
        own += [f'"{name}": batch["{name}"][{place}]'] if calls[1:] else []
    if own:
        yield f"fed = {{**batch, {', '.join(own)}}}"
    if kept:
        yield f"kept = nnx.clone(nnx.state(model, nnx.All(nnx.BatchStat, lambda path, _: {kept}(name_of(path)))))"
    fed, grads = "fed" if own else "batch", {x: f"{x.name}_grads" if turns[1:] else "grads" for x in turns}
    for each in turns:
        metric = "loss" if each.reports else each.loss_fn
        yield f'metrics["{metric}"], {grads[each]} = {each.name}_gradients(model, {fed})'
    for each in turns:
        yield f"optimizer.{each.name}.update(model, {grads[each]}{f', batch={fed}' if each.is_fed else ''})"
    if kept:
        yield "nnx.update(model, kept)"
