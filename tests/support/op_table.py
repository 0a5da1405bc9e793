"""The table of ops in docs/reference/ops.md. Running this file writes it there."""

import re
from pathlib import Path

from ferry_graph.engine import OP_NAMES
from ferry_graph.ops import OPS

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "ops.md"


def current_page():
    families = {}
    for name in sorted(filter(str.isalnum, OP_NAMES)):
        family = OPS[name].function.__module__.rpartition(".")[2] if name in OPS else "control and state"
        families.setdefault(family, []).append(name)
    rows = "".join(f"| {family} | {' '.join(names)} |\n" for family, names in sorted(families.items()))
    return re.sub(r"(?<=\| Family \| Ops \|\n\|---\|---\|\n)(\|.*\n)*", rows, PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
