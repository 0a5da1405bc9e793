"""What `ferry swarm control` can ask, and the files in the run's folder through which it asks."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

from ferry_core.errors import UserError

FORMAT = 1
STATUS_FILE = "swarm.json"
ORDERS_FOLDER = ".orders"  # NAME.order is answered by NAME.reply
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
