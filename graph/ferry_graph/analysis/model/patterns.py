"""The one pattern matcher. It tells a formula by its values, so it does not matter how the formula was spelt.

`cuts` offers ever larger pieces of the arithmetic behind a term. A pattern names the terms at the edge of one, and
`computes` feeds them probes and compares the result with the pattern's own formula.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ferry_graph.analysis.model.terms import ELEMENTWISE, Term, evaluate

_FAR = np.geomspace(1e-4, 1e6, 41)
# Dense where functions bend, and far enough out to meet any clipping.
GRID = np.concatenate([np.linspace(-7, 7, 57), _FAR, -_FAR])


def probes(count: int, shape: tuple[int, ...] = (16,)) -> list[np.ndarray]:
    """Positive, so that roots can be taken."""
    return list(np.random.default_rng(0).uniform(0.2, 2.0, (count, *shape)))


def cuts(
    root: Term, keep: Callable[[Term], bool] = lambda term: False, most: int = 24
) -> Iterator[list[Term]]:
    """The edges of the pieces that end in `root`, without constants. A term that `keep` holds for stays at the edge."""
    edge = {root}
    for _ in range(most):
        yield sorted(edge, key=lambda term: term.order)
        inner = [term for term in edge if term.op in ELEMENTWISE and not keep(term)]
        if not inner:
            return
        last = max(inner, key=lambda term: term.order)
        edge = edge - {last} | {
            arg for arg in last.args if arg.shape or not arg.sources <= {"size", "example"}
        }


def value(root: Term, given: Mapping[Term, Any]) -> np.ndarray:
    """NaN where it cannot be computed from `given`."""
    try:
        return evaluate(root, given)
    except (LookupError, ValueError):
        return np.array(np.nan)


def computes(root: Term, given: Mapping[Term, Any], expected: Any, scale: Any = 0.0) -> bool:
    """Constants that were rounded to float32, or written with five digits, still match."""
    found = value(root, given)
    with np.errstate(all="ignore"):
        return bool(np.all(abs(found - expected) <= 2e-5 * (abs(expected) + scale) + 1e-12))


def short(number: Any, digits: int = 6) -> float:
    """A measured constant as its program wrote it."""
    return float(f"{np.ravel(number)[0]:.{digits}g}")


def _sigmoid(x: Any) -> Any:
    return ELEMENTWISE["sigmoid"](x)


ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    **{
        name: ELEMENTWISE[name]
        for name in ("relu", "tanh", "sigmoid", "elu", "selu", "softplus", "soft_sign")
    },
    "tanh GELU": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "erf GELU": lambda x: 0.5 * x * (1 + ELEMENTWISE["erf"](x / np.sqrt(2))),
    "quick GELU": lambda x: x * _sigmoid(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "relu6": lambda x: np.clip(x, 0, 6),
    "squared relu": lambda x: np.maximum(x, 0) ** 2,
    "Keras's hard sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def activation(root: Term) -> tuple[Term, str, float | None] | None:
    """Its input, its name, and the slope of a leaky ReLU."""
    largest = None
    for x, *others in filter(None, cuts(root, most=14)):
        if others or x is root or x.dtype.kind != "f" or root.dtype != x.dtype:
            continue
        slope = short(-value(root, {x: -1.0}))
        known = ACTIVATIONS | (
            {"leaky relu": lambda x, slope=slope: np.maximum(x, slope * x)} if 0 < slope < 1 else {}
        )
        found = value(root, {x: GRID})
        for name, function in known.items():
            # A floor of 1e-10 under a logarithm is no ReLU, so at 0 they must be equal.
            if np.allclose(found, function(GRID), rtol=2e-5, atol=2e-5 * (GRID != 0)):
                largest = x, name, slope if name == "leaky relu" else None
    return largest


def scaling(root: Term) -> tuple[Term, float]:
    """`root` as a constant times another term."""
    found = root, 1.0
    for x, *others in filter(None, cuts(root, most=5)):
        if others:
            break
        if (factor := float(value(root, {x: 1.0}))) and computes(root, {x: GRID}, factor * GRID):
            found = x, factor
    return found
