"""Checkpoints in every format, read and written without TensorFlow."""

from ferry_convert.checkpoint import Checkpoint
from ferry_convert.formats import open_checkpoint, write_checkpoint
from ferry_convert.locate import find_checkpoint
from ferry_convert.renaming import open_model

__all__ = ["Checkpoint", "find_checkpoint", "open_checkpoint", "open_model", "write_checkpoint"]
