"""`setup`: give every worker this machine's ferry, the same minor version of Python, and JAX for TPUs."""

from __future__ import annotations

import base64
import functools
import hashlib
import io
import os
import re
import shlex
import sys
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata, resources

from ferry_cloud.tpu import archives, disks, transfer
from ferry_cloud.tpu.interface import Tpu
from ferry_cloud.tpu.records import Push
from ferry_cloud.tpu.zone import Zone
from ferry_core.installation import DISTRIBUTION, package_folder

INSTALL_SECONDS = 1800.0
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


PACKAGES = [
    "ferry",
    *(
        f"ferry_{part}"
        for part in ("cloud", "convert", "core", "graph", "jax", "launch", "parity", "tf1", "tokenize")
    ),
]
_WHEEL = b"Wheel-Version: 1.0\nGenerator: ferry\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def digest() -> str:
    return hashlib.sha256(build_wheel()[1] + constraints().encode() + PYTHON.encode()).hexdigest()[:16]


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
    name, content = build_wheel()
    members = {
        name: content,
        "constraints.txt": constraints().encode(),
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


@functools.cache  # so that a long `watch` never mixes two states of a checkout
def build_wheel() -> tuple[str, bytes]:
    """The wheel's file name and content. The same sources give the same bytes."""
    installed = metadata.distribution(DISTRIBUTION)
    stem = f"{DISTRIBUTION.replace('-', '_')}-{installed.version}"
    contents = {
        path.relative_to(folder.parent).as_posix(): path.read_bytes()
        for folder in map(package_folder, PACKAGES)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    for name in ("METADATA", "entry_points.txt"):
        contents[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    contents[f"{stem}.dist-info/WHEEL"] = _WHEEL
    record = [f"{name},sha256={_record_digest(data)},{len(data)}\n" for name, data in contents.items()]
    contents[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in contents.items():
            wheel.writestr(zipfile.ZipInfo(name), data)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def constraints() -> str:
    """ferry's direct dependencies at the versions installed here. Ray refuses a cluster of mixed versions."""
    pins = set()
    for requirement in metadata.requires(DISTRIBUTION) or []:
        name = re.split(r"[^-\w.]", requirement)[0]
        with suppress(metadata.PackageNotFoundError):
            pins.add(f"{name}=={metadata.version(name).partition('+')[0]}\n")
    return "".join(sorted(pins))


def _record_digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
