"""`ferry tpu fit`'s measuring, with the CPU's compiler standing in for the TPU's, which may not be installed."""

import dataclasses

import jax
import pytest

from ferry_core import accelerators, options
from ferry_core.gpt2.job import Job
from ferry_jax import fit
from support import gpt2, swag


def test_both_steps_are_compiled_from_shapes_alone_and_measured(monkeypatch):
    monkeypatch.setattr(fit, "_all_devices", lambda accelerator: jax.devices())
    accelerator, hparams = accelerators.parse("v3-8"), dataclasses.replace(gpt2.HPARAMS, n_layer=1)
    sharded = fit.gpt2(accelerator, options.build(Job, {"batch_size": 8, "fsdp": True}), hparams)
    copied = fit.swag(accelerator, swag.plan(layers=1, max_cores=1))
    assert (sharded.devices, copied.devices) == (8, 1)
    assert sharded.state == pytest.approx(3 * 4 * (12 * 32 + 512 + 32) * 32 / 8, rel=0.15)
    assert all(
        memory.fits and memory.estimated and memory.state < memory.needed for memory in (sharded, copied)
    )
