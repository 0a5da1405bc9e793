"""A JAX member: one model, data-parallel over the devices of a host or of a pod."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_convert import open_model
from ferry_core import files, xla
from ferry_core.gpt2.batches import Batch
from ferry_core.gpt2.hparams import OPTIMIZER_STEP, Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import (
    Outcome,
    Sampling,
    Scores,
    StepInfo,
    check_fits_this_machine,
    cores_for,
    optimizer_shapes,
    state_shapes,
    trained_names,
)
from ferry_core.gpt2.plan import batch_shape
from ferry_core.hardware import precision_for
from ferry_jax import devices, pod, weights
from ferry_jax.gpt2 import sampling
from ferry_jax.gpt2.model import GPT2Config
from ferry_jax.gpt2.step import Inputs, TrainStep, branch_scores, fast_model, token_scores
from ferry_jax.layout import Layout


class Member:
    """See `ferry_core.gpt2.member.Member`."""

    backend = "jax"
    open_checkpoint = staticmethod(open_model)

    def __init__(
        self,
        job: Job,
        hparams: Hparams,
        layout: Layout | None = None,
        numerics: Mapping[str, Any] | None = None,
    ) -> None:
        """`numerics` replaces fields of the model's config, or as `adam` the optimizer's dialect."""
        self.job, self.hparams, self.layout = job, hparams, layout or _choose_layout(job)
        if self.layout.platform == "cpu":
            check_fits_this_machine(job, hparams, jax.process_count() if self.layout.fsdp else 1)
        rates, precision = job.regularization, precision_for(job.placement.precision, job.model.dtype)
        chosen = {"dtype": job.model.dtype, "precision": precision, **(numerics or {})}
        adam = chosen.pop("adam", "tf1")
        config = GPT2Config(
            **dataclasses.asdict(hparams),
            embd_dropout=rates.embd_dropout,
            attn_dropout=rates.attention,
            res_dropout=rates.residual,
            **chosen,
        )
        self.model = model = fast_model(config, self.layout, job.optimizer.memory_saving_gradients)
        self.train_step = TrainStep(
            model,
            self.layout,
            trained_names(job, hparams),
            job.data.shifted_targets,
            rates.noise,
            job.optimizer,
            job.schedule,
            adam,
        )
        self.state: dict[str, jax.Array] = {}
        self._specs = {
            name: jax.ShapeDtypeStruct(
                shape, jnp.int32 if name == OPTIMIZER_STEP else jnp.float32, sharding=self.layout.state(shape)
            )
            for name, shape in state_shapes(job, hparams).items()
        }
        shardings = {name: spec.sharding for name, spec in self._specs.items()}
        replicated = self.layout.replicated
        self._step = jax.jit(
            self.train_step.__call__,
            in_shardings=(shardings, self.layout.rows(axis=1), replicated),
            out_shardings=(shardings, replicated, replicated),
            donate_argnums=0,
            compiler_options=xla.step_options(self.layout.platform),
        )
        self._score = jax.jit(
            lambda scores, named, *inputs: scores(weights.fill(model, weights.GPT2, named), *inputs),
            static_argnums=0,
            out_shardings=replicated,
        )
        self._generator = sampling.Generator(model)
        self.any_host = pod.Vote(self.layout)

    def describe(self) -> str:
        sharded = ", with the state sharded" if self.layout.fsdp else ""
        config = self.model.config
        products = devices.describe_products(self.layout.devices[0], config.dtype, str(config.precision))
        return f"{devices.describe(self.layout.devices)}{sharded}, {products}"

    def peak_flops(self) -> float | None:
        return devices.peak_flops(self.layout.devices)

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        tensors = {name: self.layout.fetch(self.state[name]) for name in names}
        return {
            name: value.astype(np.int64) if name == OPTIMIZER_STEP else value
            for name, value in tensors.items()
        }

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name, value in tensors.items():
            spec = self._specs[name]
            self.state[name] = self.layout.put(np.asarray(value, spec.dtype), spec.sharding)

    def reset_optimizer(self) -> None:
        for name, shape in optimizer_shapes(self.job, self.hparams).items():
            self.write({name: np.broadcast_to(np.zeros((), self._specs[name].dtype), shape)})

    def is_finite(self) -> bool:
        return bool(_all_finite(self.state))

    def step(self, batch: Batch, info: StepInfo) -> Outcome:
        windows = self.layout.put(batch, self.layout.rows(axis=1))
        self.state, loss, rate = self._step(self.state, windows, Inputs.at(info, len(windows)))
        return Outcome(loss, rate)

    def score(self, tokens: np.ndarray, positions: np.ndarray | None = None) -> Scores:
        if positions is None:
            positions = np.tile(np.arange(1, tokens.shape[1]), (len(tokens), 1))
        return self._by_rows(token_scores, tokens, positions)

    def score_branches(
        self, tokens: np.ndarray, branches: np.ndarray, sources: np.ndarray, labels: np.ndarray
    ) -> Scores:
        """Only this back end has it: see `fast/branches.py`."""
        return self._by_rows(branch_scores, tokens, branches, sources, labels)

    def _by_rows(self, scores: Callable[..., Any], *arrays: np.ndarray) -> Scores:
        rows = len(arrays[0])
        filler = [(0, -rows % len(self.layout.devices)), (0, 0)]
        inputs = [
            self.layout.put(np.pad(x, filler, "edge").astype(np.int32), self.layout.rows()) for x in arrays
        ]
        return Scores(*(np.asarray(each)[:rows] for each in self._score(scores, self._weights(), *inputs)))

    def generate(
        self, prompts: np.ndarray, length: int, options: Sampling, seed: int
    ) -> Iterator[np.ndarray]:
        return self._generator.generate(self._weights(), prompts, length, options, seed)

    def save(self, path: Path, extras: Mapping[str, np.ndarray]) -> None:
        self._saver.save(path, {**self.state, **self.read([OPTIMIZER_STEP]), **extras})

    def wait_for_save(self) -> None:
        self._saver.wait()

    def save_graph(self, folder: Path) -> None:
        files.write_text(folder / "train_step.mlir", self.lower().as_text())

    def lower(self) -> jax.stages.Lowered:
        """The training step, ready to compile. It needs no weights, and no real devices."""
        shape = batch_shape(self.job, self.hparams)
        windows = jax.ShapeDtypeStruct((shape.accumulated, shape.rows, shape.length), jnp.int32)
        return self._step.lower(self._specs, windows, Inputs.at(StepInfo(), shape.accumulated))

    def _weights(self) -> dict[str, jax.Array]:
        return {name: self.state[name] for name in self.hparams.weight_shapes()}

    @functools.cached_property
    def _saver(self) -> Any:
        from ferry_jax.saving import Saver  # Orbax takes a second to import, and sampling never saves

        return Saver()


def _choose_layout(job: Job) -> Layout:
    found = devices.choose(job.cores.max_cores, job.placement.platform)
    hosts = jax.process_count()
    # Every host of a pod must take part, so there a small batch cannot leave devices idle.
    used = len(found) if hosts > 1 else cores_for(job.data.batch_size, len(found))
    pod.check_divides(job.data.batch_size, used)
    return Layout(found[:used], job.placement.fsdp)


@jax.jit
def _all_finite(state: Mapping[str, jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(tensor).all() for tensor in state.values()]).all()
