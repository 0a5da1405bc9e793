"""A view into a JAX member, for parity. Read it beside `ferry_tf1/gpt2/tracing.py`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import StepInfo
from ferry_core.tracing import LOGITS, Taken, Tensors
from ferry_jax import devices, weights
from ferry_jax.gpt2.member import Member
from ferry_jax.gpt2.model import GPT2
from ferry_jax.gpt2.step import fast_model
from ferry_jax.versions import versions

# The layers and methods whose outputs are compared, in the order of computation, and their TF1 scopes.
_IN_A_BLOCK = (
    "ln_1",
    "attn.c_attn",
    "attn.heads",
    "attn.c_proj",
    "ln_2",
    "mlp.c_fc",
    "mlp.gelu",
    "mlp.c_proj",
)
SCOPES = {
    "embeddings": "model/embeddings",
    **{"h.{}." + part: "model/h{}/" + part.replace(".", "/") for part in _IN_A_BLOCK},
    "h.{}": "model/h{}",
    "ln_f": "model/ln_f",
}


class Tracer:
    """See `ferry_core.gpt2.tracing.Tracer`."""

    def __init__(self, job: Job, hparams: Hparams, numerics: Mapping[str, Any] | None = None) -> None:
        # By default a TPU multiplies float32 in bfloat16, and a GPU in TF32.
        self.member = Member(job, hparams, numerics={"precision": "highest", **(numerics or {})})
        # A recomputed block's outputs could not leave it.
        model = fast_model(self.member.model.config, self.member.layout, recompute=False)
        self._activations = jax.jit(functools.partial(_activations, model))
        self._gradients = jax.jit(self.member.train_step.accumulate)

    def describe(self) -> dict[str, str]:
        precision = str(self.member.model.config.precision)
        return {
            "devices": devices.describe(self.member.layout.devices),
            **versions(),
            "matrix precision": precision,
        }

    def widen_softmax(self, is_wide: bool) -> None:
        """A TPU has no float64. So a JAX trace's floor leaves out TF's bias, and TF1's is the one to use."""

    def activations(self, tokens: np.ndarray) -> Tensors:
        layout = self.member.layout
        filled = np.pad(tokens, [(0, -len(tokens) % len(layout.devices)), (0, 0)], "edge")
        seen = self._activations(self.member.state, layout.put(filled, layout.rows()))
        return {scope: np.asarray(output)[: len(tokens)] for scope, output in seen.items()}

    def step(self, batch: np.ndarray, info: StepInfo) -> Taken:
        layout, keys = self.member.layout, info.keys(len(batch))
        _, gradients = self._gradients(self.member.state, layout.put(batch, layout.rows(axis=1)), keys)
        gradients = jax.device_get(gradients)  # before the step takes the state's memory for its own
        loss, rate = self.member.step(batch, info)
        return Taken(float(loss), float(rate), gradients)


def _activations(model: GPT2, named: Mapping, tokens_BT: jax.Array) -> Mapping[str, jax.Array]:
    scopes = weights.numbered(SCOPES, len(model.h))
    logits_BTV, seen = weights.outputs(weights.fill(model, weights.GPT2, named), scopes, tokens_BT)
    seen[LOGITS] = logits_BTV
    return seen
