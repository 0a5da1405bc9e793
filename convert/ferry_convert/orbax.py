"""Orbax's PyTree checkpoint: `_METADATA`, which lists the leaves, and a Zarr array for each.

The arrays are reached through TensorStore, as Orbax itself reaches them. Going through Orbax would hold the
whole tree in memory and start a JAX back end, which takes the machine's TPU from whoever is training on it.

Neither checks the arrays' bytes, so ferry adds `checksums/host-N.json`: the CRC-32C of each file that a host wrote.
"""

from __future__ import annotations

import contextlib
import json
import time
import weakref
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import google_crc32c
import numpy as np

from ferry_convert.checkpoint import Checkpoint, LazyTensor, Tensors, is_numeric, plain, reading
from ferry_core import files

if TYPE_CHECKING:
    import tensorstore

METADATA = "_METADATA"
CHECKSUMS, CHECKSUMS_FORMAT = "checksums", 1
_WHAT = "a whole Orbax checkpoint"
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")
_STORES_ZEROS = "store_array_data_equal_to_fill_value"
_DICT_KEY = 2  # Orbax's KeyType
_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"


def to_key(name: str) -> str:
    """The key of a TF1 name in our flat tree. Orbax does not allow `/` in one."""
    return name.replace("%", "%25").replace(".", "%2E").replace("/", ".")


def to_name(key: str) -> str:
    return key.replace(".", "/").replace("%2E", ".").replace("%25", "%")


def read(path: Path) -> Checkpoint:
    files.check_utf8_name(path)
    for file in sorted(path.rglob("*")):
        files.check_not_a_pointer(file)
    lazy, skipped, verify = {}, {}, cache(partial(_verify, path))
    with reading(path, _WHAT, AttributeError, KeyError, TypeError, ValueError):
        metadata = json.loads((path / METADATA).read_bytes())
        spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            # Early Orbax left out chunks of zeros. Otherwise an absent chunk is a lost one.
            "fill_missing_data_reads": not metadata.get(_STORES_ZEROS),
        }
        links = contextlib.ExitStack()
        weakref.finalize(verify, links.close)  # which every tensor holds on to
        folder = links.enter_context(files.plainly_named(path.resolve()))
        store = _store(folder, ocdbt=metadata.get("use_ocdbt", (path / "manifest.ocdbt").exists()))
        for leaf in metadata["tree_metadata"].values():
            key = ".".join(str(part["key"]) for part in leaf["key_metadata"])
            is_array = leaf["value_metadata"]["value_type"] in _ARRAYS
            array = _open_array(store, key, spec) if is_array else None
            if array is None or not is_numeric(array.dtype.numpy_dtype):
                skipped[to_name(key)] = "not numbers"
            else:
                load = partial(_read_tensor, path, array, verify)
                lazy[to_name(key)] = LazyTensor(array.shape, array.dtype.numpy_dtype, load)
    return Checkpoint(path, "orbax", lazy, skipped)


def write(path: Path, tensors: Tensors) -> None:
    files.check_utf8_name(path)
    started = time.time_ns()
    with files.replacing(path) as scratch, files.plainly_named(scratch.resolve()) as folder:
        scratch.mkdir()
        store = _store(folder, ocdbt=True)
        for name in tensors:
            _write_tensor(store, to_key(name), plain(tensors[name]), path)
        leaves = {str((key,)): _leaf(key) for key in sorted(map(to_key, tensors))}
        layout = {"use_ocdbt": True, "use_zarr3": False, _STORES_ZEROS: True}
        files.write_json(scratch / METADATA, {"tree_metadata": leaves, **layout})
        times = {"init_timestamp_nsecs": started, "commit_timestamp_nsecs": time.time_ns()}
        files.write_json(scratch / "_CHECKPOINT_METADATA", {"item_handlers": _HANDLER, **times})
        files.write_text(scratch / "commit_success.txt", "Checkpoint commit was successful\n")
        write_checksums(scratch)


def write_checksums(path: Path, host: int = 0) -> None:
    """The files at the top are left out: they are JSON or carry a CRC, and a pod's hosts each have their own."""
    below = (file for file in sorted(path.glob("*/**/*")) if file.is_file())
    sums = {file.relative_to(path).as_posix(): _checksum(file) for file in below}
    files.write_json(path / CHECKSUMS / f"host-{host}.json", {"format": CHECKSUMS_FORMAT, "crc32c": sums})


def _verify(path: Path) -> None:
    """A checkpoint without checksums passes."""
    with reading(path, _WHAT, AttributeError, KeyError, TypeError, ValueError):
        for record in sorted((path / CHECKSUMS).glob("host-*.json")):
            for name, expected in json.loads(record.read_bytes())["crc32c"].items():
                if not (path / name).is_file() or _checksum(path / name) != expected:
                    raise ValueError(f"{name} does not match its checksum")


def _checksum(file: Path) -> int:
    status = file.stat()
    return _checksum_of(file, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=4096)
def _checksum_of(file: Path, *stamp: int) -> int:
    """Remembered, because a job opens its checkpoint several times."""
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            crc = google_crc32c.extend(crc, block)
    return crc


def _leaf(key: str) -> dict[str, Any]:
    return {
        "key_metadata": [{"key": key, "key_type": _DICT_KEY}],
        "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
    }


def _store(path: Path, ocdbt: bool) -> tensorstore.KvStore:
    import tensorstore

    folder = {"driver": "file", "path": f"{path}/"}
    context = tensorstore.Context({"file_io_sync": False})  # a written folder is flushed once, as a whole
    spec = {"driver": "ocdbt", "base": folder} if ocdbt else folder
    return tensorstore.KvStore.open(spec, context=context).result()


def _open_array(store: tensorstore.KvStore, key: str, spec: dict[str, Any]) -> tensorstore.TensorStore:
    import tensorstore

    return tensorstore.open(spec, kvstore=store / f"{key}/", read=True).result()


def _read_tensor(path: Path, array: tensorstore.TensorStore, verify: Callable[[], None]) -> np.ndarray:
    verify()
    with reading(path, _WHAT, ValueError):
        return array.read().result()


def _write_tensor(store: tensorstore.KvStore, key: str, value: np.ndarray, path: Path) -> None:
    import tensorstore

    spec = {
        "driver": "zarr",
        "metadata": {"compressor": {"id": "zstd", "level": 1}},
        "store_data_equal_to_fill_value": True,
    }
    try:
        array = tensorstore.open(
            spec, kvstore=store / f"{key}/", create=True, dtype=value.dtype, shape=value.shape
        )
        array.result().write(value, can_reference_source_data_indefinitely=True).result()
    except ValueError as error:  # TensorStore's type for every failure, a full disk included
        raise OSError(f"{path}: could not be written ({str(error).partition(' [')[0]})") from error
