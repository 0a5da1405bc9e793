"""Writing a bundle of one shard, byte for byte as TensorFlow's Saver writes it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ferry_convert.bundle import entries, table
from ferry_convert.bundle.encoding import masked_crc
from ferry_convert.checkpoint import Tensors, plain, raw_bytes
from ferry_core import files


def write(prefix: Path, tensors: Tensors, opaque: entries.Opaque | None = None) -> None:
    # The index is what makes a bundle visible, so it is renamed into place last.
    with (
        files.replacing(entries.index_file(prefix)) as index,
        files.replacing(entries.data_file(prefix, 0, 1)) as data,
    ):
        rows = [(b"", entries.encode_header(shards=1))]
        with data.open("wb") as file:
            for name in sorted(tensors, key=str.encode):
                rows.append((name.encode(), _append(file, plain(tensors[name])).encode()))
            for key, (entry, stored) in (opaque or {}).items():
                rows.append((key, replace(entry, shard=0, offset=file.tell() if stored else 0).encode()))
                file.write(stored)
        index.write_bytes(table.build(sorted(rows)))
        files.flush_to_disk(index)


def write_state_file(prefix: Path) -> None:
    """The `checkpoint` file through which `tf.train.latest_checkpoint` finds `prefix`."""
    fields = ("model_checkpoint_path", "all_model_checkpoint_paths")
    files.write_text(
        prefix.with_name("checkpoint"), "".join(f'{field}: "{prefix.name}"\n' for field in fields)
    )


def _append(file: BinaryIO, array: np.ndarray) -> entries.Entry:
    offset, data = file.tell(), raw_bytes(array)
    file.write(data.data)
    return entries.Entry(
        entries.DTYPE_CODES[array.dtype], array.shape, 0, offset, data.size, masked_crc(data)
    )
