"""Whether a saved graph is ferry's SWAG trainer, and with which flags."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferry_convert import Checkpoint, families
from ferry_core import events, options
from ferry_core.errors import some
from ferry_core.swag import tracing
from ferry_core.swag.config import ADAM_MEAN, ADAM_SQUARE, GLOBAL_STEP, HEAD_BIAS, BertConfig
from ferry_core.swag.features import Features
from ferry_core.swag.job import SwagJob
from ferry_core.swag.plan import HEAD_DROPOUT, Plan, Start
from ferry_core.traces import Entry
from ferry_core.tracing import LOGITS, Tensors
from ferry_graph import engine
from ferry_graph.analysis.anatomy import Anatomy, Differs
from ferry_graph.graph import node_name
from ferry_jax.swag import optimizers
from ferry_jax.swag.tracing import Tracer
from ferry_parity.comparison import Result
from ferry_parity.trainers import comparing

_FEATURES = {
    "input_ids": "input_ids",
    "input_mask": "input_mask",
    "segment_ids": "segment_ids",
    "label_ids": "labels",
}
_ADAM = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-6}
_DECAY = 0.01
_PROBES = 64  # steps at which the schedules are compared, besides those next to the graph's own constants


@dataclass(frozen=True)
class Recorded:
    flags: Mapping[str, Any]
    config: Mapping[str, Any]  # fields of the model's configuration
    steps: int
    warmup_steps: int

    @property
    def warmup_proportion(self) -> float:
        """The shortest decimal that gives the warm-up."""
        exact = (self.warmup_steps + 0.5) / self.steps
        shares = (
            round(share, digits) for digits in range(12) for share in (self.warmup_steps / self.steps, exact)
        )
        return min(next(share for share in shares if int(self.steps * share) == self.warmup_steps), 1.0)


def settings(anatomy: Anatomy, checkpoint: Checkpoint) -> Recorded:
    """Raises `Differs` where no flags would do."""
    step, sizes = anatomy.step, families.BERT.measure(checkpoint.shapes)
    config = families.BERT.build(sizes, 1, None)
    assert isinstance(config, BertConfig)
    weights = {**config.weight_shapes(), **config.head_shapes()}
    anatomy.check_weights(weights)
    flags = _batch(anatomy)
    if [each.name for each in step.optimizers] != ["hand-written Adam"] or step.global_step != GLOBAL_STEP:
        raise Differs(f"its optimizer is {some(each.name for each in step.optimizers)}, and not BERT's own")
    comparing.check_settings(step.optimizers[0].settings, _ADAM)
    anatomy.check_updates(
        weights, [f"{name}/{slot}" for name in weights for slot in (ADAM_MEAN, ADAM_SQUARE)]
    )
    for name, shape in weights.items():  # at BERT's rates, a step's decay is within the weight's rounding
        setting, stock = f"decay of {name}", _DECAY if len(shape) > 1 else 0.0
        comparing.check_settings({setting: anatomy.decay_of(name)}, {setting: stock})
    clips = dict(anatomy.clips())
    if list(clips.values()) != [optimizers.MAX_NORM]:
        raise Differs(f"it does not clip the gradients to a global norm of {optimizers.MAX_NORM:g}")
    peak, steps, warmup_steps, schedule = _schedule(anatomy)
    masks = {name for each in anatomy.dropouts() for name in each.nodes}
    anatomy.check_smooth({*masks, *schedule, *(node.name for node in clips)})

    dropout, stated = _dropout(anatomy, config.num_hidden_layers)
    ops = {node.op for node in anatomy.nodes}
    flags |= dropout | {"learning_rate": peak, "gelu": "erf" if "Erf" in ops or "Relu" in ops else "tanh"}
    stated |= {"hidden_act": "relu"} if "Relu" in ops else {}
    stated |= {"num_attention_heads": heads} if (heads := anatomy.heads()) else {}
    return Recorded(flags, stated, steps, warmup_steps)


def _batch(anatomy: Anatomy) -> dict[str, Any]:
    inputs = {each.feature or node_name(each.name): each for each in anatomy.step.inputs}
    shape = inputs["input_ids"].shape if "input_ids" in inputs else None
    if inputs.keys() != _FEATURES.keys() or len(anatomy.step.calls) > 1:
        raise Differs(f"it takes {some(inputs, limit=8)}, and not just SWAG's features")
    if not shape or len(shape) != 3 or None in shape[1:]:
        raise Differs("its input_ids are not [question, ending, piece]")
    shards = anatomy.graph.shards
    found = {"num_labels": shape[1], "max_seq_length": shape[2], "shards": shards, "accumulate_gradients": 1}
    return found | ({"train_batch_size": shape[0] * shards} if shape[0] else {})


def _schedule(anatomy: Anatomy) -> tuple[float, int, int, list[str]]:
    """The peak, the last step, the warm-up, and the nodes that compute the rate."""
    graph, rate = anatomy.graph, anatomy.step.learning_rate
    above = {node.name for node in graph.needed([rate] if rate else [])}
    nodes = [node for node in anatomy.nodes if node.name in above]
    limits = {node.op: anatomy.number(node.inputs[1]) for node in nodes if node.op in ("Minimum", "Less")}
    constants = [number for node in nodes if node.op == "Const" and (number := anatomy.number(node.name))]
    steps, warmup_steps = int(limits.get("Minimum") or 0), int(limits.get("Less") or 0)
    other = Differs("its learning rate is not BERT's linear warm-up and decay")
    if (
        not rate
        or not 0 <= warmup_steps < steps < 2**31
        or above & set(graph.variables) - _locals(anatomy) != {GLOBAL_STEP}
    ):
        raise other
    near = [int(number) + offset for number in constants if 1 <= number < 2**31 - 1 for offset in (-1, 0, 1)]
    probes = np.unique([*np.linspace(0, steps, _PROBES).astype(int), *near])
    session = engine.Session(graph, engine.initial_state(graph, above & set(graph.variables)))
    rates = []
    for probe in probes:
        session.assign({GLOBAL_STEP: np.array(probe, graph.variables[GLOBAL_STEP].dtype)})
        rates.append(session.run([rate]).scalar(rate))
    shares = np.where(probes < warmup_steps, probes / max(warmup_steps, 1), np.maximum(1 - probes / steps, 0))
    for peak in constants:
        if np.allclose(rates, peak * shares, rtol=0, atol=1e-6 * peak):
            return peak, steps, warmup_steps, [node.name for node in nodes]
    raise other


def _locals(anatomy: Anatomy) -> set[str]:
    return {name for name, variable in anatomy.graph.variables.items() if variable.local}


def _dropout(anatomy: Anatomy, layers: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """As flags, and as fields of the configuration."""
    hidden = r"Add (Sub|Mul) bert/embeddings/LayerNorm/\w+|(Bias)?Add bert/encoder/.*output/dense/bias"
    sites = {
        "hidden_dropout_prob": (hidden, 1 + 2 * layers),
        "attention_probs_dropout_prob": (r"Softmax .*bert/encoder/layer_\d+/attention/self/.*", layers),
        "dropout in the head": (r"Tanh (Bias)?Add bert/pooler/dense/bias", 1),
    }
    rates = anatomy.dropout_rates(sites)
    head = rates.pop("dropout in the head")
    if head != HEAD_DROPOUT and set(rates.values()) != {head}:
        raise Differs(f"its head's dropout is {head}, not {HEAD_DROPOUT}")
    return {"dropout": None if head == HEAD_DROPOUT else head}, rates


def compare(
    anatomy: Anatomy, recorded: Recorded, config: BertConfig, start: Start, emit: events.Emit
) -> Result:
    """On random questions. Raises `Differs`."""
    flags = {"train_batch_size": 2, **recorded.flags, "warmup_proportion": recorded.warmup_proportion}
    job = options.build(
        SwagJob, flags | {"input_data": "", "dropout": 0, "num_train_epochs": 1, "max_cores": 1}
    )
    plan = Plan.make(job, config, recorded.steps * job.training.train_batch_size)
    random = np.random.RandomState(0)
    batches = [_random_questions(plan, random) for _ in range(comparing.FREE_STEPS)]
    true_norm = Anatomy(dataclasses.replace(anatomy.step, graph=anatomy.with_true_norm()))

    def trace_graph() -> list[Entry]:
        return tracing.record(plan, start, batches, True, emit, _Tracer(true_norm, plan))

    def trace_ours() -> list[Entry]:
        tracer = Tracer(plan, batches)
        return tracing.record(plan, start, batches, False, emit, tracer)

    layers = f"{config.num_hidden_layers} layers of width {config.hidden_size}"
    about = {
        "model": f"BERT, {layers}, {config.num_attention_heads} heads",
        "batch": f"{plan.questions_per_step} random questions of {job.data.max_seq_length} pieces",
        "optimizer": f"BERT's Adam, {job.shards} shards" if job.shards > 1 else "BERT's Adam",
        "dropout": "off",
    }
    return comparing.hold_to_graph(anatomy, about, trace_graph, trace_ours)


def _random_questions(plan: Plan, random: np.random.RandomState) -> Features:
    """Of all lengths. The first fills its row."""
    data = plan.job.data
    shape, places = (plan.questions_per_step, data.num_labels, 1), np.arange(data.max_seq_length)
    lengths = random.randint(3, data.max_seq_length + 1, shape)
    lengths.flat[0] = data.max_seq_length
    mask = (places < lengths).astype(np.int8)
    ids = random.randint(plan.config.vocab_size, size=mask.shape, dtype=np.int32) * mask
    labels = random.randint(data.num_labels, size=len(ids), dtype=np.int32)
    return Features(ids, mask, (places >= lengths // 2) * mask, labels)


class _Tracer(comparing.GraphTracer):
    """See `ferry_core.swag.tracing.Tracer`."""

    def __init__(self, anatomy: Anatomy, plan: Plan) -> None:
        weights = plan.weight_shapes()
        held = [f"{name}{slot}" for name in weights for slot in ("", f"/{ADAM_MEAN}", f"/{ADAM_SQUARE}")]
        biases = [name for name in weights if name.endswith(("/bias", "/beta")) and "pooler" not in name]
        layers = {name.rpartition("/")[0]: name for name in biases} | {LOGITS: HEAD_BIAS}
        super().__init__(
            anatomy, [*held, GLOBAL_STEP], layers, {name: f"{name}/{ADAM_MEAN}" for name in weights}
        )
        self._plan = plan

    def describe(self) -> dict[str, str]:
        return {}

    def activations(self, questions: Features) -> Tensors:
        count, (_, endings, length) = self._plan.questions_per_step, questions.input_ids.shape
        seen = dict(self._fetch(self._outputs, _named(questions[np.arange(count) % len(questions)])))
        logits = {LOGITS: seen.pop(LOGITS).reshape(count, -1)[: len(questions)]} if LOGITS in seen else {}
        mask = questions.input_mask.reshape(-1, length, 1)
        rows = {scope: comparing.by_token(scope, x, count * endings, length) for scope, x in seen.items()}
        return {scope: x[: len(mask)] * mask for scope, x in rows.items()} | logits

    def gradients(self, batch: Features) -> Tensors:
        found = self._fetch(self._gradients, _named(batch))
        return {name: x[0] if self._plan.job.shards > 1 else x for name, x in found.items()}

    def step(self, batch: Features) -> tuple[float, float]:
        return self._train(_named(batch), {})[:2]


def _named(batch: Features) -> dict[str, np.ndarray]:
    return {feature: getattr(batch, field) for feature, field in _FEATURES.items()}
