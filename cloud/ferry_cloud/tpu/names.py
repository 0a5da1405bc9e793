"""Names of TPUs, disks and buckets. Checked here, they are safe in a command line and in a file name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from ferry_core.errors import UserError

MOST_TPUS = 1000
WITHDRAWN = "Google withdrew TPU Nodes (grpc://...:8470) in April 2025, and no TPU VM runs TensorFlow 1.15"
INSTEAD = (
    "create a TPU VM by leaving out --version and train there with --backend=jax; `ferry migrate` moves a "
    "TF 1.15 run across, and --backend=tf1 still runs it on a CPU"
)
_BRACES = re.compile(r"\{(?:(\d{1,9})\.\.(\d{1,9})|([^{}]*,[^{}]*))\}")


def checked(name: str, kind: str) -> str:
    """`name`, if Google would take it for a TPU, disk or zone."""
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise UserError(
            f"{name!r} cannot be the name of a {kind}",
            hint="use up to 63 lower-case letters, digits and hyphens, starting with a letter",
        )
    return name


def bucket(given: str) -> str:
    """The bucket in `NAME`, `gs://NAME` or `gs://NAME/PATH`."""
    name = given.removeprefix("gs://").partition("/")[0]
    if not re.fullmatch(r"[a-z0-9][-_.a-z0-9]{1,220}[a-z0-9]", name):
        raise UserError(
            f"{name!r} cannot be the name of a bucket",
            hint="use 3 or more lower-case letters, digits, dots, hyphens and underscores",
        )
    return name


def fleet(words: Iterable[str]) -> list[str]:
    """The TPUs that `words` name, each once. `tpeu{0..19}` and `a,b` work whether or not a shell saw them."""
    names: list[str] = []
    for word in words:
        if word.startswith("grpc://"):
            raise UserError(WITHDRAWN, word, hint=INSTEAD)
        if word.count("{") > 8:
            raise UserError(f"{word!r} has too many braces")
        for listed in islice(_expand(word), MOST_TPUS + 1):
            names += [checked(name.strip(), "TPU") for name in listed.split(",")]
        if len(names) > MOST_TPUS:
            raise UserError(f"that names more than {MOST_TPUS} TPUs")
    if not names:
        raise UserError("name a TPU, or a fleet such as 'tpeu{0..19}'")
    return list(dict.fromkeys(names))


def _expand(word: str) -> Iterator[str]:
    match = _BRACES.search(word)
    if match is None:
        yield word
        return
    first, last, listed = match.groups()
    if listed:
        parts: Iterable[str] = listed.split(",")
    else:
        low, high = sorted((int(first), int(last)))
        padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
        parts = (str(n).zfill(max(len(first), len(last)) if padded else 0) for n in range(low, high + 1))
    for part in parts:
        yield from _expand(word[: match.start()] + part + word[match.end() :])
