"""`ferry gpt2 train`, `sample` and `eval`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ferry.gpt2.inference_options import EvalJob, SampleJob
from ferry_core.errors import UserError
from ferry_core.gpt2.job import Job
from ferry_launch.command import command


@command(
    "gpt2 train",
    Job,
    example="ferry gpt2 train --dataset=corpus.npz --model_name=117M --optimizer=adam --batch_size=4 --steps=1000",
    build=dict,
)
def train(flags: dict[str, Any]) -> None:
    """Train GPT-2, or resume a run, on TF 1.15 or on JAX.

    Takes the flags of the old train_multi.py. Ctrl-C and SIGTERM save. Either back end continues the
    other's run, with its optimizer state and its place in the data. A resume keeps the run's settings, and
    a flag that is given replaces its own.
    """
    from ferry.gpt2.train import train_gpt2
    from ferry_launch import console

    with console.showing() as emit:
        train_gpt2(on_event=emit, **flags)


if TYPE_CHECKING:
    from ferry.gpt2.sample import Piece, Sampler

RULE = "=" * 40


@command(
    "gpt2 sample",
    SampleJob,
    example='ferry gpt2 sample --run_name=run1 --prompt="ROMEO:" --top_k=40 --length=100',
)
def sample(job: SampleJob) -> int:
    """Generate text from a model, a run or any checkpoint.

    Takes the flags of generate_unconditional_samples.py, of interactive_conditional_samples.py (add
    --interactive) and of jax-nanoGPT's generate.py. Text appears as it is made.
    """
    from ferry.gpt2.sample import Sampler
    from ferry_launch import console

    with console.showing() as emit, contextlib.closing(Sampler(job, emit)) as sampler:
        if job.interactive:
            return _converse(sampler)
        pieces = sampler.continuations(job.prompt)
        # The other hosts of a pod compute every piece too.
        _print_samples((piece for piece in pieces if sampler.host.is_first), job.prompt)
    return 0


def _converse(sampler: Sampler) -> int:
    """A prompt that is refused does not end the others, but does set the exit status of a piped run."""
    status = 0
    for prompt in filter(None, _prompts()):
        try:
            pieces = sampler.continuations(prompt)
        except UserError as error:
            print(f"ferry: {error}", file=sys.stderr)
            status = 0 if sys.stdin.isatty() else 2
            continue
        _print_samples(pieces, "")
        print(RULE * 2, flush=True)
    return status


def _prompts() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    while True:
        if sys.stdin.isatty():
            print("Model prompt >>> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError:
            raise UserError("standard input is not UTF-8") from None
        if not line:
            return
        yield line.removesuffix("\n")


def _print_samples(pieces: Iterator[Piece], prefix: str) -> None:
    for number, own in itertools.groupby(pieces, lambda piece: piece.sample):
        print(f"{RULE} SAMPLE {number} {RULE}\n{prefix}", end="")
        for piece in own:
            print(piece.text, end="", flush=True)
        print(flush=True)


_NAME_WIDTH = 21


@command("gpt2 eval", EvalJob, example="ferry gpt2 eval --task=lambada --dataset=lambada_test.jsonl")
def evaluate(job: EvalJob) -> None:
    """Score a model, a run or any checkpoint: perplexity, LAMBADA or HellaSwag.

    The protocol is printed with the figures, because figures from different protocols do not compare.
    """
    from ferry.gpt2 import evaluation, start
    from ferry_launch import console

    with console.showing() as emit:
        trained = start.find(job.weights, job.runtime, emit)
        result = evaluation.evaluate(job, trained, emit)
    if not trained.host.is_first:
        return
    if job.json:
        console.print_json(dataclasses.asdict(result))
        return
    for name in result.figures:
        if not name.endswith("_stderr"):
            print(f"{name.replace('_', ' '):<{_NAME_WIDTH}}{_figure(name, result.figures)}")
    print(
        textwrap.fill(
            result.protocol,
            100,
            initial_indent="protocol".ljust(_NAME_WIDTH),
            subsequent_indent=" " * _NAME_WIDTH,
        )
    )


def _figure(name: str, figures: dict[str, float]) -> str:
    value = figures[name]
    if f"{name}_stderr" in figures:
        return f"{value:.2%} ± {figures[f'{name}_stderr']:.2%}"
    return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
