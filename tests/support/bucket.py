"""A bucket on gcp-storage-emulator, and a new empty cache."""

import contextlib
import socket
from pathlib import Path

from gcp_storage_emulator.server import create_server

from ferry.backends import tf1_runtime
from ferry.backends.cache import cache_folder
from ferry_cloud.storage.store import find

NAME = "runs"
COMPILED = cache_folder("jax")


class Emulated:
    def __init__(self):
        self.client, _ = find(f"gs://{NAME}")

    def put(self, path, key):
        """Upload a file or a folder."""
        path = Path(path)
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file.is_file():
                self.client.upload(f"{key}/{file.relative_to(path)}" if path.is_dir() else key, file)
        return self.client.url(key)

    def names(self, folder):
        return [entry.key.removeprefix(f"{folder}/") for entry in self.client.entries(f"{folder}/")]

    def get(self, folder, destination):
        for name in self.names(folder):
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            self.client.download(f"{folder}/{name}", destination / name)
        return destination

    def checkpoints(self, folder):
        """The steps of the whole ones."""
        seals = [name for name in self.names(folder) if name.endswith((".orbax/_METADATA", ".index"))]
        return sorted(
            int(name.split("-")[1].split(".")[0]) for name in seals if name.startswith("model.ckpt-")
        )


@contextlib.contextmanager
def emulated(monkeypatch, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if python := tf1_runtime.existing():  # it lives in the usual cache
        monkeypatch.setenv(tf1_runtime.OVERRIDE, str(python))
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket=NAME)
    server.start()
    try:
        new_machine(monkeypatch, folder / "cache")
        yield Emulated()
    finally:
        server.stop()


def new_machine(monkeypatch, cache):
    monkeypatch.setenv("FERRY_CACHE", new_cache(cache))


def new_cache(folder):
    """Empty, but for JAX's compiled programs, which are most of a test's time."""
    COMPILED.mkdir(parents=True, exist_ok=True)
    if not folder.exists():
        folder.mkdir()
        (folder / "jax").symlink_to(COMPILED)
    return str(folder)
