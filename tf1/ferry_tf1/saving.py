"""TF checkpoints on this machine's disk. A `Saver` on a `grpc://` session would use the worker's."""

from __future__ import annotations

import glob
import os
import tempfile
from pathlib import Path
from typing import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from ferry_core import files
from ferry_core.errors import JobFailed, UserError


def plain_prefix(prefix: Path) -> str:
    """The name by which TensorFlow can read a bundle. Links go with this process's temporary folder."""
    if files.is_plain(str(prefix.absolute())):
        return str(prefix.absolute())
    links = Path(tempfile.mkdtemp(), "model.ckpt")
    for part in prefix.parent.glob(f"{glob.escape(prefix.name)}.*"):
        Path(f"{links}{part.name[len(prefix.name) :]}").symlink_to(part.absolute())
    return str(links)


class Bundle(Mapping[str, np.ndarray]):
    """A checkpoint as TensorFlow itself reads it, one tensor at a time."""

    def __init__(self, prefix: Path) -> None:
        self.path = prefix
        self._reader = tf.train.NewCheckpointReader(plain_prefix(prefix))
        self.shapes = {name: tuple(shape) for name, shape in self._reader.get_variable_to_shape_map().items()}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.shapes:
            raise KeyError(name)
        try:
            return np.asarray(self._reader.get_tensor(name))
        except tf.errors.OpError as error:
            raise UserError(f"cannot read {name} ({error.message})", self.path) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def save(prefix: Path, parts: Iterable[Mapping[str, np.ndarray]]) -> None:
    """Write a checkpoint with a data file for each part, holding one part in memory at a time."""
    scratch = prefix.with_name(f".{prefix.name}.{os.getpid()}.tmp")
    try:
        scratch.mkdir(parents=True)
        with tf.Session(graph=tf.Graph()) as session:
            written = [_write_part(session, scratch / f"part{n}", part) for n, part in enumerate(parts)]
            merged = str(scratch / prefix.name)
            session.run(
                tf.raw_ops.MergeV2Checkpoints(
                    checkpoint_prefixes=written, destination_prefix=merged, delete_old_dirs=False
                )
            )
        files.flush_to_disk(scratch)
        # The index moves last: until it is there, the checkpoint does not exist.
        for file in sorted(scratch.iterdir(), key=lambda file: file.suffix == ".index"):
            file.replace(prefix.with_name(file.name))
    except (tf.errors.OpError, OSError) as error:
        raise JobFailed(
            f"{prefix}: could not save ({getattr(error, 'message', str(error)).splitlines()[0]})"
        ) from None
    finally:
        files.remove(scratch)


def _write_part(session: tf.Session, prefix: Path, tensors: Mapping[str, np.ndarray]) -> str:
    inputs = [tf.placeholder(tensor.dtype, tensor.shape) for tensor in tensors.values()]
    write = tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=list(tensors), shape_and_slices=[""] * len(inputs), tensors=inputs
    )
    session.run(write, dict(zip(inputs, tensors.values())))
    return str(prefix)
