"""`ferry kernel install|start`."""

from __future__ import annotations

from ferry.scripts.options import Kernel, KernelStart
from ferry_launch.command import command


@command("kernel install", Kernel, example="ferry kernel install --with=keras==2.3.1,matplotlib")
def install(given: Kernel) -> None:
    """Add a Jupyter kernel in which TF1 cells run as under `ferry run`."""
    from ferry.scripts import kernel
    from ferry_launch import console

    with console.showing() as emit:
        print(f"Installed the kernel {given.name} in {kernel.install(given, emit)}")


@command("kernel start", KernelStart, example="ferry kernel start connection.json")
def start(given: KernelStart) -> int:
    """Run that kernel. Jupyter calls this."""
    from ferry.scripts import kernel
    from ferry_launch import console

    with console.showing() as emit:
        return kernel.start(given.kernel, given.connection_file, emit)
