"""What can be told about a remote command from its words, before a TPU is paid to find out."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Callable, Sequence
from typing import Any

from ferry_core import options
from ferry_launch.command import REGISTRY, load_commands, read_flags, split_words

Flags = dict[str, Any]

# Where scripts keep their Estimator's folder, the likeliest name first. Only running one would tell for sure.
_FOLDER_FLAGS = ("model_dir", "output_dir", "train_dir", "job_dir")


def _gpt2_folder(flags: Flags) -> str | None:
    if "config" in flags and "run_name" not in flags:
        # A config file may name the run, and it is on the worker.
        return None if flags["config"].lower().endswith(".toml") else f"out-{flags['config']}"
    name = flags.get("run_name", "run1")
    return name if name.startswith(("gs://", "/", "./", "../")) else f"checkpoint/{name}"


def _script_folder(flags: Flags) -> str | None:
    given = {}
    for word, following in itertools.pairwise([*flags.get("script", ()), ""]):
        name, equals, value = word.partition("=")
        if name.startswith("-"):
            given[name.lstrip("-").replace("-", "_")] = value if equals else following
    return next((given[name] for name in _FOLDER_FLAGS if given.get(name)), None)


# Each trainer's words, and where its flags put the run.
_TRAINERS: dict[tuple[str, ...], Callable[[Flags], str | None]] = {
    ("gpt2", "train"): _gpt2_folder,
    ("swag", "run"): lambda flags: flags.get("output_dir"),
    ("graph", "train"): lambda flags: flags.get("out"),
    ("run",): _script_folder,
}


def _trainer(words: Sequence[str]) -> tuple[str, ...] | None:
    paths = (path for path in _TRAINERS if tuple(words[1 : 1 + len(path)]) == path)
    return next(paths, None) if posixpath.basename(words[0]) == "ferry" else None


def training_flags(words: Sequence[str]) -> Flags | None:
    """The checked flags if `words` run one of ferry's trainers, else None."""
    if (path := _trainer(words)) is None:
        return None
    load_commands(path[0])
    declared, rest = REGISTRY[path].options, words[1 + len(path) :]
    if "--help" in split_words(declared, rest)[0]:
        return None
    given = read_flags(declared, rest)
    return {
        flag.name: flag.parse(given[flag.name]) for flag in options.declared(declared) if flag.name in given
    }


def run_folder(words: Sequence[str]) -> str | None:
    """Where a trainer's command keeps its run. A relative path is under the worker's home folder."""
    path, flags = _trainer(words), training_flags(words)
    return None if path is None or flags is None else _TRAINERS[path](flags)
