"""The command that continues a new run: as a line to print, and as `continue.sh`."""

from __future__ import annotations

import glob
import os
import shlex
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ferry_core import options

SCRIPT_FILE = "continue.sh"
_IN_THE_RUN = ("run_name", "restore_from", "output_dir", "model_name", "init_checkpoint", "out")
_DATA = ("dataset", "val_dataset", "batches", "input_data", "data")

_SCRIPT = """\
#!/bin/sh
# Continues this run, from any folder. Flags that it is given win over those below.
PATH={scripts}:$PATH
run=$(dirname -- "$0")
case $run in /* | ./*) ;; *) run=./$run ;; esac
from={here}  # where the data's relative paths begin, if that folder is still there
if [ . -ef "$from" ] || [ ! -d "$from" ]; then from=; fi
{unless_batches}exec ferry {words} "$@"
"""
_UNLESS_BATCHES = 'case " $*" in *" --batches"*) ;; *) set -- {} "$@" ;; esac\n'


def line(words: Sequence[str], flags: Mapping[str, Any]) -> str:
    return shlex.join(["ferry", *words, *options.to_words(flags)])


def script(words: Sequence[str], flags: Mapping[str, Any], run: str) -> str:
    """`run` is what the words and the flags call the script's own folder."""

    def path(text: str) -> str:
        if text == run or text.startswith(f"{run}/"):
            return '"$run"' + (shlex.quote(text[len(run) :]) if text != run else "")
        is_here = not os.path.isabs(text) and (os.path.exists(text) or glob.glob(text, recursive=True))
        return f'"$from"{shlex.quote(text)}' if is_here else shlex.quote(text)

    def word(name: str, value: Any) -> str:
        if name == "data":
            moves = (move.partition("=") for move in value)
            return "--data=" + ",".join(f"{shlex.quote(old)}={path(new)}" for old, _, new in moves)
        if name in (*_IN_THE_RUN, *_DATA):
            return f"--{name}=" + ",".join(map(path, value.split(",") if name in _DATA else [value]))
        return shlex.join(options.to_words({name: value}))

    # A file of batches takes the dataset's place, and says itself where the run ends.
    of_dataset = [
        "dataset",
        "steps",
        "sample_ctx",
        *(() if "val_dataset" in flags else ("val_every", "keep_best")),
    ]
    spelt = {name: word(name, value) for name, value in flags.items() if value is not None}
    held_back = [spelt.pop(name) for name in of_dataset if name in spelt and "batches" not in flags]
    return _SCRIPT.format(
        scripts=shlex.quote(sysconfig.get_path("scripts")),
        here=shlex.quote(os.path.join(Path.cwd(), "")),
        unless_batches=_UNLESS_BATCHES.format(" ".join(held_back)) if held_back else "",
        words=" ".join([*words[:2], *map(path, words[2:]), *spelt.values()]),
    )
