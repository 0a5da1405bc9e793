"""TensorFlow's protobuf messages as Python values: data types, shapes, tensors and attributes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import message, text_format

from ferry_convert.bundle.entries import DTYPES
from ferry_convert.checkpoint import reading

STRING = np.dtype(object)  # each element is `bytes`
OPAQUE = np.dtype("V1")  # a resource, a variant or a quantized number
MAX_CONSTANT_BYTES = 1 << 31  # protobuf's own limit on a tensor that is written out in full

PartialShape = tuple[int | None, ...] | None  # None stands for an unknown size, or an unknown rank

_DT_STRING, _REF_OFFSET = 7, 100
_FIELDS = {"float32": "float_val", "float64": "double_val", "int64": "int64_val", "bool": "bool_val"}
_FIELDS |= {"uint32": "uint32_val", "uint64": "uint64_val", "float16": "half_val", "bfloat16": "half_val"}
_FIELDS |= {"complex64": "scomplex_val", "complex128": "dcomplex_val", "object": "string_val"}


def decoding(path: Path) -> AbstractContextManager[None]:
    """Blames the file. Constants and collections are decoded on demand, so damage can show after it is read."""
    damage = (message.Error, text_format.Error, ValueError, LookupError, RecursionError)
    return reading(path, "a TensorFlow graph", *damage)


def decode_dtype(code: int) -> np.dtype:
    code %= _REF_OFFSET
    return STRING if code == _DT_STRING else DTYPES.get(code, OPAQUE)


def decode_shape(proto: Any) -> PartialShape:
    return None if proto.unknown_rank else tuple(None if axis.size < 0 else axis.size for axis in proto.dim)


def decode_tensor(proto: Any) -> np.ndarray:
    """A TensorProto lists its values, of which the last repeats to fill the shape, or holds raw bytes."""
    dtype, shape = decode_dtype(proto.dtype), tuple(axis.size for axis in proto.tensor_shape.dim)
    if dtype == OPAQUE:
        raise ValueError(f"a constant has TensorFlow's data type {proto.dtype}, which is not a plain number")
    if content := proto.tensor_content:
        return np.frombuffer(content, dtype).reshape(shape)
    listed = list(getattr(proto, _FIELDS.get(dtype.name, "int_val")))
    if dtype.name in ("float16", "bfloat16"):
        values = np.array(listed, np.uint16).view(dtype)
    elif dtype.kind == "c":
        values = np.array(listed, np.finfo(dtype).dtype).view(dtype)
    else:
        values = np.array(listed or [b"" if dtype == STRING else 0], dtype)
    if len(values) <= 1:
        return np.broadcast_to(values.reshape(()) if len(values) else np.zeros((), dtype), shape)
    if math.prod(shape) * dtype.itemsize > MAX_CONSTANT_BYTES:
        raise ValueError(f"a constant of shape {shape} is over the limit of {MAX_CONSTANT_BYTES:,} bytes")
    return np.pad(values, (0, math.prod(shape) - len(values)), "edge").reshape(shape)


_DECODERS: dict[str, Any] = {
    "s": lambda text: text.decode(errors="replace"),
    "i": int,
    "f": float,
    "b": bool,
    "type": decode_dtype,
    "shape": decode_shape,
    "tensor": decode_tensor,
    "func": lambda function: function.name,
}


class Attributes(Mapping[str, Any]):
    """A node's attributes, decoded when they are looked up. A list is a tuple, and a function its name."""

    def __init__(self, protos: Any) -> None:
        self.protos = protos

    def __getitem__(self, name: str) -> Any:
        if name not in self.protos:  # a protobuf map would add the key
            raise KeyError(name)
        proto = self.protos[name]
        kind = proto.WhichOneof("value")
        if kind in _DECODERS:
            return _DECODERS[kind](getattr(proto, kind))
        return tuple(decode(item) for kind, decode in _DECODERS.items() for item in getattr(proto.list, kind))

    def functions(self) -> list[str]:
        named = (each for proto in self.protos.values() for each in (proto.func, *proto.list.func))
        return [function.name for function in named if function.name]

    def __contains__(self, name: object) -> bool:
        return name in self.protos

    def __iter__(self) -> Iterator[str]:
        return iter(self.protos)

    def __len__(self) -> int:
        return len(self.protos)
