"""The coordinator's side of the run's folder: it posts the swarm's status there, and finds its orders there."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from ferry_core import files
from ferry_core.errors import UserError
from ferry_core.gpt2.swarm import orders
from ferry_core.gpt2.swarm.link import in_background

POLL_SECONDS = 0.5

Obey = Callable[[str, Sequence[str]], str]


class Desk:
    def __init__(self, folder: Path, status: Callable[[], dict[str, Any]], obey: Obey) -> None:
        self._folder, self._status, self._obey = folder.absolute(), status, obey
        self._orders = self._folder / orders.ORDERS_FOLDER
        self._commands = [self._folder / orders.COMMANDS_FOLDER]
        self._shortcut = Path(orders.COMMANDS_FOLDER).absolute()

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        """A thread of its own keeps it answering while the loop saves."""
        files.remove(self._orders)  # they were meant for an earlier coordinator
        self._orders.mkdir()
        self._open_commands()
        self._post(running=True)
        closing = threading.Event()
        clerk = in_background(self._attend, closing)
        try:
            yield
        finally:
            closing.set()
            clerk.join()
            with contextlib.suppress(OSError):
                if self._shortcut.is_symlink() and os.readlink(self._shortcut) == str(self._commands[0]):
                    self._shortcut.unlink()
            with contextlib.suppress(OSError):
                self._post(running=False)

    def _attend(self, closing: threading.Event) -> None:
        while not closing.wait(POLL_SECONDS):
            for chore in (self._take_orders, self._take_commands, self._post):
                with contextlib.suppress(OSError):  # a full disk is for the next save to report
                    chore()

    def _post(self, running: bool = True) -> None:
        process = {
            "running": running,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "updated": time.time(),
        }
        _write(self._folder / orders.STATUS_FILE, {**process, **self._status()})

    def _take_orders(self) -> None:
        for path in sorted(self._orders.glob("*.order")):
            text = path.read_bytes()
            path.unlink()
            try:
                reply = {"done": self._obey(*_parse(text))}
            except UserError as error:
                reply = {"refused": str(error)}
            _write(path.with_suffix(".reply"), reply)

    def _open_commands(self) -> None:
        """The original kept them in `./commands`. That is watched if it left one, or else links to the run's."""
        here = self._shortcut
        with contextlib.suppress(OSError):
            if here.is_symlink() and (here.resolve().parent / orders.STATUS_FILE).exists():
                here.unlink()  # another swarm's: the newest gets the name
            if not os.path.lexists(here):
                here.symlink_to(self._commands[0])
            elif (here / "save_lowest_loss").is_dir() and here.resolve() != self._commands[0].resolve():
                self._commands.append(here)
        for folder in self._commands:
            _restore(folder)

    def _take_commands(self) -> None:
        for folder in self._commands:
            removed = _restore(folder)
            if len(removed) <= len(orders.PLAIN) // 2:  # more than that is someone tidying up
                for command in removed:
                    with contextlib.suppress(UserError):
                        self._obey(command, ())


def _restore(folder: Path) -> list[str]:
    """Make the commands' folders, and return those that were missing."""
    missing = [command for command in orders.PLAIN if not (folder / command).exists()]
    for command in missing:
        (folder / command).mkdir(parents=True, exist_ok=True)
    return missing


def _parse(text: bytes) -> tuple[str, list[str]]:
    try:
        order = json.loads(text)
        if order["format"] > orders.FORMAT:
            raise UserError("a newer ferry gave this order", hint="use the one that runs the swarm")
        command, values = str(order["command"]), [str(value) for value in order["values"]]
    except (ValueError, KeyError, TypeError):
        raise UserError("this is not an order") from None
    orders.check(command, values)
    return command, values


def _write(path: Path, value: dict[str, Any]) -> None:
    with files.replacing(path, durable=False) as scratch:
        scratch.write_text(json.dumps({"format": orders.FORMAT, **value}, indent=2) + "\n")
