"""`setup`: give every worker this machine's ferry, the same minor version of Python, and JAX for TPUs."""

from __future__ import annotations

import functools
import hashlib
import os
import shlex
import sys
from collections.abc import Sequence
from importlib import metadata, resources

from ferry_cloud.tpu import archives, disks, transfer, wheel
from ferry_cloud.tpu.interface import Tpu
from ferry_cloud.tpu.records import Push
from ferry_cloud.tpu.zone import Zone

INSTALL_SECONDS = 1800.0
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_wheel = functools.cache(wheel.build)  # once, so that a long `watch` never mixes two states of a checkout


def digest() -> str:
    return hashlib.sha256(_wheel()[1] + wheel.constraints().encode() + PYTHON.encode()).hexdigest()[:16]


def is_current(zone: Zone, tpu: Tpu) -> bool:
    """Whether this very ferry was installed on this very TPU."""
    record = zone.records.read(tpu.name)
    return (record.tpu_id, record.setup) == (tpu.id, digest())


def setup(zone: Zone, tpus: Sequence[Tpu]) -> None:
    """Install ferry, and note that for `watch`."""

    def setup_one(tpu: Tpu) -> None:
        zone.retrying(lambda: disks.mount(zone, tpu, tpu.spec.disks))
        zone.retrying(lambda: _install(zone, tpu))
        with zone.records.editing(tpu.name) as record:
            record.move_to(tpu)
            record.setup = digest()

    zone.each(setup_one, tpus, "setting up")


def restore(zone: Zone, tpu: Tpu) -> None:
    """Do to a new TPU what was done to the last one of its name."""
    before = zone.records.read(tpu.name)
    disks.mount(zone, tpu, tpu.spec.disks)
    if before.setup:
        _install(zone, tpu)
    for push in before.pushes:
        # A data disk has outlived the TPU, and the job may have changed what was copied there.
        if not any(f"{push.to}/".startswith(f"{disk.mount_point}/") for disk in tpu.spec.disks):
            transfer.send(zone, [tpu], Push(list(filter(os.path.exists, push.sources)), push.to))
    with zone.records.editing(tpu.name) as record:
        record.tpu_id, record.setup = tpu.id, before.setup and digest()


def _environment(tpu: Tpu) -> str:
    """What jobs and login shells on a worker start with."""
    lines = [
        'export PATH="$HOME/.ferry/venv/bin:$PATH"',
        'export JAX_PLATFORMS="${JAX_PLATFORMS:-tpu,cpu}"  # never fall back to the CPU',
    ]
    if disk := next((disk for disk in tpu.spec.disks if not disk.read_only), None):
        lines.append(f"export HF_HOME={disk.mount_point}/huggingface")
        lines.append(f"export FERRY_CACHE={disk.mount_point}/ferry-cache")
    return "\n".join(lines) + "\n"


def _install(zone: Zone, tpu: Tpu) -> None:
    name, content = _wheel()
    members = {
        name: content,
        "constraints.txt": wheel.constraints().encode(),
        "environment": _environment(tpu).encode(),
        "install.sh": resources.files(__package__).joinpath("install.sh").read_bytes(),
    }
    install = shlex.join(
        ["flock", "install.lock", "bash", "install.sh", PYTHON, metadata.version("uv"), name]
    )
    script = f"mkdir -p .ferry && cd .ferry && tar -xzmf - && {install}"
    zone.say(f"{tpu.name}: installing ferry, Python {PYTHON} and jax[tpu]")
    with archives.packed(zone, members) as archive:
        archives.upload(zone, tpu, archive, script, INSTALL_SECONDS)
    zone.say(f"{tpu.name}: set up")
