"""`ferry gpt2 eval`. A task turns a dataset into passages to score, and their scores into figures."""

from __future__ import annotations

import dataclasses
from typing import Any

from ferry.gpt2 import start
from ferry.gpt2.evaluation import hellaswag, lambada, perplexity
from ferry.gpt2.inference_options import EvalJob
from ferry.runs import buckets
from ferry_core import events, options
from ferry_core.errors import UserError, as_given
from ferry_core.gpt2 import scoring

TASKS = {"perplexity": perplexity.read, "lambada": lambada.read, "hellaswag": hellaswag.read}


@dataclasses.dataclass(frozen=True)
class Evaluation:
    task: str
    dataset: str
    checkpoint: str
    backend: str
    dtype: str
    protocol: str
    figures: dict[str, float]  # accuracies are shares of 1, and losses are in nats
    precision: str | None = None  # of float32 products; TF1 has no such setting


def eval_gpt2(*, on_event: events.Emit = events.ignore, **flags: Any) -> Evaluation:
    """Score a model, given the flags of `ferry gpt2 eval`."""
    job = options.build(EvalJob, flags)
    return evaluate(job, start.find(job.weights, job.runtime, on_event), on_event)


def evaluate(job: EvalJob, trained: start.Trained, emit: events.Emit) -> Evaluation:
    n_ctx = trained.source.hparams.n_ctx
    if (job.context or 0) > n_ctx:
        raise UserError(f"--context {job.context} is more than the model's n_ctx, {n_ctx}")
    local = dataclasses.replace(job, dataset=buckets.local_dataset(job.dataset, emit))
    eval_set = TASKS[job.task](local, trained, job.context or trained.context, emit)
    endings = eval_set.endings if trained.backend == "jax" else 1  # TF1 computes a context for each ending
    with start.loaded(trained, emit) as member:
        scores = scoring.score(member, eval_set.passages, job.batch_tokens, emit, endings)
    checkpoint = as_given(str(trained.source.start.checkpoint))
    return Evaluation(
        job.task,
        job.dataset,
        checkpoint,
        trained.backend,
        job.runtime.dtype,
        eval_set.protocol,
        eval_set.mark(scores),
        trained.job.placement.precision if trained.backend == "jax" else None,
    )
