"""What `ferry swarm control` can ask, and the files in the run's folder through which it asks."""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from ferry_core import files
from ferry_core.errors import UserError

FORMAT = 1
STATUS_FILE = "swarm.json"
REQUESTS_FOLDER = ".orders"  # NAME.order is answered by NAME.reply
COMMANDS_FOLDER = "commands"

_FACTORS = {"5_percent": 1.05, "10_percent": 1.1, "20_percent": 1.2, "2x": 2.0, "5x": 5.0, "10x": 10.0}
RATE_FACTORS = {
    **{f"learning_rate_increase_{name}": factor for name, factor in _FACTORS.items()},
    **{f"learning_rate_decrease_{name}": 1 / factor for name, factor in _FACTORS.items()},
}
# The original's commands, which take no value. Each has a folder whose removal gives it.
PLAIN = ("save", "save_lowest_loss", "quit", "print_status", "print_trainers", *RATE_FACTORS)
WITH_VALUES = ("learning_rate", "add", "remove")


def check(command: str, values: Sequence[str]) -> None:
    if command not in (*PLAIN, *WITH_VALUES):
        raise UserError(f"{command!r} is not a command", hint="see `ferry swarm control --help`")
    if command in PLAIN and values:
        raise UserError(f"{command} takes no value, and got {values[0]!r}")
    if command in ("add", "remove") and not values:
        raise UserError(f"{command} needs a member, such as grpc://HOST:PORT")
    if command == "learning_rate" and not (len(values) == 1 and _is_positive(values[0])):
        raise UserError("learning_rate takes one number above 0, such as 5e-5")


def _is_positive(text: str) -> bool:
    try:
        return 0 < float(text) < math.inf
    except ValueError:
        return False


def summary(status: Mapping[str, Any]) -> list[str]:
    """A status as lines for a person."""
    rows = [("member", "state", "steps", "loss", "tokens/s", "pid", "")]
    for member in status["members"]:
        loss = "-" if member["loss"] is None else f"{member['loss']:.4f}"
        numbers = (
            f"{member['steps']:,}",
            loss,
            f"{member['tokens_per_second']:,.0f}",
            str(member["pid"] or "-"),
        )
        rows.append((member["name"], member["state"], *numbers, member["reason"] or member["cores"]))
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        f"step {status['step']:,}, rate {status['learning_rate']:.4g}, {status['tokens_per_second']:,.0f} tokens/s",
        f"{status['cycles']:,} cycles of averaging, the last in {status['cycle_seconds']:.2f} s; "
        f"{status['bytes_moved'] / 1e6:,.1f} MB moved",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
    ]


POLL_SECONDS = 0.5

Execute = Callable[[str, Sequence[str]], str]


class ControlFolder:
    def __init__(self, folder: Path, status: Callable[[], dict[str, Any]], execute: Execute) -> None:
        self._folder, self._status, self._execute = folder.absolute(), status, execute
        self._requests = self._folder / REQUESTS_FOLDER
        self._commands = [self._folder / COMMANDS_FOLDER]
        self._shortcut = Path(COMMANDS_FOLDER).absolute()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A thread of its own keeps it answering while the loop saves."""
        files.remove(self._requests)  # they were meant for an earlier coordinator
        self._requests.mkdir()
        self._open_commands()
        self._post(running=True)
        closing = threading.Event()
        thread = threading.Thread(target=self._watch, args=(closing,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            closing.set()
            thread.join()
            with contextlib.suppress(OSError):
                if self._shortcut.is_symlink() and os.readlink(self._shortcut) == str(self._commands[0]):
                    self._shortcut.unlink()
            with contextlib.suppress(OSError):
                self._post(running=False)

    def _watch(self, closing: threading.Event) -> None:
        while not closing.wait(POLL_SECONDS):
            for chore in (self._take_requests, self._take_commands, self._post):
                with contextlib.suppress(OSError):  # a full disk is for the next save to report
                    chore()

    def _post(self, running: bool = True) -> None:
        process = {
            "running": running,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "updated": time.time(),
        }
        _write(self._folder / STATUS_FILE, {**process, **self._status()})

    def _take_requests(self) -> None:
        for path in sorted(self._requests.glob("*.order")):
            text = path.read_bytes()
            path.unlink()
            try:
                reply = {"done": self._execute(*_parse(text))}
            except UserError as error:
                reply = {"refused": str(error)}
            _write(path.with_suffix(".reply"), reply)

    def _open_commands(self) -> None:
        """The original kept them in `./commands`. That is watched if it left one, or else connections to the run's."""
        here = self._shortcut
        with contextlib.suppress(OSError):
            if here.is_symlink() and (here.resolve().parent / STATUS_FILE).exists():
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
            if len(removed) <= len(PLAIN) // 2:  # more than that is someone tidying up
                for command in removed:
                    with contextlib.suppress(UserError):
                        self._execute(command, ())


def _restore(folder: Path) -> list[str]:
    """Make the commands' folders, and return those that were missing."""
    missing = [command for command in PLAIN if not (folder / command).exists()]
    for command in missing:
        (folder / command).mkdir(parents=True, exist_ok=True)
    return missing


def _parse(text: bytes) -> tuple[str, list[str]]:
    try:
        order = json.loads(text)
        if order["format"] > FORMAT:
            raise UserError("a newer ferry gave this order", hint="use the one that runs the swarm")
        command, values = str(order["command"]), [str(value) for value in order["values"]]
    except (ValueError, KeyError, TypeError):
        raise UserError("this is not an order") from None
    check(command, values)
    return command, values


def _write(path: Path, value: dict[str, Any]) -> None:
    with files.replacing(path, durable=False) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT, **value}, indent=2) + "\n")
