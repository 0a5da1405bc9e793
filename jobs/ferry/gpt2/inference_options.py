"""The flags of `ferry gpt2 sample` and `ferry gpt2 eval`."""

from __future__ import annotations

from dataclasses import dataclass

from ferry_core.errors import UserError
from ferry_core.gpt2.job import MAX_SEED
from ferry_core.hardware import DTYPES, precision_option
from ferry_core.options import REQUIRED, group, option


@dataclass(frozen=True)
class Weights:
    """Which weights."""

    model_name: str = option(
        "117M",
        "A name under models/, a folder, or a name to download. With the flags below, it gives only what "
        "their checkpoint lacks: the head count and the vocabulary.",
    )
    models_dir: str | None = option(None, "Look for --model_name here, instead of under models/.")
    run_name: str | None = option(None, "A run: its folder under checkpoint/, or a path from / or ./.")
    config: str | None = option(None, "The run of this training config: a preset or a .toml file.")
    checkpoint_step: int | None = option(
        None, "Which of the run's checkpoints. Default: the last.", minimum=0
    )
    restore_from: str | None = option(None, "A checkpoint of any format that ferry reads.")
    n_head: int = option(-1, "Attention heads, where no file states them.", minimum=-1)

    def __post_init__(self) -> None:
        names_run = self.run_name is not None or self.config is not None
        if names_run and self.restore_from not in (None, "latest"):
            raise UserError("--restore_from and a run are two places to find weights; give only one")


@dataclass(frozen=True)
class Runtime:
    """Where the model runs."""

    backend: str | None = option(None, "Default: the run's own, else jax.", choices=("tf1", "jax"))
    platform: str | None = option(
        None, "Fail unless JAX runs on this kind of device.", choices=("cpu", "gpu", "tpu")
    )
    dtype: str = option("float32", "Of matrix products.", choices=DTYPES)
    precision: str | None = precision_option()
    pod: bool = option(
        False, "Run on all hosts of a pod. Give every host the same command; the first prints."
    )


@dataclass(frozen=True)
class SampleJob:
    prompt: str = option("", "Text to continue. Default: the start of a new document.")
    interactive: bool = option(False, "Read prompts from standard input, one on each line.")
    nsamples: int = option(1, "Samples for each prompt; 0 goes on until Ctrl-C.", minimum=0)
    batch_size: int = option(1, "Samples to generate at once.", minimum=1, maximum=1024)
    length: int = option(
        -1, "Tokens to generate; -1 is the model's context, or at most half of it after a prompt.", minimum=-1
    )
    truncate: str = option("", "End a sample before this text, such as '<|endoftext|>'.")
    temperature: float = option(1.0, "Divides the logits; 0 always takes the likeliest token.", minimum=0)
    top_k: int = option(0, "Sample from the k likeliest tokens; 0 is all.", minimum=0)
    top_p: float = option(
        0.0, "Between 0 and 1, replaces --top_k: sample from this much probability.", minimum=0, maximum=1
    )
    seed: int = option(-1, "Gives the same samples again; -1 picks one.", minimum=-1, maximum=MAX_SEED)
    weights: Weights = group(Weights)
    runtime: Runtime = group(Runtime)

    def __post_init__(self) -> None:
        if self.interactive and self.prompt:
            raise UserError("--interactive reads its own prompts; leave out --prompt")
        if self.interactive and not self.nsamples:
            raise UserError("--nsamples=0 never ends, so --interactive would never ask again")


@dataclass(frozen=True)
class EvalJob:
    dataset: str = option(
        REQUIRED,
        "For perplexity, text or token files as in training. For the other tasks, a JSONL file; "
        "for hellaswag also llama.cpp's .txt.",
    )
    task: str = option("perplexity", "The protocol.", choices=("perplexity", "lambada", "hellaswag"))
    limit: int | None = option(None, "Score only this many rows or, for perplexity, tokens.", minimum=1)
    context: int | None = option(None, "Most tokens that a prediction sees. Default: the model's.", minimum=1)
    stride: int | None = option(
        None, "Perplexity: tokens from one window to the next. Default: --context.", minimum=1
    )
    batch_tokens: int = option(1024, "Tokens in each batch; more is faster on an accelerator.", minimum=1)
    encoding: str | None = option(None, "The encoding of the dataset's text, if it is not UTF-8.")
    json: bool = option(False, "Print the result as JSON.")
    weights: Weights = group(Weights)
    runtime: Runtime = group(Runtime)

    def __post_init__(self) -> None:
        if self.stride and self.task != "perplexity":
            raise UserError(f"--stride has no meaning for --task={self.task}")
