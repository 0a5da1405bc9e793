"""A CPU computes every precision alike, so these read what an accelerator would be told."""

import json
import re
from types import SimpleNamespace

import jax
import pytest

from ferry.gpt2.presets import build_job
from ferry_core.errors import JobFailed, UserError
from ferry_core.hardware import PRECISION_VARIABLE
from ferry_jax import devices
from ferry_jax.fast.linear import Product
from ferry_jax.gpt2 import kernels
from ferry_jax.gpt2.member import Member
from ferry_jax.layout import Layout
from ferry_jax.swag import step
from support import gpt2, swag

V4 = SimpleNamespace(platform="tpu", device_kind="TPU v4")


def precisions(lowered):
    products = [line for line in lowered.as_text().splitlines() if "stablehlo.dot_general" in line]
    return {(re.findall(r"precision = \[(\w+)", line) or ["DEFAULT"])[0].lower() for line in products}


@pytest.mark.parametrize(
    ("flags", "variable", "expected"),
    [
        ({}, "", "highest"),
        ({}, "bfloat16", "default"),
        ({"precision": "high"}, "highest", "high"),
        ({"dtype": "bfloat16"}, "", "default"),
    ],
)
def test_every_product_of_gpt2_has_the_precision_in_force(monkeypatch, flags, variable, expected):
    monkeypatch.setenv(PRECISION_VARIABLE, variable)
    member = Member(build_job({"optimizer": "sgd", **flags}), gpt2.HPARAMS)
    assert precisions(member.lower()) == {expected}
    product = Product(member.model.config.dtype, member.model.config.precision)
    assert (kernels.fused(V4, (1, 2, 128, 64), product) is None) == (expected != "default")


def test_every_product_of_swag_is_float32_unless_asked(monkeypatch):
    layout = Layout(jax.devices()[:1])
    assert precisions(step.lower_train_step(swag.plan(), layout)) == {"highest"}
    monkeypatch.setenv(PRECISION_VARIABLE, "default")
    assert precisions(step.lower_train_step(swag.plan(), layout)) == {"default", "highest"}  # the head's


def test_precision_is_printed_and_stored_and_a_change_is_named(cli, workdir, monkeypatch):
    train = (*gpt2.TRAIN, "--optimizer=sgd", "--sample_ctx=8")
    assert "products in float32 (--precision=highest)" in cli(*train, "--steps=1").stderr
    assert json.loads((workdir / "checkpoint/run1/job.json").read_text())["flags"]["precision"] == "highest"
    scored = cli("gpt2", "eval", "--run_name=run1", "--dataset", gpt2.DATASET, "--limit=9", "--json")
    assert json.loads(scored.stdout)["precision"] == "highest" and "--precision=highest" in scored.stderr
    monkeypatch.setenv(PRECISION_VARIABLE, "default")
    assert "Kept from the run: --precision=highest" in cli(*train, "--steps=2").stderr
    assert "--precision highest -> default" in cli(*train, "--steps=3", "--precision=default").stderr
    assert devices.describe_products(V4, "float32", "default").startswith("products in bfloat16")


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        ("ABORTED: The TPU is already in use by process with pid 7.", JobFailed),
        ("UNKNOWN: TPU initialization failed: open(/dev/vfio/0): Device or resource busy", JobFailed),
        ("UNKNOWN: TPU initialization failed: No jellyfish device found.", UserError),
    ],
)
def test_a_tpu_that_is_held_is_no_bad_input_and_one_that_is_absent_is(monkeypatch, cause, kind):
    def refuse(platform):
        raise RuntimeError(f"Unable to initialize backend 'tpu': {cause}")

    monkeypatch.setattr(jax, "devices", refuse)
    with pytest.raises(kind, match="JAX cannot use tpu here"):
        devices.choose(None, "tpu")
