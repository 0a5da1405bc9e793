"""The Flax models' attributes, under TF1's names and in TF1's shapes. In a table, `{}` is a layer's number."""

from __future__ import annotations

import itertools
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from ferry_core.errors import UserError

T = TypeVar("T")


class Stored(NamedTuple):
    """How a TF1 checkpoint holds a weight."""

    name: str
    to_tf1: Callable[[Any], Any] = lambda x: x
    from_tf1: Callable[[Any], Any] = lambda x: x

    def shape(self, weight: Any) -> tuple[int, ...]:
        return self.to_tf1(np.broadcast_to(0, weight.shape)).shape


def _conv1d(layer: str, scope: str) -> dict[str, Stored]:
    """OpenAI's dense layer is a convolution of width 1, so its kernel is [1, in, out]."""
    kernel = Stored(f"{scope}/w", lambda x: x[None], lambda x: x[0])
    return {f"{layer}.kernel": kernel, f"{layer}.bias": Stored(f"{scope}/b")}


def _dense(layer: str, scope: str) -> dict[str, Stored]:
    return {f"{layer}.kernel": Stored(f"{scope}/kernel"), f"{layer}.bias": Stored(f"{scope}/bias")}


def _head(layer: str, prefix: str) -> dict[str, Stored]:
    """Google's heads, unlike its other layers, are [out, in]."""
    kernel = Stored(f"{prefix}output_weights", lambda x: x.T, lambda x: x.T)
    return {f"{layer}.kernel": kernel, f"{layer}.bias": Stored(f"{prefix}output_bias")}


def _norm(layer: str, scope: str, scale: str = "gamma", bias: str = "beta") -> dict[str, Stored]:
    return {f"{layer}.scale": Stored(f"{scope}/{scale}"), f"{layer}.bias": Stored(f"{scope}/{bias}")}


GPT2 = {
    "wpe.embedding": Stored("model/wpe"),
    "wte.embedding": Stored("model/wte"),
    **_norm("h.{}.ln_1", "model/h{}/ln_1", "g", "b"),
    **_conv1d("h.{}.attn.c_attn", "model/h{}/attn/c_attn"),
    **_conv1d("h.{}.attn.c_proj", "model/h{}/attn/c_proj"),
    **_norm("h.{}.ln_2", "model/h{}/ln_2", "g", "b"),
    **_conv1d("h.{}.mlp.c_fc", "model/h{}/mlp/c_fc"),
    **_conv1d("h.{}.mlp.c_proj", "model/h{}/mlp/c_proj"),
    **_norm("ln_f", "model/ln_f", "g", "b"),
}
BERT = {
    "embeddings.words.embedding": Stored("bert/embeddings/word_embeddings"),
    "embeddings.segments.embedding": Stored("bert/embeddings/token_type_embeddings"),
    "embeddings.positions.embedding": Stored("bert/embeddings/position_embeddings"),
    **_norm("embeddings.norm", "bert/embeddings/LayerNorm"),
    **_dense("layers.{}.attention.query", "bert/encoder/layer_{}/attention/self/query"),
    **_dense("layers.{}.attention.key", "bert/encoder/layer_{}/attention/self/key"),
    **_dense("layers.{}.attention.value", "bert/encoder/layer_{}/attention/self/value"),
    **_dense("layers.{}.attention_output.dense", "bert/encoder/layer_{}/attention/output/dense"),
    **_norm("layers.{}.attention_output.norm", "bert/encoder/layer_{}/attention/output/LayerNorm"),
    **_dense("layers.{}.intermediate", "bert/encoder/layer_{}/intermediate/dense"),
    **_dense("layers.{}.output.dense", "bert/encoder/layer_{}/output/dense"),
    **_norm("layers.{}.output.norm", "bert/encoder/layer_{}/output/LayerNorm"),
    **_dense("pooler", "bert/pooler/dense"),
}
BERT_WITH_HEAD = {
    **{f"bert.{attribute}": stored for attribute, stored in BERT.items()},
    **_head("classifier", ""),
    **_head("span", "cls/squad/"),
    **_dense("transform", "cls/predictions/transform/dense"),
    **_norm("norm", "cls/predictions/transform/LayerNorm"),
    "word_bias": Stored("cls/predictions/output_bias"),
    **_head("next_sentence", "cls/seq_relationship/"),
}


def numbered(table: Mapping[str, str], layers: int) -> dict[str, str]:
    """`table`, with each run of rows that have a `{}` repeated for every layer."""
    runs = [(in_layer, list(rows)) for in_layer, rows in itertools.groupby(table, lambda row: "{}" in row)]
    return {
        row.format(index): table[row].format(index)
        for in_layer, rows in runs
        for index in range(layers if in_layer else 1)
        for row in rows
    }


def attribute(path: jax.tree_util.KeyPath) -> str:
    """Such as `h.0.ln_1.scale`, for a leaf of a model, or of a tree like its `nnx.state`."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _find(table: Mapping[str, Stored], path: jax.tree_util.KeyPath) -> Stored:
    parts = attribute(path).split(".")
    stored = table.get(".".join("{}" if part.isdecimal() else part for part in parts))
    if stored is None:
        hint = "merge it into the stock weights, or save the model with Orbax"
        raise UserError(f"a checkpoint has no name for the model's {attribute(path)}", hint=hint)
    return stored._replace(name=stored.name.format(*filter(str.isdecimal, parts)))


def map_stored(function: Callable[[Stored, Any], Any], tree: T, table: Mapping[str, Stored]) -> T:
    """A model or state like `tree`, with `function(how it is stored, weight)` for each weight."""
    return jax.tree.map_with_path(lambda path, weight: function(_find(table, path), weight), tree)


def named(model: Any, table: Mapping[str, Stored]) -> dict[str, tuple[Stored, Any]]:
    """Each weight by its TF1 name, still in Flax's shape. A layer that is used twice is there twice."""
    leaves = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.RngState))
    found = [(_find(table, path), leaf) for path, leaf in leaves if not isinstance(leaf, nnx.RngState)]
    return {stored.name: (stored, weight) for stored, weight in found}


def shapes_of(build: Callable[[Any], T]) -> T:
    """The model `build(rngs)`, with shapes for weights."""

    def with_one_key() -> T:
        # Traced, each draw from a real `nnx.Rngs` takes longer than the one before: seconds for a deep model.
        key = jax.random.key(0)
        return build(types.SimpleNamespace(params=lambda: key))

    return nnx.eval_shape(with_one_key)


def fill(model: T, table: Mapping[str, Stored], named: Mapping[str, Any]) -> T:
    """A model like this one, which may be only shapes, with the weights in `named`."""
    return map_stored(lambda stored, _: stored.from_tf1(named[stored.name]), model, table)


def outputs(model: Any, scopes: Mapping[str, str], *inputs: Any) -> tuple[Any, OrderedDict[str, jax.Array]]:
    """`model(*inputs)`, and by TF1 scope the output of each layer or method in `scopes`."""
    result, sown = nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(*inputs)
    seen = {".".join(map(str, path)).removesuffix(".__call__"): x[0] for path, x in nnx.to_flat_state(sown)}
    return result, OrderedDict((scope, seen[path]) for path, scope in scopes.items())  # jit would sort a dict
