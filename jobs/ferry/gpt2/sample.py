"""`ferry gpt2 sample`."""

from __future__ import annotations

import codecs
import contextlib
import functools
import itertools
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ferry.gpt2 import start
from ferry.gpt2.inference_options import SampleJob
from ferry_core import events, options
from ferry_core.errors import UserError
from ferry_core.gpt2.member import Member, Sampling
from ferry_tokenize.bpe import Bpe

_UNKNOWN = "\ufffd".encode()


class Stream:
    """One sample. A token may be part of a character, and `stop` may be spelt by any number of tokens."""

    def __init__(self, bpe: Bpe, stop: str = "") -> None:
        self._bpe, self._stop = bpe, stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # may yet turn out to begin `stop`
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that `token` makes certain."""
        # Some trainers pad the embedding table past the vocabulary.
        data = self._bpe.decode_bytes([token]) if token < self._bpe.size else _UNKNOWN
        return self._release(self._decoder.decode(data))

    def finish(self) -> str:
        """Whatever was still held back."""
        return self._release(self._decoder.decode(b"", final=True)) + self._held

    def _release(self, new: str) -> str:
        if self.stopped:
            return ""
        text, self._held = self._held + new, ""
        if self._stop and self._stop in text:
            self.stopped = True
            return text.partition(self._stop)[0]
        cut = next(index for index in range(len(text) + 1) if self._stop.startswith(text[index:]))
        self._held = text[cut:]
        return text[:cut]


class Piece(NamedTuple):
    """More text of a sample. Each sample has at least one piece, and ends before the next begins."""

    sample: int  # from 1
    text: str


def sample_gpt2(*, on_event: events.Emit = events.ignore, **flags: Any) -> list[str]:
    """Generate text, given the flags of `ferry gpt2 sample`. Each sample begins with the prompt."""
    job = options.build(SampleJob, flags)
    if job.interactive or not job.nsamples:
        raise UserError("--interactive and --nsamples=0 never return, so only the command takes them")
    samples = [job.prompt] * job.nsamples
    with contextlib.closing(Sampler(job, on_event)) as sampler:
        for piece in sampler.continuations(job.prompt):
            samples[piece.sample - 1] += piece.text
    return samples


class Sampler:
    """Loads the model when the first prompt has passed its checks, and keeps it until closed."""

    def __init__(self, job: SampleJob, emit: events.Emit) -> None:
        self._job, self._emit = job, emit
        self._trained = start.find(job.weights, job.runtime, emit)
        self.host = self._trained.host
        if job.interactive and self.host.count > 1:
            raise UserError(
                "--interactive cannot give every host of a pod the same prompts", hint="use --prompt"
            )
        self._bpe = self._trained.tokenizer()
        self._length_after(1, has_prompt=False)
        # To OpenAI's scripts a top_p of 1 meant none, as 0 did to nshepperd's.
        self._sampling = Sampling.in_float32(job.temperature, job.top_k, job.top_p if job.top_p < 1 else 0.0)
        seed = job.seed if job.seed >= 0 else self.host.first_hosts(secrets.randbelow(2**31))
        if job.seed < 0 and job.temperature:
            emit(events.Note(f"--seed={seed}"))
        self._seeds = itertools.count(seed, 1 << 32)  # one for each batch, and none that --seed can name
        self._resources = contextlib.ExitStack()

    def close(self) -> None:
        self._resources.close()

    def continuations(self, prompt: str) -> Iterator[Piece]:
        """The text that follows `prompt` in each sample, as it is made. A bad prompt is refused at once."""
        if not prompt:
            self._bpe.note_end_of_text(self._emit)
        tokens = self._bpe.encode(prompt) or [self._bpe.end_of_text]
        return self._generate(tokens, self._length_after(len(tokens), has_prompt=bool(prompt)))

    def _generate(self, tokens: list[int], length: int) -> Iterator[Piece]:
        wanted = self._job.nsamples
        rows = min(self._job.batch_size, wanted or self._job.batch_size)
        prompts = np.tile(np.array(tokens, np.int32), (rows, 1))
        for done in range(0, wanted, rows) if wanted else itertools.count(0, rows):
            # A last, smaller batch is made at full size, which saves a compilation.
            columns = self._member.generate(prompts, length, self._sampling, next(self._seeds))
            yield from self._decode(columns, done + 1, min(rows, wanted - done) if wanted else rows)

    @functools.cached_property
    def _member(self) -> Member:
        return self._resources.enter_context(start.loaded(self._trained, self._emit))

    def _length_after(self, prompt_tokens: int, has_prompt: bool) -> int:
        n_ctx, asked = self._trained.source.hparams.n_ctx, self._job.length
        room = n_ctx + 1 - prompt_tokens  # the last token is never fed back, so it needs no position
        if room < 1:
            raise UserError(f"the prompt is {prompt_tokens:,} tokens, and the model's n_ctx is {n_ctx:,}")
        if asked > room:
            after = f" after a prompt of {prompt_tokens:,} tokens" if has_prompt else ""
            cause = f"--length {asked} does not fit the model's n_ctx of {n_ctx:,}{after}"
            raise UserError(cause, hint=f"use --length={room} or less")
        context = self._trained.context
        return asked if asked > 0 else min(room, max(1, context // 2) if has_prompt else context)

    def _decode(self, columns: Iterator[np.ndarray], first: int, count: int) -> Iterator[Piece]:
        """The batch's first sample as it comes, then the others."""
        streams = [Stream(self._bpe, self._job.truncate) for _ in range(count)]
        texts = [""] * count
        for column in columns:
            texts = [
                text + stream.add(token) for text, stream, token in zip(texts, streams, column, strict=False)
            ]
            yield Piece(first, texts[0])
            texts[0] = ""
            if all(stream.stopped for stream in streams):
                break
        for number, (text, stream) in enumerate(zip(texts, streams, strict=True), first):
            yield Piece(number, text + stream.finish())
