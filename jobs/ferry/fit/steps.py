"""The step that a trainer's flags describe, and the next change of flags that would make it lighter.

Changes that keep the arithmetic come first. Neither data nor weights are read.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from ferry.gpt2 import prepare, presets, start
from ferry.runs import buckets, folders
from ferry.weights import models
from ferry_core import checkpoints, events, options
from ferry_core.accelerators import Accelerator, Memory
from ferry_core.errors import UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job, Model
from ferry_core.swag.config import BertConfig
from ferry_core.swag.job import BASE, LARGE, SwagJob
from ferry_core.swag.plan import Plan

SWAG_TRAINING_QUESTIONS = 73_546  # the count only sets constants of the schedule
SHORTEST_WINDOW = 128

Flags = dict[str, Any]


@dataclass(frozen=True)
class Gpt2Step:
    accelerator: Accelerator
    job: Job
    hparams: Hparams

    @classmethod
    def of(cls, accelerator: Accelerator, job: Job, emit: events.Emit) -> Gpt2Step:
        if job.data.batches:
            raise UserError("--batches is not read here", hint="give its --batch_size and --sample_ctx")
        hparams = _gpt2_sizes(job, emit)
        if job.data.sample_ctx > hparams.n_ctx:
            raise UserError(
                f"--sample_ctx {job.data.sample_ctx} is more than the model's n_ctx, {hparams.n_ctx}"
            )
        step = cls(accelerator, prepare.with_models_settings(job, job.model.model_name, emit), hparams)
        if accelerator.workers > 1 and job.data.batch_size == 1:
            emit(events.Note(f"--batch_size={step.available}, since every device of a pod needs a row"))
            return step.changed({"batch_size": step.available})
        return step

    @property
    def available(self) -> int:
        per_host = self.accelerator.devices // self.accelerator.workers
        return min(per_host, self.job.cores.max_cores or per_host) * self.accelerator.workers

    def request(self) -> tuple[str, tuple[Any, ...]]:
        return "ferry_jax.fit:gpt2", (self.accelerator, self.job, self.hparams)

    def changed(self, flags: Flags) -> Gpt2Step:
        return dataclasses.replace(self, job=options.override(self.job, **flags))

    def lighter(self, memory: Memory) -> Flags:
        job, optimizer = self.job, self.job.optimizer
        window = job.data.sample_ctx if job.data.sample_ctx > 0 else self.hparams.n_ctx
        if sharding_helps(memory, self.available) and not (
            job.placement.fsdp and memory.devices == self.available
        ):
            return {"fsdp": True, "batch_size": max(job.data.batch_size, self.available)}
        if memory.state < memory.capacity:
            if not optimizer.memory_saving_gradients:
                return {"memory_saving_gradients": True}
            if parts := _parts(job.data.batch_size // memory.devices, memory):
                accumulated = optimizer.accumulate_gradients * parts
                return {"batch_size": job.data.batch_size // parts, "accumulate_gradients": accumulated}
            if job.model.dtype == "float32":
                return {"dtype": "bfloat16"}
        if optimizer.optimizer in ("adam", "adamw", "nanogpt"):
            return {"optimizer": "ada"}
        if memory.state < memory.capacity and window >= 2 * SHORTEST_WINDOW:
            return {"sample_ctx": window // 2}
        return {}


@dataclass(frozen=True)
class SwagStep:
    accelerator: Accelerator
    job: SwagJob
    config: BertConfig

    @classmethod
    def of(cls, accelerator: Accelerator, job: SwagJob, emit: events.Emit) -> SwagStep:
        name = job.model.model_name or (LARGE if job.model.bert_large else BASE)
        config = models.stated_config(buckets.local_model(name, emit), "bert", emit).config
        assert isinstance(config, BertConfig)
        if job.data.max_seq_length > config.max_position_embeddings:
            positions = config.max_position_embeddings
            raise UserError(
                f"--max_seq_length {job.data.max_seq_length} is more than the model's {positions}"
            )
        return cls(accelerator, job, config)

    def request(self) -> tuple[str, tuple[Any, ...]]:
        per_step = self.job.training.train_batch_size * self.job.training.accumulate_gradients
        plan = Plan.make(self.job, self.config, max(SWAG_TRAINING_QUESTIONS, per_step))
        return "ferry_jax.fit:swag", (self.accelerator, plan)

    def changed(self, flags: Flags) -> SwagStep:
        return dataclasses.replace(self, job=options.override(self.job, **flags))

    def lighter(self, memory: Memory) -> Flags:
        job, batch = self.job, self.job.training.train_batch_size
        if sharding_helps(memory, memory.devices) and not job.placement.fsdp:
            return {"fsdp": True}
        if memory.state >= memory.capacity:
            return {}
        if parts := _parts(batch // math.gcd(batch, math.lcm(memory.devices, job.shards)), memory):
            accumulated = job.training.accumulate_gradients * parts
            return {"train_batch_size": batch // parts, "accumulate_gradients": accumulated}
        return {"dtype": "bfloat16"} if job.model.dtype == "float32" else {}


def _gpt2_sizes(job: Job, emit: events.Emit) -> Hparams:
    """A checkpoint's, if the job would start from one that is on this machine."""
    model = job.model
    if remote := next(filter(buckets.is_url, (job.run_name, model.restore_from)), None):
        emit(events.Note(f"{remote} is not read; the sizes are those of {model.model_name}"))
    else:
        folder = presets.run_folder(job.run_name)
        if model.restore_from not in ("latest", "fresh"):
            return start.resolve(job, None, emit).hparams
        if (
            model.model_name == Model.model_name
            and folders.saved_job(folder, "gpt2")
            and checkpoints.stored(folder)
        ):
            return start.resolve(job, folder, emit).hparams
    stated = models.stated_config(buckets.local_model(model.model_name, emit), "gpt2", emit).config
    assert isinstance(stated, Hparams)
    return start.resized(stated, model)


def sharding_helps(memory: Memory, devices: int) -> bool:
    """It costs traffic at every step, so it is not worth offering for a state that is small anyway."""
    return devices > 1 and memory.state > memory.capacity / 4


def _parts(rows: int, memory: Memory) -> int | None:
    """Into how many batches to split each device's `rows`, if all but the state shrinks with them."""
    if rows == 1:
        return None
    wanted = max(2, (memory.needed - memory.state) / (memory.capacity - memory.state))
    return next((parts for parts in range(math.ceil(wanted), rows) if rows % parts == 0), rows)
