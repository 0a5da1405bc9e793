"""Python names from a graph's names. Whatever a name held, only ASCII letters, digits and underscores get through."""

from __future__ import annotations

import builtins
import itertools
import keyword
import re
from collections.abc import Collection, Iterable, Sequence

# Those of the generated files, and the methods of a module.
_TAKEN = "self config rngs train eval jax jnp nnx np optax math model batch step perturb sow loss_fn data"
_RESERVED = frozenset({*keyword.kwlist, *_TAKEN.split(), "set_attributes", "iter_modules", "iter_children"})
_SHADOWED = frozenset(dir(builtins))
_LONGEST = 40
_CLASSES = {
    "h": "Block",
    "self": "SelfAttention",
    "attn": "Attention",
    "mlp": "MLP",
    "ffn": "FeedForward",
    "cls": "Heads",
    "inner_group": "Layer",
}


def snake(text: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text)
    return (
        "_".join(re.findall(r"[a-z0-9]+", spaced.lower(), re.ASCII))[:_LONGEST]
        .lstrip("0123456789_")
        .rstrip("_")
    )


def stem(text: str) -> str:
    """Without the number that tells it from its like."""
    return re.sub(r"^num_(\w+)s$", r"\1", re.sub(r"(_?\d+)+$", "", snake(text)))


def camel(text: str) -> str:
    word = re.sub(r"_v$", "", stem(text))
    return _CLASSES.get(word) or "".join(part.title() for part in word.split("_")) or "Block"


def is_free(name: str, taken: Collection[str], attribute: bool = False) -> bool:
    return bool(name) and name not in taken and name not in _RESERVED and (attribute or name not in _SHADOWED)


def first_free(wishes: Iterable[str], taken: Collection[str], attribute: bool = False) -> str:
    """The first wish that is free or, failing that, the last with a number."""
    listed = [wish for wish in wishes if wish] or ["value"]
    numbered = (f"{listed[-1]}{'_' if listed[-1][-1].isdigit() else ''}{n}" for n in itertools.count(2))
    return next(name for name in itertools.chain(listed, numbered) if is_free(name, taken, attribute))


def text(value: str) -> str:
    """For a comment or a README: on one line, and with nothing that could end a string or start markup."""
    return re.sub(r"[^\w ./:,+=@()\[\]-]", "?", value, flags=re.ASCII)


def selector(chosen: Collection[str], others: Collection[str]) -> str:
    """A test of `name` that holds for the chosen paths alone, by their shortest telling ends or beginnings."""

    def telling(parts: Sequence[str], method: str) -> str | None:
        return next(
            (part for part in parts if not any(getattr(other, method)(part) for other in others)), None
        )

    options = []
    for method in ("endswith", "startswith"):
        found = []
        for path in chosen:
            steps = path.split("/")
            ends = ["/".join(steps[-count:]) for count in range(1, len(steps) + 1)]
            starts = [*("/".join(steps[:count]) + "/" for count in range(1, len(steps))), path]
            found.append(telling(ends if method == "endswith" else starts, method))
        if None not in found:
            parts = tuple(dict.fromkeys(found))
            options.append(f"name.{method}({parts[0] if len(parts) == 1 else parts!r})")
    return min(options, key=len, default=f"name in {tuple(chosen)!r}")
