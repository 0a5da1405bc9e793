"""The running ferry as a wheel, local edits included, whether it came from a checkout or from an index."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import zipfile
from contextlib import suppress
from importlib import metadata

from ferry_core.installation import DISTRIBUTION, package_folder

PACKAGES = [
    "ferry",
    *(
        f"ferry_{part}"
        for part in ("cloud", "convert", "core", "graph", "jax", "launch", "parity", "tf1", "tokenize")
    ),
]
_WHEEL = b"Wheel-Version: 1.0\nGenerator: ferry\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build() -> tuple[str, bytes]:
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
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in contents.items()]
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


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
