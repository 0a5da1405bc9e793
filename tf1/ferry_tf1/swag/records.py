"""Features as TFRecord files, and the input functions that read them."""

from __future__ import annotations

from typing import Any, Callable, Dict

import numpy as np
import tensorflow as tf

from ferry_core.swag.features import Features
from ferry_core.swag.plan import Plan
from ferry_tf1.swag import masks

InputFn = Callable[[Dict[str, Any]], tf.data.Dataset]

SEQUENCES = ("input_ids", "input_mask", "segment_ids")
LABEL = "label_ids"
KEY = "dropout_key"  # see masks.py


def write(path: str, features: Features) -> None:
    with tf.io.TFRecordWriter(path) as writer:
        for row in range(len(features)):
            example = tf.train.Example()
            for name in SEQUENCES:
                example.features.feature[name].int64_list.value.extend(
                    getattr(features, name)[row].ravel().tolist()
                )
            example.features.feature[LABEL].int64_list.value.append(int(features.labels[row]))
            writer.write(example.SerializeToString())


def training_input(path: str, plan: Plan, lengths: np.ndarray, start: int, stop: int) -> InputFn:
    """The plan's batches from step `start` to `stop`. On a TPU, each host reads its own cores' part."""
    batches, all_keys = (
        plan.batches(start, stop),
        masks.Keys(plan, (lengths[r] for r in plan.batches(0, plan.steps))),
    )
    keys = np.array([all_keys.at(step, lengths[rows]) for step, rows in enumerate(batches, start)])

    def input_fn(params: dict[str, Any]) -> tf.data.Dataset:
        context = params.get("context")
        host, hosts = (context.current_host, context.num_hosts) if context else (0, 1)
        places = np.split(np.arange(plan.questions_per_step, dtype=np.int32), hosts)[host]
        size = params["batch_size"]
        rows = batches[:, places].reshape(-1, size)
        order = tf.data.Dataset.from_tensor_slices((rows, keys[:, places].reshape(*rows.shape, -1)))

        # The shuffle is of the whole set, so the host holds all of its records.
        def in_order(records: tf.Tensor) -> tf.data.Dataset:
            return order.map(lambda rows, keys: {**_parse(tf.gather(records, rows), plan), KEY: keys})

        return tf.data.TFRecordDataset(path).batch(plan.questions).flat_map(in_order).prefetch(2)

    return input_fn


def scoring_input(path: str, plan: Plan, questions: int) -> InputFn:
    """Every question in order. A TPU takes only whole batches, so copies of the first fill up the last."""

    def input_fn(params: dict[str, Any]) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(path)
        filler = records.take(1).repeat(-questions % plan.job.actions.predict_batch_size)
        batches = records.concatenate(filler).batch(params["batch_size"], drop_remainder=True)
        return batches.map(lambda batch: _parse(batch, plan)).prefetch(2)

    return input_fn


def _parse(records: tf.Tensor, plan: Plan) -> dict[str, tf.Tensor]:
    shape = [plan.job.data.num_labels, plan.job.data.max_seq_length]
    fields = {name: tf.io.FixedLenFeature(shape, tf.int64) for name in SEQUENCES}
    parsed = tf.io.parse_example(records, {**fields, LABEL: tf.io.FixedLenFeature([], tf.int64)})
    return {name: tf.cast(values, tf.int32) for name, values in parsed.items()}  # a TPU takes no int64
