"""Save named tensors with Orbax while training goes on."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from ferry_convert import orbax
from ferry_core import checkpoints, files
from ferry_core.errors import JobFailed


class Saver:
    """One save at a time. Orbax writes under another name and renames, so a checkpoint is whole or absent."""

    def __init__(self) -> None:
        self._checkpointer: ocp.AsyncCheckpointer | None = None
        self._path: Path | None = None
        self._under_way = contextlib.ExitStack()

    def save(self, path: Path, tensors: Mapping[str, Any]) -> None:
        """Returns once the tensors are off the devices, so the next step may overwrite them."""
        self.wait()
        self._path = path
        self._checkpointer = self._checkpointer or _checkpointer(path.parent)
        tree = {orbax.to_key(name): tensor for name, tensor in tensors.items()}
        self._under_way.enter_context(_without_echoes())
        folder = self._under_way.enter_context(files.plainly_named(path.parent))
        self._guarded(self._checkpointer.save, folder / path.name, args=ocp.args.PyTreeSave(tree))

    def wait(self) -> None:
        if self._checkpointer:
            self._guarded(self._checkpointer.wait_until_finished)
        self._under_way.close()

    def _guarded(self, function: Any, *args: Any, **kwargs: Any) -> None:
        try:
            function(*args, **kwargs)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else str(error).split(" [")[0]
            raise JobFailed(f"{self._path}: could not save ({cause})") from error


def _handler(**settings: Any) -> ocp.PyTreeCheckpointHandler:
    """Not a subclass, whose name Orbax would record in the checkpoint for its readers to look for."""
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, **settings)
    finalize = handler.finalize

    def with_checksums(directory: Any) -> None:  # when every shard is written, and before the rename
        finalize(directory)
        orbax.write_checksums(Path(directory), jax.process_index())

    handler.finalize = with_checksums
    return handler


@contextlib.contextmanager
def _without_echoes() -> Iterator[None]:
    """`Saver` reports a failure in one line. Orbax's threads, and each write they abandon, would add a traceback."""

    def is_news(record: logging.LogRecord) -> bool:
        return not (
            record.exc_info and ("orbax" in record.pathname or "os_error_code=" in str(record.exc_info))
        )

    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if str(lost.exc_value) == "Event loop is closed" else report(lost)
    warnings.filterwarnings("ignore", "coroutine '.*(serializ|write).*' was never awaited", RuntimeWarning)
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(is_news)
    yield
    sys.unraisablehook = report
    for name in ("absl", "asyncio"):
        logging.getLogger(name).removeFilter(is_news)


def _checkpointer(folder: Path) -> ocp.AsyncCheckpointer:
    if jax.process_count() == 1 or not checkpoints.is_private(folder):
        return ocp.AsyncCheckpointer(_handler())
    # OCDBT ends with one host merging the files of all. Plain Zarr keeps each shard in a file of its own, so
    # the hosts' folders need only be laid over each other.
    logging.getLogger("absl").addFilter(_is_news)
    every_host = ocp.options.MultiprocessingOptions(primary_host=None)
    return ocp.AsyncCheckpointer(
        _handler(use_ocdbt=False, multiprocessing_options=every_host),
        multiprocessing_options=every_host,
        async_options=ocp.options.AsyncOptions(create_directories_asynchronously=False),
    )


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns at every save of what the settings above ask for."""
    return not any(known in str(record.msg) for known in ("Skipping merge of OCDBT", "`primary_host=None`"))
