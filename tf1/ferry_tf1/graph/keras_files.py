"""The training graph of a compiled Keras model, saved as any TF1 program would save it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterator, Sequence

import h5py
import numpy as np
import tensorflow as tf
from tensorflow.python.keras.layers import normalization_v2
from tensorflow.python.keras.saving import hdf5_format

from ferry_core.errors import UserError


class _RMSprop(tf.keras.optimizers.RMSprop):
    """Since Keras 2.11, epsilon is under the root. Before, it was so only with a momentum."""

    def _resource_apply_dense(self, grad: Any, var: Any, apply_state: Any = None) -> Any:
        if self._momentum:
            return super()._resource_apply_dense(grad, var)
        if self.centered:
            raise ValueError("a centered RMSprop of Keras 2.11 or later")
        rms, rho = self.get_slot(var, "rms"), self._get_hyper("rho", var.dtype)
        square = rms.assign(rho * rms + (1 - rho) * tf.square(grad))
        return var.assign_sub(self._decayed_lr(var.dtype) * grad * tf.rsqrt(square + self.epsilon)).op

    def _resource_apply_sparse(self, grad: Any, var: Any, indices: Any, apply_state: Any = None) -> Any:
        return self._resource_apply_dense(tf.unsorted_segment_sum(grad, indices, tf.shape(var)[0]), var)


# TF 2's classes, as `ferry_convert.keras.copy_for_tf1` names them. Its frozen batch norm uses the moving averages.
_OF_TF2 = {
    "tf2.BatchNormalization": normalization_v2.BatchNormalization,
    "tf2.RMSprop": _RMSprop,
    **{f"tf2.{name}": getattr(tf.keras.optimizers, name) for name in ("Adam", "Adamax", "SGD")},
}


def export(copy: Path, path: Path, folder: Path, collection: str) -> None:
    """From a `copy` of `path`. `collection` gets each dataset's variable, unless Keras had to rearrange them."""
    try:
        model = tf.keras.models.load_model(str(copy), _OF_TF2)
        model._make_train_function()
    except (ValueError, TypeError, KeyError, AttributeError, OSError) as error:
        cause = f"is a Keras model that TF 1.15 cannot build ({' '.join(str(error).split())[:200]})"
        raise UserError(
            cause, path, hint="if it has code of its own, run its program with `ferry run`"
        ) from None
    session, slots = tf.keras.backend.get_session(), model.optimizer.weights
    with h5py.File(str(copy), "r") as file:
        is_masked = any(getattr(each, "_keras_mask", None) is not None for each in model.outputs)
        if is_masked and '"tf2.' in tf.compat.as_text(file.attrs["training_config"]):
            raise UserError(
                "has a masked loss, which Keras 2.11 and later average otherwise than TF 1.15", path
            )
        groups = [file["model_weights"][name] for name in _listed(file["model_weights"], "layer_names")]
        stored = [each for group in groups for each in _datasets(group)]
        pairs = list(zip(stored, (x for layer in model.layers for x in hdf5_format._legacy_weights(layer))))
        stored = list(_datasets(file["optimizer_weights"])) if "optimizer_weights" in file else []
        state = list(zip(stored, slots[1:] if len(stored) == len(slots) - 1 else slots))  # some lack the step
        if not _agree(session, state):  # Keras only warns of that
            raise UserError("has an optimizer state that TF 1.15 cannot load", path)
        if _agree(session, pairs):
            names = {dataset.name: variable.op.name for dataset, variable in pairs + state}
            tf.add_to_collection(collection, json.dumps(names))
    tf.add_to_collection("train_op", model.train_function.updates_op)
    folder.mkdir()
    tf.train.Saver(save_relative_paths=True).save(session, str(folder / "model.ckpt"))


def _listed(group: h5py.Group, key: str) -> Sequence[str]:
    return hdf5_format.load_attributes_from_hdf5_group(group, key)


def _datasets(group: h5py.Group) -> Iterator[h5py.Dataset]:
    return (group[name] for name in _listed(group, "weight_names"))


def _agree(session: tf.Session, pairs: Sequence[tuple[h5py.Dataset, Any]]) -> bool:
    values = session.run([variable for _, variable in pairs])
    return all(np.array_equal(dataset[()], value) for (dataset, _), value in zip(pairs, values))
