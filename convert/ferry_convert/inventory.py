"""What a checkpoint holds: which model, of what size, and what each tensor is for."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ferry_convert import configs, families, heads
from ferry_convert.checkpoint import Checkpoint, Shape
from ferry_convert.configs import Config, Stated
from ferry_convert.families import Family
from ferry_core.errors import UserError, some

_SLOTS = "Adam|AdamW|adam_[mv]|AdamWeightDecayOptimizer|BERTAdam|[Aa]dafactor\\w*|Momentum|RMSProp|Adagrad"
_OPTIMIZER = re.compile(rf"(.+/({_SLOTS})|(.+/)?beta[12]_power)(_\d+)?|.+_slot_v[rc]?|optimizer_step")
_POSITION = re.compile(r"global_step|ferry/.+")


class Kind(enum.StrEnum):
    WEIGHT = "weight"
    OPTIMIZER = "optimizer state"
    POSITION = "run position"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Inventory:
    path: Path
    family: str  # gpt2, bert or unknown
    kinds: Mapping[str, Kind]
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # those that shapes show
    missing: tuple[str, ...] = ()
    misshapen: tuple[str, ...] = ()  # a sentence for each
    config: Config | None = None  # None unless the head count is known
    heads_from: str | None = None  # "--n_head", a file, or a stock model
    warnings: tuple[str, ...] = ()

    @property
    def heads(self) -> int | None:
        return getattr(self.config, families.BY_NAME[self.family].heads) if self.config else None

    def names(self, *kinds: Kind) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def require_whole(self, hint: str | None = None) -> None:
        if self.misshapen:
            raise UserError(some(self.misshapen, limit=2), self.path)
        if self.missing:
            count = f"{len(self.missing)} weights:" if len(self.missing) > 1 else "the weight"
            raise UserError(f"lacks {count} {some(self.missing)}", self.path, hint=hint)

    def require_config(self) -> Config:
        """The whole model's configuration. A head count is never guessed."""
        if self.family == "unknown":
            raise UserError(f"is neither GPT-2 nor BERT: it holds {some(self.kinds) or 'nothing'}", self.path)
        self.require_whole()
        if self.config is None:
            raise UserError(
                "does not record its number of attention heads, and its shape is not a stock model's",
                self.path,
                hint="give --n_head, or --model_name for the model that it was trained from",
            )
        return self.config


def classify(checkpoint: Checkpoint, n_head: int | None = None, model: Stated | None = None) -> Inventory:
    """Account for every tensor, from names and shapes alone.

    The head count comes from the first of: `n_head`, a configuration beside the checkpoint, that of the
    `model` it was trained from, an exact stock shape.
    """
    family = families.recognise(checkpoint.shapes)
    if family is None:
        return Inventory(checkpoint.path, "unknown", {name: _kind(name, False) for name in checkpoint})
    sizes = family.measure(checkpoint.shapes)
    beside = [configs.stated_in(folder, family.name) for folder in checkpoint.folders]
    stated, warnings = _first_that_fits(family, sizes, *beside, model)
    if stated:  # without this, a model that has lost its last layers would pass for a smaller one
        sizes[family.depth] = getattr(stated.config, family.depth)
    count, heads_from = _stated_heads(family, stated or family.stock_like(sizes), checkpoint.format)
    if n_head is not None:
        if count not in (None, n_head):
            warnings.append(f"--n_head={n_head} overrides the {count} heads of {heads_from}")
        count, heads_from = n_head, "--n_head"
    try:
        config = family.build(sizes, 1 if count is None else count, stated.config if stated else None)
    except UserError as error:
        raise UserError(error.cause, checkpoint.path) from None
    expected = config.weight_shapes()
    on_top = heads.WEIGHTS if family is families.BERT else ()
    if on_top and not any(
        name in checkpoint or name in heads.find(checkpoint.shapes).weights for name in heads.POOLER
    ):
        expected = {name: shape for name, shape in expected.items() if name not in heads.POOLER}
    return Inventory(
        path=checkpoint.path,
        family=family.name,
        kinds={name: _kind(name, name in expected or name in on_top) for name in checkpoint},
        sizes=sizes,
        missing=tuple(name for name in expected if name not in checkpoint),
        misshapen=_misshapen(checkpoint.shapes, expected),
        config=None if count is None else config,
        heads_from=heads_from,
        warnings=tuple(warnings),
    )


def _kind(name: str, is_weight: bool) -> Kind:
    if is_weight:
        return Kind.WEIGHT
    if _POSITION.fullmatch(name):
        return Kind.POSITION
    return Kind.OPTIMIZER if _OPTIMIZER.fullmatch(name) else Kind.UNKNOWN


def _misshapen(shapes: Mapping[str, Shape], expected: Mapping[str, Shape]) -> tuple[str, ...]:
    return tuple(
        f"{name} has shape {list(shapes[name])} where the other weights imply {list(shape)}"
        for name, shape in expected.items()
        if shapes.get(name, shape) != shape
    )


def _first_that_fits(
    family: Family, sizes: Mapping[str, int], *candidates: Stated | None
) -> tuple[Stated | None, list[str]]:
    """The first configuration that can be this model's, and a warning for each one before it."""
    warnings: list[str] = []
    for stated in filter(None, candidates):
        width, depth = getattr(stated.config, family.width), getattr(stated.config, family.depth)
        if width == sizes.get(family.width, width) and depth >= sizes[family.depth]:
            return stated, warnings
        warnings.append(f"{stated.source} is not used: it describes {depth} layers of width {width}")
    return None, warnings


def _stated_heads(family: Family, stated: Stated | None, format: str) -> tuple[int | None, str | None]:
    if stated is None:
        return None, None
    count = getattr(stated.config, family.heads)
    if format == "msgpack" and stated.config in family.stock.values():
        third, rest = divmod(count, configs.NANO_HEADS_PER_HEAD)
        return (None, None) if rest else (third, stated.source + configs.NANO_READING)
    return count, stated.source
