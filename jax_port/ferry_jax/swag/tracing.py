"""The trainer's compiled step, one call at a time, for parity. Its twin is ferry_tf1/swag/tracing.py."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ferry_convert import open_model
from ferry_core.errors import UserError
from ferry_core.swag.features import Features
from ferry_core.swag.pieces import choose_buckets
from ferry_core.swag.plan import Plan
from ferry_core.tracing import LOGITS, Tensors
from ferry_jax import devices, weights
from ferry_jax.swag import step as steps
from ferry_jax.swag.model import BERTMultipleChoice
from ferry_jax.swag.packing import Inputs
from ferry_jax.swag.trainer import choose_layout
from ferry_jax.versions import versions

# The layers and methods whose outputs are compared, in the order of computation, and their TF1 scopes.
_IN_A_LAYER = {
    "attention.query": "attention/self/query",
    "attention.key": "attention/self/key",
    "attention.value": "attention/self/value",
    "attention": "attention/self",
    "attention_output.dense": "attention/output/dense",
    "attention_output.norm": "attention/output/LayerNorm",
    "intermediate": "intermediate/dense",
    "activate": "intermediate",
    "output.dense": "output/dense",
    "output.norm": "output/LayerNorm",
}
SCOPES = {
    "bert.embeddings.look_up": "bert/embeddings",
    "bert.embeddings.norm": "bert/embeddings/LayerNorm",
    **{"bert.layers.{}." + part: "bert/encoder/layer_{}/" + scope for part, scope in _IN_A_LAYER.items()},
    "bert.pool": "bert/pooler",
}


class Tracer:
    """See `ferry_core.swag.tracing.Tracer`."""

    backend = "jax"
    open_checkpoint = staticmethod(open_model)

    def __init__(
        self, plan: Plan, batches: Sequence[Features], numerics: Mapping[str, Any] | None = None
    ) -> None:
        self._plan, self._layout = plan, choose_layout(plan)
        wanted, found = plan.job.machine.max_cores, len(self._layout.devices)
        if plan.has_dropout and wanted != found:
            cause = f"dropout's masks depend on the number of devices, and JAX has {found}, not {wanted}"
            raise UserError(cause, hint=f"give --max_cores={found}")
        # By default a TPU multiplies float32 in bfloat16, and a GPU in TF32.
        chosen = {"precision": "highest", **(numerics or {})}
        adam, self._precision = chosen.pop("adam", None), chosen["precision"]
        model = steps.fast_model(plan, **chosen)
        self._packer = steps.train_packer(plan, len(self._layout.devices))
        self._buckets = choose_buckets([self._packer.need(batch.lengths()) for batch in batches])
        self._specs = steps.state_shapes(plan, self._layout).named()
        self._tensors: dict[str, jax.Array] = {}
        self._activations = jax.jit(functools.partial(_activations, model))
        self._gradients = jax.jit(functools.partial(steps.gradients, model=model, shards=plan.job.shards))
        self._step = steps.jit_train_step(plan, model, self._layout, adam)

    def describe(self) -> dict[str, str]:
        where = devices.describe(self._layout.devices)
        return {"devices": where, **versions(), "matrix precision": self._precision}

    def read(self, names: Sequence[str]) -> Tensors:
        return {name: self._layout.fetch(self._tensors[name]) for name in names}

    def write(self, tensors: Tensors) -> None:
        for name, value in tensors.items():
            spec = self._specs[name]
            self._tensors[name] = self._layout.put(np.asarray(value, spec.dtype), spec.sharding)

    def activations(self, questions: Features) -> Tensors:
        inputs = questions.input_ids, questions.input_mask, questions.segment_ids
        return jax.device_get(self._activations(self._state().weights, *inputs))

    def gradients(self, batch: Features) -> Tensors:
        state = self._state()
        key = steps.step_key(self._plan, state.slots.count)
        return jax.device_get(self._gradients(state.weights, self._put(batch), key)[-1])

    def step(self, batch: Features) -> tuple[float, float]:
        state, outcome = self._step(self._state(), self._put(batch))
        self._tensors = state.named()
        return float(outcome.loss), float(outcome.learning_rate)

    def _state(self) -> steps.State:
        return steps.State.from_named(self._tensors, self._plan)

    def _put(self, batch: Features) -> Inputs:
        rows = self._layout.rows(steps.DEVICE_AXIS)
        return jax.tree.map(lambda x: self._layout.put(x, rows), self._packer.pack(batch, self._buckets))


def _activations(model: BERTMultipleChoice, named: Mapping, *inputs: jax.Array) -> Mapping[str, jax.Array]:
    """Of the padded model, with zeros for padding. The loss and the gradients are those of the packed one."""
    ids_BT, mask_BT, segments_BT = (x.reshape(-1, x.shape[-1]) for x in inputs)
    filled = weights.fill(model, weights.BERT_WITH_HEAD, named)
    scopes = weights.numbered(SCOPES, len(model.bert.layers))
    logits_B, seen = weights.outputs(filled, scopes, ids_BT, mask_BT, segments_BT)
    seen.update({scope: x * mask_BT[..., None] for scope, x in seen.items() if x.ndim == 3})
    seen[LOGITS] = logits_B.reshape(inputs[0].shape[:2])
    return seen
