"""Which tokens each step trains on."""

from __future__ import annotations

import bisect
import itertools
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence, Union

import numpy as np

from ferry_core import tokens
from ferry_core.errors import JobFailed, UserError, as_given
from ferry_core.files import check_not_a_pointer

DRAWN_AHEAD = 200  # the original drew this many windows at a time, and used them from the last backwards
RAREST_WINDOW = 1e-4  # below this share of usable starts, drawing again until one fits would stall the run
MAX_ZIPPED = 1 << 30  # bytes of batches in an .npz, which is read whole
_KEY_WORDS = 624  # in the state of NumPy's Mersenne Twister


class DatasetChanged(JobFailed):
    """Another program rewrote a mapped file in place. To read past its new end would be a bus error."""


class Mapped:
    """A file that is read through a map. One that is replaced by rename stays as it was for this process."""

    def __init__(self, path: Path, tokens: np.ndarray) -> None:
        self._path, self._status, self._tokens = path, path.stat(), tokens
        self._sample = self._take_sample()

    def check(self) -> None:
        try:
            now, then = self._path.stat(), self._status
        except OSError:
            return
        if now.st_ino != then.st_ino or (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
            return
        if now.st_size < then.st_size or self._take_sample() != self._sample:  # a `touch` changes neither
            raise DatasetChanged(
                f"{as_given(self._path)}: was rewritten while the run read it; "
                "once it is whole, the same command goes on from the last save"
            )
        self._status = now

    def _take_sample(self) -> bytes:
        return self._tokens[:1024].tobytes() + self._tokens[-1024:].tobytes()


class Corpus:
    """Chunks of tokens, addressed as if they were joined."""

    def __init__(self, chunks: Sequence[np.ndarray], files: Sequence[Mapped] = ()) -> None:
        """`files` has the file of each chunk."""
        self._chunks, self._files = chunks, files
        self._bounds = [0, *itertools.accumulate(len(chunk) for chunk in chunks)]
        self.total = self._bounds[-1]

    @classmethod
    def open(cls, paths: Sequence[Path]) -> Corpus:
        chunks: list[np.ndarray] = []
        files: list[Mapped] = []
        for path in paths:
            found = tokens.open_chunks(path)
            chunks += found
            files += [Mapped(path, found[0])] * len(found) if found else []
        return cls(chunks, files)

    def check_holds(self, span: int, name: str) -> None:
        """Refuse a corpus from which `draw` could not take windows of `span` tokens."""
        lengths = np.diff(self._bounds)
        usable = int(np.maximum(lengths - span, 0).sum()) - int(lengths.size and lengths[-1] > span)
        if usable < max(1, RAREST_WINDOW * self.total):
            longest = f", at most {lengths.max():,} of them in one chunk" if lengths.size > 1 else ""
            raise UserError(
                f"holds {self.total:,} tokens{longest}; windows of {span:,} need chunks of at least {span + 2:,}",
                name,
                hint="use more text, a larger --combine, or a smaller --n_ctx with --truncate_weights",
            )

    def draw(self, random: np.random.RandomState, span: int) -> int:
        """The start of a window that ends strictly before its chunk does, as the original required."""
        while True:
            start = int(random.randint(0, self.total - span - 1, dtype=np.int64))
            if start + span < self._bounds[bisect.bisect_right(self._bounds, start)]:
                return start

    def window(self, start: int, length: int) -> np.ndarray:
        index = bisect.bisect_right(self._bounds, start) - 1
        offset = start - self._bounds[index]
        if self._files:
            self._files[index].check()
        return self._chunks[index][offset : offset + length]


@dataclass(frozen=True)
class Windows:
    """A batch that reads tokens only when it is sliced, so that each host of a pod reads just its rows."""

    corpus: Corpus
    starts: np.ndarray  # [accumulated batch, row]
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.starts.shape, self.length)

    def __getitem__(self, index: tuple[slice, slice, slice]) -> np.ndarray:
        starts = self.starts[index[:2]]
        rows = [self.corpus.window(start, self.length) for start in starts.ravel().tolist()]
        return np.array(rows, np.int32).reshape(*starts.shape, self.length)[:, :, index[2]]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[:, :, :]


Batch = Union[Windows, np.ndarray]


@dataclass(frozen=True)
class Shape:
    """Of a step's batch."""

    accumulated: int
    rows: int
    length: int  # tokens in each row
    span: int  # tokens drawn for each row: the original drew n_ctx and then cut them to --sample_ctx


class RandomBatches:
    """The original's windows in the original's order."""

    def __init__(self, corpus: Corpus, shape: Shape, seed: int) -> None:
        self._corpus, self._shape = corpus, shape
        self._random = np.random.RandomState(seed)
        self._ahead: list[int] = []

    def next(self, step: int) -> Windows:
        starts = [self._next_starts() for _ in range(self._shape.accumulated)]
        return Windows(self._corpus, np.array(starts, np.int64), self._shape.length)

    def _next_starts(self) -> list[int]:
        while len(self._ahead) < self._shape.rows:
            self._ahead += [self._corpus.draw(self._random, self._shape.span) for _ in range(DRAWN_AHEAD)]
        return [self._ahead.pop() for _ in range(self._shape.rows)]

    def position(self) -> np.ndarray:
        """The generator's state, what it was drawing from, and the starts drawn but not yet used."""
        state: Any = self._random.get_state()
        return np.array([*state[1], state[2], self._corpus.total, self._shape.span, *self._ahead], np.int64)

    def seek(self, position: np.ndarray) -> None:
        if position.size:
            used, total, span, *ahead = position[_KEY_WORDS:].tolist()
            self._random.set_state(("MT19937", position[:_KEY_WORDS].astype(np.uint32), used, 0, 0.0))
            self._ahead = ahead if (total, span) == (self._corpus.total, self._shape.span) else []


class FixedBatches:
    """The batches of `--batches`. The step is the only position they have."""

    def __init__(self, path: Path, shape: Shape) -> None:
        self._path, self._shape = path, shape
        self._batches = open_fixed(path)
        self._file = Mapped(path, self._batches[0, 0])

    def next(self, step: int) -> np.ndarray:
        if step >= len(self._batches):
            raise JobFailed(f"{as_given(self._path)}: has no batch for step {step + 1}")
        self._file.check()
        batch = np.array(self._batches[step, :, : self._shape.length], np.int32)
        return batch.reshape(self._shape.accumulated, self._shape.rows, self._shape.length)

    def position(self) -> np.ndarray:
        return np.zeros(0, np.int64)

    def seek(self, position: np.ndarray) -> None:
        pass


def open_fixed(path: Path) -> np.ndarray:
    check_not_a_pointer(path)
    try:
        batches = (
            _only_array(path) if zipfile.is_zipfile(path) else np.lib.format.open_memmap(str(path), mode="r")
        )
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"cannot be read as a .npy array ({getattr(error, 'strerror', error)})", path
        ) from None
    if batches.ndim == 4 and batches.size:  # [step, accumulated batch, row, token]
        batches = batches.reshape(len(batches), -1, batches.shape[-1])
    if batches.ndim != 3 or batches.dtype.kind not in "iu" or not batches.size or batches.shape[2] < 2:
        raise UserError(
            f"holds {batches.dtype} {list(batches.shape)}, not whole numbers as [step, row, token]", path
        )
    return batches


def _only_array(path: Path) -> np.ndarray:
    """An .npz as `ferry graph train` takes it, so that a file of batches serves either trainer."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if len(members) != 1 or members[0].file_size > MAX_ZIPPED:
            raise ValueError(f"an .npz must hold one array, of at most {MAX_ZIPPED:,} bytes")
        with archive.open(members[0]) as file:
            return np.lib.format.read_array(file)
