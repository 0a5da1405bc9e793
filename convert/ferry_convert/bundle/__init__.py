"""TensorFlow's checkpoint bundle: `PREFIX.index`, a table of entries, and `PREFIX.data-*`, raw bytes."""

from ferry_convert.bundle.reader import read, read_opaque
from ferry_convert.bundle.writer import write, write_state_file

__all__ = ["read", "read_opaque", "write", "write_state_file"]
