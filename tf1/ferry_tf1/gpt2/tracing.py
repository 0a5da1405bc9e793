"""A view into a TF1 member, for parity. Read it beside `ferry_jax/gpt2/tracing.py`."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import tensorflow as tf

from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import StepInfo
from ferry_core.tracing import LOGITS, Taken, Tensors
from ferry_tf1.gpt2.member import Member
from ferry_tf1.gpt2.model import model
from ferry_tf1.scopes import capture
from ferry_tf1.versions import versions


class Tracer:
    """See `ferry_core.gpt2.tracing.Tracer`."""

    def __init__(self, job: Job, hparams: Hparams) -> None:
        self.member = _Widening(job, hparams)

    def describe(self) -> dict[str, str]:
        return {"devices": self.member.describe(), **versions()}

    def widen_softmax(self, is_wide: bool) -> None:
        self.member.is_wide = is_wide

    def activations(self, tokens: np.ndarray) -> Tensors:
        def build() -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            tokens_BT = tf.placeholder(tf.int32, tokens.shape)
            with capture() as seen:
                seen[LOGITS] = model(tokens_BT, self.member.graph.config)
            return tokens_BT, seen

        tokens_BT, seen = self.member.graph.on_first_core(("activations", tokens.shape), build)
        values = self.member.run(list(seen.values()), {tokens_BT: tokens})
        return {scope: value.reshape(*tokens.shape, -1) for scope, value in zip(seen, values)}

    def step(self, batch: np.ndarray, info: StepInfo) -> Taken:
        step = self.member.graph.train_step()
        return Taken(*step.run(self.member.run, batch, info, also=step.gradients))


class _Widening(Member):
    """TF's cross-entropy kernel loses the smallest of 50,257 terms, so its probabilities add up to more than 1.

    In a trained GPT-2 that moves gradients by 1e-4. It is rounding, so the noise floor has to show it.
    """

    is_wide = False

    def run(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
        if self.is_wide and feeds and isinstance(fetches, list):
            loss = self.graph.train_step().loss
            if any(fetch is loss for fetch in fetches):
                narrow, wide = self.graph.part("wide softmax", self._in_float64)
                feeds = {**feeds, **dict(zip(narrow, super().run(wide, feeds)))}
        return super().run(fetches, feeds)

    def _in_float64(self) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The outputs of each core's kernel, and the same outputs as float64 gives them."""
        narrow, wide = [], []
        for op in self.graph.graph.get_operations():
            if op.type == "SparseSoftmaxCrossEntropyWithLogits":
                logits, labels = op.inputs
                outputs = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
                    features=tf.cast(logits, tf.float64), labels=labels
                )
                narrow += op.outputs
                wide += [tf.cast(output, tf.float32) for output in outputs]
        return narrow, wide
