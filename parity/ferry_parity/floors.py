"""The noise floor of each tensor. It follows from the reference alone, so no fault of a port can raise it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ferry_core.gpt2 import hparams
from ferry_core.swag import config
from ferry_core.traces import OUTLIERS, ROUNDING, Entry, Key

MARGIN = 10.0  # a tensor fails if it is further from the reference than this many floors
_CLOSE = 2.5
FEW = 8  # fewer numbers than this can agree by luck, so that their own noise says little
_MANY = 512  # of an error in so many numbers, chance puts under a fifth in any one direction
_SUMS_OVER_TOKENS = ("loss", "gradient", "slot", "update")
_ADAM_SQUARES = (f"/{hparams.ADAM_SQUARE}", f"/{config.ADAM_SQUARE}")
# Adam's 1 - 0.999 differs by this share, 1.3e-5, if 0.999 is rounded first. Neither order is a mistake.
_BETA_GAP = abs(float(np.float32(0.999)) - 0.999) / (1 - 0.999)

Entries = Mapping[Key, Entry]


def agrees(error: Any, floor: Any) -> Any:
    """The one verdict, for numbers or arrays of them. An error that is NaN does not agree."""
    return error <= MARGIN * floor


def is_close(error: float, floor: float) -> bool:
    """Whether the error is so near its limit, or past it, that the floor's costlier parts are worth measuring."""
    return not agrees(error * _CLOSE, floor)


def running_sum(terms: float) -> float:
    """By how many roundings a running sum drifts: about sqrt(n) / 3 for n terms, and at least one."""
    return max(math.sqrt(terms) / 3, 1.0)


def size(entry: Entry) -> float:
    return float(np.linalg.norm(entry.values))


def floors(reference: Entries) -> dict[Key, float]:
    """As Euclidean distances."""
    tokens = max((entry.values.size for key, entry in reference.items() if key.kind == "input"), default=1)
    found = {key: _own_floor(entry, reference, tokens) for key, entry in reference.items()}
    _widen_lucky_vectors(found, reference)
    _widen_small_gradients(found, reference)
    _widen_losses(found, reference)
    return found


def zero_gradients(reference: Entries, found: Mapping[Key, float]) -> set[Key]:
    """The gradients that are nothing but rounding, as when a softmax cancels a bias."""
    return {
        key
        for key, entry in reference.items()
        if key.kind == "gradient" and found[key] > 0 and agrees(size(entry), found[key])
    }


def along_weight(ours: Entry, theirs: Entry, weight: Entry | None) -> float:
    """The part of an update's error that is in proportion to its weight, enlarged as far as rounding allows.

    A wrong weight decay may move each number by only a few roundings, but it moves them all the same way. Rounding
    puts little of itself in any one direction: at most one rounding, where `1 - rate * decay` is rounded first.
    """
    if weight is None or weight.shape != ours.shape or ours.values.size < _MANY or not size(weight):
        return 0.0
    gaps = theirs.values - ours.values
    kept = np.argsort(np.abs(gaps))[:-OUTLIERS]
    return abs(float(gaps[kept] @ weight.values[kept])) / size(weight) * MARGIN / 2


def _own_floor(entry: Entry, reference: Entries, tokens: int) -> float:
    """The measured noise, and no less than float32 can resolve."""
    kind = entry.key.kind
    if kind == "input" or (kind == "slot" and not entry.shape):  # whole numbers: tokens, and the step count
        return 0.0
    # An update is rounded along with its weight.
    weight = reference.get(Key("start", 0, "weight", entry.key.name)) if kind == "update" else None
    return max(
        entry.noise if entry.noise and math.isfinite(entry.noise) else 0.0,
        _resolution(entry.key, tokens) * size(entry),
        ROUNDING * size(weight) if weight else 0.0,
    )


def _resolution(key: Key, tokens: int) -> float:
    """As a share of the tensor: the rounding that a nudge of the weights does not bring out."""
    share = ROUNDING * running_sum(tokens) if key.kind in _SUMS_OVER_TOKENS else ROUNDING
    if key.kind == "slot" and key.name.endswith(_ADAM_SQUARES):
        return max(share, _BETA_GAP)
    return max(share, _BETA_GAP / 2) if key.kind == "update" else share  # an update takes the square's root


def _per_number(found: Mapping[Key, float], entry: Entry) -> float:
    return found[entry.key] / math.sqrt(math.prod(entry.shape))


def _widen_lucky_vectors(found: dict[Key, float], reference: Entries) -> None:
    """In a trained model one channel can carry a vector's whole noise, which is then one lucky or unlucky draw.

    So a vector is given the largest noise, as a share of its size, among the like vectors of all layers.
    """
    families = defaultdict(list)
    for key, entry in reference.items():
        if key.kind in ("gradient", "slot") and len(entry.shape) == 1 and not agrees(size(entry), found[key]):
            families[key._replace(name=re.sub(r"(?<=/h)\d+|(?<=/layer_)\d+", "", key.name))].append(entry)
    for family in families.values():
        noisiest = max(found[entry.key] / size(entry) for entry in family)
        for entry in family:
            found[entry.key] = max(found[entry.key], noisiest * size(entry))


def _widen_small_gradients(found: dict[Key, float], reference: Entries) -> None:
    """A gradient of very few numbers is given the noise, per number, of its step's noisiest.

    Its terms may cancel to nothing, as a softmax's do, so it is also allowed one rounding of the loss.
    """
    gradients = [entry for entry in reference.values() if entry.key.kind == "gradient"]
    noisiest: dict[int, float] = defaultdict(float)
    for key, entry in reference.items():
        if (key.phase, key.kind) == ("pinned", "loss"):
            noisiest[key.step] = ROUNDING * size(entry)
    for entry in gradients:
        noisiest[entry.key.step] = max(noisiest[entry.key.step], _per_number(found, entry))
    for entry in gradients:
        if entry.values.size < FEW:
            found[entry.key] = noisiest[entry.key.step] * math.sqrt(entry.values.size)


def _widen_losses(found: dict[Key, float], reference: Entries) -> None:
    """A loss is one number too: a mean of n terms, each about as noisy as its logits.

    Free runs drift apart and only cross by luck, so a loss also keeps the floor of those before it.
    """
    so_far = max(
        (
            _per_number(found, entry) / math.sqrt(math.prod(entry.shape[:-1]))
            for entry in reference.values()
            if entry.key.kind == "logits"
        ),
        default=0.0,
    )
    for key in reference:
        if key.kind == "loss":
            so_far = found[key] = max(so_far, found[key])
