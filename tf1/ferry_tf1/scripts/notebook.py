"""What a notebook needs beyond a script."""

from __future__ import annotations

import sys
from typing import Any

from ferry_tf1.scripts.link import Link
from ferry_tf1.scripts.patching import around


def install(ferry: Link) -> None:
    from ipykernel.kernelapp import IPKernelApp
    from IPython.core.error import UsageError

    def tensorflow_version(line: str) -> None:
        """Colab's way to choose."""
        if not line.strip().startswith("1") and line.strip():
            raise UsageError("this kernel has TensorFlow 1.15")

    def show_notes(_: Any) -> None:
        for line in ferry.take_lines():
            print(line, file=sys.stderr)

    @around(IPKernelApp, "init_shell")
    def init_shell(original: Any, self: Any) -> None:
        original(self)
        self.shell.register_magic_function(tensorflow_version)
        self.shell.events.register("post_run_cell", show_notes)
