"""What can be told about a remote command from its words, before a TPU is paid to find out."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from typing import Any

from ferry_core import options
from ferry_launch.command import REGISTRY, read_flags
from ferry_launch.main import load_commands

TRAINERS = (("gpt2", "train"), ("swag", "run"))


def training_flags(words: Sequence[str]) -> dict[str, Any] | None:
    """The checked flags if `words` run one of ferry's trainers, else None."""
    path = tuple(words[1:3])
    if posixpath.basename(words[0]) != "ferry" or path not in TRAINERS or "--help" in words:
        return None
    load_commands(path[0])
    declared = REGISTRY[path].options
    given = read_flags(declared, words[3:])
    return {
        flag.name: flag.parse(given[flag.name]) for flag in options.declared(declared) if flag.name in given
    }


def run_folder(words: Sequence[str]) -> str | None:
    """Where a trainer's command keeps its run. A relative path is under the worker's home folder."""
    flags = training_flags(words)
    if flags is None:
        return None
    if words[1] == "swag":
        return flags.get("output_dir")
    if "config" in flags and "run_name" not in flags:
        # A config file may name the run, and it is on the worker.
        return None if flags["config"].lower().endswith(".toml") else f"out-{flags['config']}"
    name = flags.get("run_name", "run1")
    return name if name.startswith(("gs://", "/", "./", "../")) else f"checkpoint/{name}"
