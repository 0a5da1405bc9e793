"""Typed layers. The outline prints them, and `eject` writes them as Flax."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from ferry_graph.analysis.model.terms import Shape, Term, make


@dataclass(frozen=True)
class Weight:
    """A variable as a layer holds it: transposed, perhaps, and then in `shape`."""

    variable: str
    shape: Shape
    transposed: bool = False


@dataclass(frozen=True)
class Layer:
    """Layers that are equal are one layer, applied more than once."""

    @property
    def weights(self) -> dict[str, Weight]:
        """Under Flax's names."""
        fields = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {name: each for name, each in fields if isinstance(each, Weight)}

    def path(self, role: str) -> list[str]:
        """From its module to a weight."""
        return [role]


@dataclass(frozen=True)
class Parameter(Layer):
    """A variable that no layer takes, or a large constant."""

    value: Weight
    kind: str = "weight"  # or "constant", or "state" if the model writes it

    def path(self, role: str) -> list[str]:
        return []


@dataclass(frozen=True)
class Dense(Layer):
    kernel: Weight
    bias: Weight | None


@dataclass(frozen=True)
class Conv(Layer):
    kernel: Weight
    bias: Weight | None
    strides: Shape
    padding: str | tuple[tuple[int, int], ...]
    dilation: Shape = ()
    transposed: bool = False


@dataclass(frozen=True)
class Embed(Layer):
    embedding: Weight


@dataclass(frozen=True)
class LayerNorm(Layer):
    scale: Weight | None
    bias: Weight | None
    epsilon: float
    centered: bool = True  # if not, it is an RMS norm


@dataclass(frozen=True)
class BatchNorm(Layer):
    scale: Weight | None
    bias: Weight | None
    mean: Weight
    var: Weight
    epsilon: float
    momentum: float = 1.0
    bessel: int = 0  # how often the variance is multiplied by n / (n - 1) before it is averaged
    frozen: bool = False  # whether it uses its moving averages in training too


@dataclass(frozen=True)
class Dropout(Layer):
    rate: float | str  # or where it comes from, if it is no constant
    shared: Shape = ()  # the axes along which the mask is the same


@dataclass(frozen=True)
class Activation(Layer):
    name: str
    slope: float | None = None


@dataclass(frozen=True)
class Attention(Layer):
    """Of queries, keys and values in [batch, length, features], and perhaps a bias or a mask for the scores."""

    heads: int
    causal: bool
    takes: str | None  # "bias" or "mask"
    dropout: float | str | None


@dataclass(frozen=True)
class LSTMCell(Layer):
    """Of an input, a cell state and an output, with one kernel for the gates i, g, f and o."""

    kernel: Weight
    bias: Weight
    forget_bias: float

    def path(self, role: str) -> list[str]:
        return ["gates", role]


def applied(layer: Layer, like: Term, *args: Term, **attrs: Any) -> Term:
    term = make("layer", args, like.shape, like.dtype, layer=layer, **attrs)
    term.sources |= {"weight"} if layer.weights else set()
    return term


def layer_of(term: Term, kind: type[Layer] = Layer) -> Any:
    return term["layer"] if term.op == "layer" and isinstance(term["layer"], kind) else None
