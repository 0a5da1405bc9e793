"""A Jupyter kernel whose cells run as a script does under `ferry run`."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ferry.backends import packages, tf1_runtime
from ferry.scripts.options import Job, Kernel, Script
from ferry.scripts.server import Server
from ferry_core import events, files, options
from ferry_core.errors import UserError
from ferry_core.scripts import KERNEL

_INSTALL = """
import sys
sys.path.insert(0, sys.argv[1])
from jupyter_client.kernelspec import KernelSpecManager
print(KernelSpecManager().install_kernel_spec(sys.argv[2], sys.argv[3], user=True))
"""


def install(kernel: Kernel, emit: events.Emit) -> str:
    """Returns the folder of the kernel's spec. Its packages are installed now, so that it starts in time."""
    wanted = [str(Path(word).absolute()) if Path(word).is_file() else word for word in kernel.with_]
    kernel = replace(kernel, with_=tuple(wanted))
    folder = packages.ensure([*kernel.with_, "ipykernel"], kernel.as_of, emit)
    flags = options.to_words(
        {name.rstrip("_"): x for name, x in options.changed(kernel).items() if name != "name"}
    )
    command = [sys.executable, "-P", "-m", "ferry_launch", "kernel", "start", *flags, "{connection_file}"]
    with tempfile.TemporaryDirectory() as spec:
        shown = f"TensorFlow 1.15 on JAX ({kernel.name})"
        files.write_json(
            Path(spec, "kernel.json"), {"argv": command, "display_name": shown, "language": "python"}
        )
        words = [str(tf1_runtime.ensure(emit)), "-I", "-c", _INSTALL, str(folder), spec, kernel.name]
        done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"Jupyter refused the kernel ({done.stderr.strip().splitlines()[-1]})")
    return done.stdout.strip()


def start(kernel: Kernel, connection_file: str, emit: events.Emit) -> int:
    words = (*KERNEL, "-f", connection_file)
    program = Script(words, (*kernel.with_, "ipykernel"), as_of=kernel.as_of)
    with _Notebook(Job(program=program), emit) as server:
        return server.run()


class _Notebook(Server):
    """What ferry says goes below the cell, and a stop ends only that cell."""

    def __init__(self, job: Job, emit: events.Emit) -> None:
        self._lines: list[str] = []

        def keep(event: events.Event) -> None:
            if isinstance(event, events.Note):
                self._lines.append(f"WARNING: {event.text}" if event.warning else event.text)
            emit(event)

        super().__init__(job, keep)

    def take_lines(self) -> Sequence[str]:
        lines, self._lines = self._lines, []
        return lines

    def stopped(self, step: int) -> None:
        self.note(f"Stopped at step {step}, and saved")
