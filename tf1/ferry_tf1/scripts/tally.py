"""Which calls ran where, and how long they took."""

from __future__ import annotations

import collections
import time
from dataclasses import dataclass

_LISTED = 4  # kinds of call


@dataclass
class Times:
    calls: int = 0
    on_device: float = 0
    on_host: float = 0


class Tally:
    def __init__(self) -> None:
        self.kinds: dict[str, Times] = collections.defaultdict(Times)
        self._began = time.monotonic()

    def lines(self, device: str) -> list[str]:
        """The shares are of the script's whole time, so with several threads they may pass 100%."""
        whole = time.monotonic() - self._began
        used = [(label, x) for label, x in self.kinds.items() if x.on_device]
        used.sort(key=lambda pair: -pair[1].on_device)
        others = [("other kinds of call", _sum([x for _, x in used[_LISTED:]]))]
        alone = [
            (
                "calls without the model, such as initializers and saves",
                _sum([x for x in self.kinds.values() if not x.on_device]),
            )
        ]
        lines = [
            f"{x.calls:,} x {label}: "
            + ", ".join(
                f"{seconds / whole:.0%} of the time in {side}"
                for side, seconds in ((device, x.on_device), ("TF 1.15", x.on_host))
                if seconds
            )
            for label, x in (*used[:_LISTED], *others, *alone)
            if x.calls
        ]
        if not used:
            return [f"No call ran in {device}: the script ran no model in a tf.Session"]
        spent = _sum(list(self.kinds.values()))
        rest = 1 - (spent.on_device + spent.on_host) / whole
        return (
            [*lines, f"The other {rest:.0%} went to building and planning graphs, and to the script"]
            if rest > 0
            else lines
        )


def _sum(times: list[Times]) -> Times:
    return Times(sum(x.calls for x in times), sum(x.on_device for x in times), sum(x.on_host for x in times))
