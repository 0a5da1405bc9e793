"""The Estimator's training graph in a plain session, for parity. Its twin is ferry_jax/swag/tracing.py."""

from __future__ import annotations

import dataclasses
from typing import Sequence

import numpy as np
import tensorflow as tf

from ferry_core.swag.config import GLOBAL_STEP
from ferry_core.swag.features import Features
from ferry_core.swag.plan import Plan, Start
from ferry_core.tracing import LOGITS, Tensors
from ferry_tf1.saving import Bundle
from ferry_tf1.scopes import capture
from ferry_tf1.swag import estimator, masks, records, step
from ferry_tf1.swag.step import Inputs
from ferry_tf1.versions import versions


class Tracer:
    """See `ferry_core.swag.tracing.Tracer`."""

    backend = "tf1"
    open_checkpoint = Bundle

    def __init__(self, plan: Plan, batches: Sequence[Features]) -> None:
        self._plan, self._session = plan, tf.Session(graph=tf.Graph())
        self._keys = masks.Keys(plan, (batch.lengths() for batch in batches))
        self._watchers: dict[int, tuple[Inputs, dict[str, tf.Tensor]]] = {}
        with self._session.graph.as_default():
            tf.train.create_global_step()
            self._inputs = _placeholders(batches[0])
            features = dict(zip((*records.SEQUENCES, records.LABEL), self._inputs))
            self._keys_Q5 = features[records.KEY] = tf.placeholder(
                tf.int32, [len(batches[0]), masks.KEY_SIZE]
            )
            self._train = estimator.model_fn(
                features, tf.estimator.ModeKeys.TRAIN, plan, Start(None, {})
            ).train_op
            (self._history,) = tf.get_collection(estimator.HISTORY)
            self._variables = {variable.op.name: variable for variable in tf.global_variables()}
            self._weights = {name: self._variables[name] for name in plan.weight_shapes()}
            *_, self._gradients = step.gradients(self._weights, self._inputs, self._keys_Q5, plan)
            self._session.run(self._history.initializer)

    def describe(self) -> dict[str, str]:
        return {"devices": "CPU:0", **versions()}

    def read(self, names: Sequence[str]) -> Tensors:
        return self._session.run({name: self._variables[name] for name in names})

    def write(self, tensors: Tensors) -> None:
        writes = {self._variables[name].initializer: value for name, value in tensors.items()}
        self._session.run(list(writes), {write.inputs[1]: value for write, value in writes.items()})

    def activations(self, questions: Features) -> Tensors:
        """As [rows, tokens, ...], with zeros for padding."""
        if len(questions) not in self._watchers:
            with self._session.graph.as_default(), capture() as seen:
                inputs = _placeholders(questions)
                seen[LOGITS] = step.logits(self._weights, inputs, self._plan)
            del seen["bert/pooler/dense"]  # a trace holds the pooler only after its tanh
            self._watchers[len(questions)] = inputs, seen
        inputs, seen = self._watchers[len(questions)]
        values = dict(zip(seen, self._session.run(list(seen.values()), _feeds(inputs, questions))))
        mask_BT1 = questions.input_mask.reshape(-1, questions.input_mask.shape[-1], 1) > 0
        for scope in set(values) - {"bert/pooler", LOGITS}:
            values[scope] = values[scope].reshape(*mask_BT1.shape[:2], -1) * mask_BT1
        return values

    def gradients(self, batch: Features) -> Tensors:
        return self._session.run(self._gradients, self._step_feeds(batch))

    def step(self, batch: Features) -> tuple[float, float]:
        self._session.run(self._train, self._step_feeds(batch))
        ((loss, _, rate),) = self._session.run(self._history).tolist()
        return loss, rate

    def _step_feeds(self, batch: Features) -> dict[tf.Tensor, np.ndarray]:
        keys = self._keys.at(int(self.read([GLOBAL_STEP])[GLOBAL_STEP]), batch.lengths())
        return {**_feeds(self._inputs, batch), self._keys_Q5: keys}


def _placeholders(like: Features) -> Inputs:
    return Inputs(*(tf.placeholder(tf.int32, array.shape) for array in dataclasses.astuple(like)))


def _feeds(inputs: Inputs, questions: Features) -> dict[tf.Tensor, np.ndarray]:
    return dict(zip(inputs, dataclasses.astuple(questions)))
