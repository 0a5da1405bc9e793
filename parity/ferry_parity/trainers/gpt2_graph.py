"""Whether a saved graph is ferry's GPT-2 trainer, and with which flags."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferry_convert import Checkpoint, families, open_checkpoint
from ferry_core import events, options, tracing
from ferry_core.gpt2 import hparams as names
from ferry_core.gpt2 import tracing as gpt2_tracing
from ferry_core.gpt2.hparams import OPTIMIZER_STEP, Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import StepInfo, optimizer_shapes, trained_names
from ferry_core.gpt2.plan import Plan, Position, has_optimizer
from ferry_core.traces import Entry
from ferry_core.tracing import Taken, Tensors
from ferry_graph.analysis.anatomy import Anatomy, Differs
from ferry_jax.gpt2.tracing import Tracer
from ferry_parity.comparison import Result
from ferry_parity.trainers import comparing

WINDOW = 128  # of the steps. One forward pass also takes all of n_ctx.

_OPTIMIZERS = {"Adam": "adam", "GradientDescent": "sgd"}
_ADAM = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
_POWERS = {"beta1_power": _ADAM["beta1"], "beta2_power": _ADAM["beta2"]}
_LAST_LAYER = "model/ln_f"


def settings(anatomy: Anatomy, checkpoint: Checkpoint) -> dict[str, Any]:
    """The flags that the graph records. Raises `Differs` where no flags would do."""
    step, variables = anatomy.step, anatomy.graph.variables
    built: dict[str, Any] = {
        name: each.shape for name, each in variables.items() if each.trainable and each.shape
    }
    sizes = families.GPT2.measure(built | checkpoint.shapes)  # a save may lack frozen weights
    hparams = Hparams(**sizes, n_head=1)
    anatomy.check_weights(hparams.weight_shapes())
    found = _optimizer(anatomy) | _batch(anatomy, hparams.n_ctx)
    found |= {"n_head": heads} if (heads := anatomy.heads()) else {}
    job = options.build(Job, found)
    slots = [name for name in optimizer_shapes(job, hparams) if name != OPTIMIZER_STEP]
    powers = _POWERS if found["optimizer"] == "adam" else {}
    reset = {node.name for node in anatomy.graph.needed(step.calls[0].targets)} if step.calls[1:] else set()
    sums = [name for name in anatomy.writes if name in reset]
    anatomy.check_updates(trained_names(job, hparams), [*slots, *powers, *sums])
    anatomy.check_smooth({name for each in anatomy.dropouts() for name in each.nodes})
    layers = hparams.n_layer
    sites = {
        "embd_dropout": (r"Add (Resource)?Gather model/w[tp]e", 1),
        "attn_dropout": (r"(Softmax|RealDiv Exp) .*model/h\d+/attn/c_attn/b", layers),
        "res_dropout": (r"(Bias)?Add model/h\d+/(attn|mlp)/c_proj/b", 2 * layers),
    }
    rates: dict[str, Any] = {"dropout": 0.0, "noise": 0.0, **anatomy.dropout_rates(sites)}
    if rates["attn_dropout"] == rates["res_dropout"]:
        rates |= {"dropout": rates["res_dropout"], "attn_dropout": None, "res_dropout": None}
    return found | rates


def _batch(anatomy: Anatomy, n_ctx: int) -> dict[str, Any]:
    step = anatomy.step
    if len(step.inputs) != 1:
        raise Differs(
            f"it takes {', '.join(each.name for each in step.inputs) or 'no input'}, and not just tokens"
        )
    if anatomy.graph.shards > 1:
        raise Differs(f"it has {anatomy.graph.shards} shards, which each take a batch")
    (tokens,), fed = step.inputs, [bool(call.inputs) for call in step.calls]
    if len(tokens.shape or ()) != 2 or (tokens.dtype and tokens.dtype.kind != "i"):
        raise Differs(f"its input {tokens.name} is not rows of tokens")
    if fed != [True] and fed != [False, *[True] * (len(fed) - 2), False]:
        raise Differs(f"its step is {len(fed)} calls, and not an accumulation of gradients")
    assert tokens.shape
    rows, length = tokens.shape
    found: dict[str, Any] = {"accumulate_gradients": sum(fed), "shifted_targets": length == n_ctx + 1}
    found |= {"batch_size": rows} if rows else {}
    return found | ({"sample_ctx": length} if length and length < n_ctx else {})


def _optimizer(anatomy: Anatomy) -> dict[str, Any]:
    step = anatomy.step
    kinds = [each.name for each in step.optimizers]
    if len(kinds) != 1 or kinds[0] not in _OPTIMIZERS:
        raise Differs(f"its optimizer is {' and '.join(kinds) or 'not one that ferry knows'}")
    (optimizer,) = step.optimizers
    comparing.check_settings(optimizer.settings, _ADAM if optimizer.name == "Adam" else {})
    found: dict[str, Any] = {"optimizer": _OPTIMIZERS[optimizer.name], "clip_norm": 0.0}
    if "learning_rate" in optimizer.settings:
        found |= {"learning_rate_cos": False, "learning_rate_decay_steps": 0}
        found |= {"learning_rate": optimizer.settings["learning_rate"]}
    elif step.learning_rate and step.learning_rate in step.constants:  # the program set it
        found["learning_rate"] = float(str(step.constants[step.learning_rate][()]))
    else:
        raise Differs(f"its learning rate follows a schedule, {optimizer.learning_rate}")
    gradient = anatomy.gradient_of(optimizer.variables[0], "")
    return found | {
        "sum_gradients": bool(gradient and anatomy.source(gradient).name in anatomy.graph.variables),
        "only_train_transformer_layers": not any(name in anatomy.writes for name in names.EMBEDDINGS),
        "freeze_final_norm": not any(name in anatomy.writes for name in names.FINAL_NORM),
    }


def compare(anatomy: Anatomy, plan: Plan, recorded: Mapping[str, Any], emit: events.Emit) -> Result:
    """From the plan's starting state, with the `recorded` flags, on random tokens. Raises `Differs`."""
    step, hparams = anatomy.step, plan.hparams
    flags = {name: value for name, value in recorded.items() if not name.endswith("dropout")}
    if recorded["sum_gradients"] and len(step.calls) > 4:  # two batches show what any number do
        step = dataclasses.replace(step, calls=(*step.calls[:3], step.calls[-1]))
        anatomy, flags["accumulate_gradients"] = Anatomy(step), 2
    fixed = (step.inputs[0].shape or (None, None))[1]
    length = min(fixed, hparams.n_ctx + 1) if fixed else min(WINDOW, hparams.n_ctx)
    job = options.build(
        Job, {"batch_size": 2, **flags, "sample_ctx": length - flags["shifted_targets"], "max_cores": 1}
    )
    random, rows = np.random.RandomState(0), job.optimizer.accumulate_gradients * job.data.batch_size
    whole = (
        None if fixed or length == hparams.n_ctx else random.randint(hparams.n_vocab, size=(1, hparams.n_ctx))
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "batches.npy")
        np.save(path, random.randint(hparams.n_vocab, size=(comparing.FREE_STEPS, rows, length)))
        assert plan.start.checkpoint
        has_state = has_optimizer(open_checkpoint(plan.start.checkpoint).shapes, job, hparams)
        start = dataclasses.replace(plan.start, with_optimizer=has_state, position=Position())
        plan = Plan(job, hparams, start, Path(), batches=path)

        def trace_graph() -> list[Entry]:
            run = _Run(plan, _Tracer(anatomy, plan), whole)
            run.slots.pop(OPTIMIZER_STEP)
            entries = tracing.record(run, True, "tracing the graph", emit)
            # A third of this bias has no true gradient, and Adam turns its rounding into a step of any size.
            return [
                each
                for each in entries
                if not (each.key.kind == "update" and each.key.name.endswith("c_attn/b"))
            ]

        def trace_ours() -> list[Entry]:
            run = _Run(plan, Tracer(job, hparams), whole)
            return tracing.record(run, False, "tracing ferry's trainer", emit)

        about = {
            "model": f"GPT-2, {hparams.n_layer} layers of width {hparams.n_embd}, {hparams.n_head} heads",
            "batch": f"{rows} x {length} random tokens",
            "optimizer": job.optimizer.optimizer,
            "dropout": "off",
        }
        return comparing.hold_to_graph(anatomy, about, trace_graph, trace_ours)


class _Run(gpt2_tracing.TracedRun):
    """In its second step it looks at a `whole` window, where an edit such as local attention would show."""

    def __init__(self, plan: Plan, tracer: Any, whole: np.ndarray | None) -> None:
        super().__init__(plan, comparing.FREE_STEPS, tracer)
        self._whole = whole

    def activations(self, step: int) -> Tensors:
        if not step or self._whole is None:
            return super().activations(step)
        seen = self._tracer.activations(self._whole.astype(np.int32))
        return {_LAST_LAYER: seen[_LAST_LAYER]} if _LAST_LAYER in seen else {}


class _Tracer(comparing.GraphTracer):
    """Both the `Tracer` and its `Member`, as far as a trace uses them."""

    def __init__(self, anatomy: Anatomy, plan: Plan) -> None:
        weights, self._slots = plan.hparams.weight_shapes(), optimizer_shapes(plan.job, plan.hparams)
        self._powers = _POWERS if plan.job.optimizer.optimizer == "adam" else {}
        layers = {name.removesuffix("/b"): name for name in weights if name.endswith("/b")}
        trained = dict.fromkeys(trained_names(plan.job, plan.hparams), "")
        super().__init__(anatomy, [*weights, *self._slots, *self._powers], layers, trained)
        self.member, self._plan, self._input = self, plan, anatomy.step.inputs[0].name

    def write(self, tensors: Tensors) -> None:
        super().write({name: value for name, value in tensors.items() if name != OPTIMIZER_STEP})
        if OPTIMIZER_STEP in tensors:
            updates = int(tensors[OPTIMIZER_STEP])
            super().write({name: np.array(beta ** (updates + 1)) for name, beta in self._powers.items()})

    def reset_optimizer(self) -> None:
        for name, shape in self._slots.items():
            self.write({name: np.zeros(shape, np.float32)})

    def activations(self, tokens: np.ndarray) -> Tensors:
        (rows, length), shape = tokens.shape, self._plan.shape
        is_whole = length > shape.length
        wanted = {scope: x for scope, x in self._outputs.items() if scope == _LAST_LAYER or not is_whole}
        filled = np.pad(tokens, [(0, shape.rows - rows), (0, self._plan.job.data.shifted_targets)])
        seen = self._fetch(wanted, {self._input: filled}) if wanted else {}
        return {scope: comparing.by_token(scope, x, shape.rows, length)[:rows] for scope, x in seen.items()}

    def step(self, batch: np.ndarray, info: StepInfo) -> Any:
        loss, rate, gradients = self._train({self._input: batch}, self._gradients)
        return _Taken(loss, rate, gradients)


class _Taken(Taken):
    """Also an `Outcome`."""

    @property
    def learning_rate(self) -> float:
        return self.rate
