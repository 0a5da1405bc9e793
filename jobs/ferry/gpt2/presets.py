"""`--config`: a named or saved set of ordinary flags, which the command line overrides."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferry_core import options, textfiles
from ferry_core.errors import UserError
from ferry_core.gpt2.job import Job

if TYPE_CHECKING:
    from ferry.runs.folders import SavedJob

# How jax-nanoGPT trained, without its faults: see docs/migrate.md.
_NANOGPT = {
    "fresh_model": True,
    "optimizer": "nanogpt",
    "weight_decay": 0.01,
    "clip_norm": 1.0,
    "dropout": 0.1,
    "embd_dropout": 0.1,
    "shifted_targets": True,
    "batch_size": 8,
    "sample_ctx": 512,
    "learning_rate": 1e-4,
    "learning_rate_warmup": 2000,
    "val_every": 500,
    "val_batch_size": 8,
    "val_batch_count": 200,
    "keep_best": True,
    "sample_every": 500,
    "sample_length": 256,
}
PRESETS: dict[str, dict[str, Any]] = {
    "shakespeare": _NANOGPT | {"steps": 5_000},
    "openwebtext-10k": _NANOGPT | {"steps": 150_000},
    # jax-nanoGPT had none for the whole set; these are the settings of Karpathy's nanoGPT.
    "openwebtext": {
        **_NANOGPT,
        "steps": 600_000,
        "batch_size": 32,
        "accumulate_gradients": 15,
        "sample_ctx": 1024,
        "learning_rate": 6e-4,
        "weight_decay": 0.1,
        "dropout": 0.0,
        "embd_dropout": 0.0,
        "val_every": 1000,
        "sample_every": 1000,
    },
}


def build_job(flags: Mapping[str, Any]) -> Job:
    """The checked job that flags describe, for a new run."""
    return options.build(Job, with_config(flags))


def with_config(flags: Mapping[str, Any], resumed: SavedJob | None = None) -> dict[str, Any]:
    """`flags`, over those of their config. A run that resumes takes of its settings only those that are new.

    The others would undo what flags have changed since the run began.
    """
    config = flags.get("config")
    if config is None:
        return dict(flags)
    preset = read(str(config))
    if resumed:
        is_same_preset = config == resumed.flags.get("config") and config in PRESETS
        taken = resumed.preset or (preset if is_same_preset else {})
        kept = [flag.name for flag in options.declared(Job) if flag.remembered and flag.name in taken]
        preset = {name: value for name, value in preset.items() if name not in kept or taken[name] != value}
    if not {"model_name", "restore_from"}.isdisjoint(flags):  # to name weights is to ask for them
        preset.pop("fresh_model", None)
    if "batches" in flags:
        preset.pop("dataset", None)
    return {**preset, **flags}


def read(config: str) -> dict[str, Any]:
    """A config's flags. A TOML file holds flags by name, and may build on a preset with `config = "NAME"`."""
    if not config.lower().endswith(".toml"):
        return _with_schedule(_named(config))
    path = Path(config)
    try:
        own = tomllib.loads(textfiles.read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"is not TOML ({error})", path) from None
    if not own:
        raise UserError("sets no flag", path)
    try:
        base = _named(str(own.pop("config"))) if "config" in own else {}
        if not {"model_name", "restore_from"}.isdisjoint(own):
            base.pop("fresh_model", None)
        flags = base | {"run_name": f"./out-{path.stem}"} | own
        options.build(Job, flags)
    except UserError as error:
        raise UserError(error.cause, path, hint=error.hint) from None
    return _with_schedule(flags) if base else flags


def _named(name: str) -> dict[str, Any]:
    if name not in PRESETS:
        raise UserError(f"there is no config {name!r}", hint=f"use {', '.join(PRESETS)} or a .toml file")
    data = {"dataset": f"data/{name}/train.bin", "val_dataset": f"data/{name}/val.bin"}
    return PRESETS[name] | data | {"run_name": f"./out-{name}"}


def _with_schedule(flags: dict[str, Any]) -> dict[str, Any]:
    """The rate falls to a tenth by the config's last step, wherever `--steps` then stops the run."""
    floor = float(flags["learning_rate"]) / 10
    return {"learning_rate_decay_steps": flags["steps"], "learning_rate_min": floor} | flags


def run_folder(run_name: str) -> Path:
    if "://" in run_name:  # as a Path it would be a local folder called `gs:`
        raise UserError(
            "is not on this machine", run_name, hint="only train, sample and eval take a gs:// run"
        )
    return Path(run_name) if run_name.startswith(("/", "./", "../")) else Path("checkpoint") / run_name
