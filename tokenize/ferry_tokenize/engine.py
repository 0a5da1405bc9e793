"""The fast encoder: gigatoken, kept away from its faults.

- It accepts invalid UTF-8 in silence, so it only gets bytes that Python has decoded or encoded.
- It panics on decoding an unknown id, so it never decodes.
- Its cache of words has no bound, so the oldest is built anew when the process has grown too much.
- If it is missing, or fails or panics, the plain encoder takes over and the user is told.
"""

from __future__ import annotations

import ctypes
import json
import threading
from collections import OrderedDict
from typing import Any

import numpy as np
import psutil

from ferry_tokenize.bpe import Bpe
from ferry_tokenize.vocabulary import BYTE_SYMBOLS

# A cache doubles its table, and holds both while it does. This is too little for two tables of 64 MiB,
# whose doubling at the same moment would take the process past 500 MB.
MAX_GROWTH_BYTES = 190 << 20
# However much the process grows for other reasons, rebuilding must not take all the time.
MIN_BYTES_PER_BUILD = 4 << 20
# Shorter texts keep the GIL, since waiting to get it back would take longer than encoding them.
_LONG_BYTES = 16 << 10


class Engine:
    """Encodes on several threads at once. Each has its own gigatoken, which takes one call at a time."""

    def __init__(self, bpe: Bpe) -> None:
        self.bpe = bpe
        self.failure: str | None = None  # why the plain encoder took over
        # gigatoken wants a token for each byte. Text that would need one of these never reaches it.
        spare = {BYTE_SYMBOLS[byte]: token_id for token_id, byte in enumerate(bpe.absent_bytes, bpe.size)}
        self._definition = json.dumps(
            {
                "model": {
                    "type": "BPE",
                    "vocab": bpe.vocabulary.ids | spare,
                    "merges": bpe.vocabulary.merges,
                },
                "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
            }
        )
        self._process = psutil.Process()
        self._ceiling = self._process.memory_info().rss + MAX_GROWTH_BYTES
        self._tokenizers: OrderedDict[int, Any] = OrderedDict()  # by thread, the oldest first
        self._bytes_since_build = 0

    def encode(self, utf8: bytes) -> np.ndarray:
        self.bpe.check_encodable(utf8)
        if self.failure is None:
            try:
                return self._encode_fast(utf8)
            except (KeyboardInterrupt, SystemExit, MemoryError):
                raise
            except BaseException as error:  # a Rust panic is not an Exception
                self.failure = f"{type(error).__name__}: {error}"
        return np.array(self.bpe.encode(utf8.decode()), np.uint32)

    def bound_memory(self) -> None:
        """Call this after every megabyte or so: a megabyte of new words takes about 16 in the cache."""
        is_due = self._tokenizers and self._bytes_since_build >= MIN_BYTES_PER_BUILD
        if is_due and self._process.memory_info().rss > self._ceiling:
            self._bytes_since_build = 0
            self._tokenizers.popitem(last=False)  # only one, since building it stops every thread

    def _encode_fast(self, data: bytes) -> np.ndarray:
        import gigatoken

        thread = threading.get_ident()
        if (tokenizer := self._tokenizers.get(thread)) is None:
            tokenizer = self._tokenizers[thread] = gigatoken.Tokenizer.from_json(self._definition)
            _return_freed_memory()
        self._bytes_since_build += len(data)
        if len(data) < _LONG_BYTES:
            return tokenizer.encode(data)
        # The one call that releases the GIL without first importing awkward, which takes a second.
        rows, _ = tokenizer.encode_batch_padded(gigatoken.BytesSource(data), pad_id=0, parallel=False)
        return rows[0]


def _return_freed_memory() -> None:
    """glibc keeps what old caches freed. That would count as growth, and bring each rebuild on sooner."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
