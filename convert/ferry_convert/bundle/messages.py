"""The protobuf messages in a checkpoint, with the fields that ferry uses. Sizes are read as unsigned."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from ferry_convert.bundle.encoding import Damaged

Fields = dict[
    str, dict[str, tuple[int, Any]]
]  # each field's number and type, which is in a list if it repeats

_FIELDS: Fields = {
    "Version": {"producer": (1, "uint32"), "min_consumer": (2, "uint32")},
    "Header": {"shards": (1, "uint32"), "endianness": (2, "uint32"), "version": (3, "Version")},
    "Axis": {"size": (1, "uint64")},
    "Shape": {"axes": (2, ["Axis"])},
    "Extent": {"start": (1, "uint64"), "length": (2, "uint64")},
    "Slice": {"extents": (1, ["Extent"])},
    "Entry": {
        "dtype": (1, "uint32"),
        "shape": (2, "Shape"),
        "shard": (3, "uint64"),
        "offset": (4, "uint64"),
        "size": (5, "uint64"),
        "crc": (6, "fixed32"),
        "slices": (7, ["Slice"]),
    },
    # A single-file checkpoint has a list of its tensors under the empty key, and then a row for each slice.
    "Listed": {
        "name": (1, "string"),
        "shape": (2, "Shape"),
        "dtype": (3, "uint32"),
        "slices": (4, ["Slice"]),
    },
    "Listing": {"tensors": (1, ["Listed"])},
    "Values": {
        "float32": (5, ["float"]),
        "float64": (6, ["double"]),
        "int32": (7, ["int32"]),
        "int64": (10, ["int64"]),
        "bool": (11, ["bool"]),
        "float16": (13, ["int32"]),
    },
    "Stored": {"values": (3, "Values")},
    "Row": {"listing": (1, "Listing"), "stored": (2, "Stored")},
}


def declare(described: Fields) -> dict[str, Any]:
    """The class of each message."""
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto")
    for name, fields in described.items():
        declared = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label, kind = ("LABEL_REPEATED", kind[0]) if isinstance(kind, list) else ("LABEL_OPTIONAL", kind)
            typed = {"type_name": f".{kind}"} if kind in described else {"type": f"TYPE_{kind.upper()}"}
            declared.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in described}


Header, Entry, Row = map(declare(_FIELDS).__getitem__, ("Header", "Entry", "Row"))


def parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except message.DecodeError as error:
        raise Damaged("a row is not the message that it should be") from error
