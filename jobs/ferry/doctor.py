"""`ferry doctor`: what is present on this machine, and how to get what is not."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

from ferry.backends import tf1_runtime
from ferry.backends.cache import cache_folder
from ferry.weights import models
from ferry_convert import hub
from ferry_core import events, files, network
from ferry_core.errors import UserError
from ferry_core.installation import DISTRIBUTION, install_hint

ENOUGH_BYTES = 5 * 10**9  # for the TF1 runtime and a few converted checkpoints
_EXTRAS = {
    "swarm": ("ray", "JAX swarms"),
    "gcs": ("google-cloud-storage", "gs:// paths"),
    "tpu": ("libtpu", "TPUs and `ferry tpu fit`"),
}
_DESCRIBE_JAX = (
    "import jax; from ferry_jax import devices as d; print(jax.__version__, 'on', d.describe(d.choose(None)))"
)


@dataclass(frozen=True)
class Finding:
    subject: str
    state: Literal["ok", "absent", "broken"]  # only some commands need what is absent
    detail: str
    hint: str | None = None


def install(emit: events.Emit) -> None:
    """Fetch what first use would, so that later work needs no network."""
    if tf1_runtime.is_supported():
        tf1_runtime.ensure(emit)
    repository = hub.REPOSITORIES["117M"]
    hub.fetch_config(repository, emit)
    hub.fetch_vocabulary(repository, "gpt2", emit)
    hub.fetch_weights(repository, emit)


def examine() -> list[Finding]:
    """Looks at this machine only, and changes nothing."""
    system = f"Python {platform.python_version()}, {sys.platform} on {platform.machine()}"
    return [
        Finding("ferry", "ok", f"{importlib.metadata.version(DISTRIBUTION)} ({system})"),
        _jax(),
        _tf1(),
        _gpt2(),
        _cache(),
        _namespace(),
        *map(_extra, _EXTRAS),
        _gcloud(),
    ]


def _jax() -> Finding:
    # In a process of its own, since a bad driver can take the interpreter down with it.
    probe = subprocess.run([sys.executable, "-c", _DESCRIBE_JAX], capture_output=True, text=True)
    if probe.returncode == 0:
        return Finding("JAX", "ok", probe.stdout.strip())
    cause = (probe.stderr.strip().splitlines() or [f"it ended with status {probe.returncode}"])[-1]
    hint = (
        "check JAX_PLATFORMS, stop any process that holds the accelerator, or install the tpu or cuda extra"
    )
    return Finding("JAX", "broken", cause.partition("UserError: ")[2].partition("; ")[0] or cause, hint)


def _tf1() -> Finding:
    subject = "TensorFlow 1.15"
    try:
        if python := tf1_runtime.existing():
            versions = ", ".join(
                f"{name} {version}" for name, version in tf1_runtime.versions(python).items()
            )
            return Finding(subject, "ok", f"{versions} in {python}")
    except UserError as error:
        ours = not os.environ.get(tf1_runtime.OVERRIDE)
        hint = f"delete {tf1_runtime.home()} and run `ferry doctor --install`" if ours else error.hint
        return Finding(subject, "broken", f"{error.path}: {error.cause}", hint)
    if tf1_runtime.is_supported():
        return Finding(subject, "absent", "built on first use", "ferry doctor --install")
    hint = "record TF1 traces on an x86-64 machine with `ferry parity record`"
    return Finding(subject, "absent", "it has no build for this machine; all else works", hint)


def _gpt2() -> Finding:
    from huggingface_hub import try_to_load_from_cache

    found = models.local_folder("117M") or try_to_load_from_cache(
        hub.REPOSITORIES["117M"], "model.safetensors"
    )
    if isinstance(found, (str, os.PathLike)):
        return Finding("GPT-2 124M", "ok", str(found))
    return Finding("GPT-2 124M", "absent", "downloaded on first use", "ferry doctor --install")


def _cache() -> Finding:
    folder = cache_folder("")
    hint = "make room, or set FERRY_CACHE to another folder"
    try:
        free = shutil.disk_usage(files.check_writable(folder)).free
    except UserError:
        return Finding("cache", "broken", f"cannot write to {folder}", hint)
    detail = f"{folder}, {free / 1e9:.0f} GB free"
    return (
        Finding("cache", "ok", detail) if free >= ENOUGH_BYTES else Finding("cache", "broken", detail, hint)
    )


def _namespace() -> Finding:
    if network.can_isolate():
        return Finding("private network", "ok", "local swarms get a network namespace of their own")
    detail = "local swarms run inside one process, and tests that start servers are skipped"
    return Finding("private network", "absent", detail, "on Linux, allow `unshare -rn` for this user")


def _extra(extra: str) -> Finding:
    package, purpose = _EXTRAS[extra]
    try:
        return Finding(f"{extra} extra", "ok", f"{package} {importlib.metadata.version(package)}")
    except importlib.metadata.PackageNotFoundError:
        return Finding(f"{extra} extra", "absent", f"{package} is needed for {purpose}", install_hint(extra))


def _gcloud() -> Finding:
    if found := shutil.which("gcloud"):
        return Finding("gcloud", "ok", found)
    return Finding("gcloud", "absent", "needed for `ferry tpu`", "install the Google Cloud CLI")
