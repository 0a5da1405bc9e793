"""What each layer's constructor is given, and which of those numbers are one field of the config."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ferry_graph.analysis.model import layers, terms
from ferry_graph.analysis.model.layers import layer_of
from ferry_graph.analysis.model.terms import Term
from ferry_graph.eject import expressions, names

_VARIABLES = {"weight": "nnx.Param", "constant": "nnx.Variable", "state": "nnx.Cache"}
_LAYOUTS = ("reshape", "transpose", "index", "pad", "row", "concat", "item", "split")
_NEW_WIDTH = (layers.Dense, layers.Conv, layers.Embed)


@dataclass(frozen=True)
class Setting:
    """A constructor's argument. It is `times` the field that `key` stands for, or else a plain value."""

    name: str
    value: Any
    key: Hashable = None
    times: int = 1
    positional: bool = False
    default: Any = ...  # at which it is left out


@dataclass(frozen=True)
class Constructor:
    template: str  # with a place for the arguments
    settings: Sequence[Setting]


Width = tuple[Hashable, int]  # a field, and how many times it the last axis is


class Fields:
    """Sizes that the flow of the data ties together are one field, so that the config can be edited."""

    def __init__(self, results: Sequence[Term]) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._widths: dict[Term, Width] = {}
        self._wishes: dict[Hashable, tuple[int, str]] = {}
        self._uses: dict[layers.Layer, Term] = {}
        self._names: dict[Hashable, tuple[str, Any]] = {}
        ordered = terms.walk(results)
        self._users = terms.users(ordered)
        self._readers: dict[
            layers.Layer, list[Term]
        ] = {}  # of all of a layer's applications, which have one width
        for term in (x for x in ordered if x.op == "layer"):
            self._readers.setdefault(term["layer"], []).extend(self._users[term])
        for term in ordered:
            if term.shape and (width := self._width(term)):
                self._widths[term] = width
            if term.op == "layer":
                self._uses.setdefault(term["layer"], term)
        for term in ordered:
            self._name_by_role(term)

    def root(self, key: Hashable) -> Hashable:
        while key in self._parents:
            key = self._parents[key]
        return key

    def join(self, keys: Sequence[Hashable]) -> None:
        first, *others = dict.fromkeys(map(self.root, keys))
        self._parents |= dict.fromkeys(others, first)

    def _common(self, given: Sequence[Term], size: int) -> Width | None:
        widths = [self._widths[term] for term in given if term in self._widths and term.shape[-1] == size]
        if widths:
            self.join([key for key, times in widths if times == widths[0][1]])
        return widths[0] if widths else None

    def _width(self, term: Term) -> Width | None:
        layer, size = term.attrs.get("layer"), term.shape[-1]
        if term.op == "input":
            return (term, 1) if term.dtype.kind == "f" and term.rank > 1 else None
        if term.op == "carry":
            return self._widths.get(term.args[0], (term, 1))
        if term.op == "scan":
            for pair in zip(term.args[: term["states"]], term.args[term["states"] :], strict=False):
                self._common(pair, pair[0].shape[-1] if pair[0].shape else 0)
            return None
        if term.op == "read":
            return (layer, 1) if isinstance(layer, layers.Parameter | layers.Embed) else None
        if "method" in term.attrs:
            self.join(
                [layer, *(key for key, _ in filter(None, [self._common(term.args, term.args[0].shape[-1])]))]
            )
            return (layer, "rows"), 1
        if isinstance(layer, layers.Conv) and layer.kernel.shape[-2] == 1 < term.args[0].shape[-1] == size:
            return self._widths.get(term.args[0])
        if isinstance(layer, _NEW_WIDTH):
            users = [
                x
                for user in self._readers[layer]
                for x in (
                    self._users[user] if layer_of(user, layers.Activation) or user.op == "add" else [user]
                )
            ]
            parts = [
                x["results"]
                for x in users
                if x.op == "split" and x["axis"] == -1 and len(set(x["results"])) == 1
            ]
            return (layer, len(parts[0])) if parts else self._square(term)
        if isinstance(layer, layers.LSTMCell):
            self.join([layer, ("lstm", size)])
            return layer, 1
        if isinstance(layer, layers.Attention):
            source = term.args[0].behind("item", "split").args[:1]
            return self._common([*term.args[:3], *source], size)
        if term.op == "item" and term.args[0].op == "scan":
            return self._widths.get(term.args[0].args[term.args[0]["states"] + term["at"]])
        if term.op in ("item", "reshape") and (whole := self._widths.get(term.args[0])):
            times, rest = divmod(whole[1] * size, term.args[0].shape[-1])
            return None if rest else (whole[0], times)
        if term.op == "concat" and term["axis"] == -1:
            parts = [self._widths.get(arg) for arg in term.args]
            is_alike = (
                None not in parts
                and len({arg.shape[-1] for arg in term.args}) == 1
                and len({self.root(x[0]) for x in parts if x}) == 1
            )
            return (parts[0][0], parts[0][1] * len(parts)) if is_alike and parts[0] else None
        return None if term.op in ("matmul", "one_hot") else self._common(term.args, size)

    def _square(self, term: Term) -> Width:
        """A layer that keeps its input's width is taken to mean that."""
        (x,), layer = term.args, term["layer"]
        if x.is_activation and x.shape[-1] == term.shape[-1] and self._widths.get(x, (None, 0))[1] == 1:
            self.join([self._widths[x][0], layer])
        return layer, 1

    def field(self, term: Term) -> str | None:
        """For a tensor that is made from nothing, the field of those that it meets."""
        near = [
            x
            for user in self._users.get(term, ())
            for each in (user, *self._users[user])
            for x in (each, *each.args)
        ]
        widths = (self._widths[x] for x in near if x in self._widths and x.shape[-1] == term.shape[-1])
        return next(
            (
                self._names[self.root(key)][0]
                for key, times in widths
                if times == 1 and self.root(key) in self._names
            ),
            None,
        )

    def _name_by_role(self, term: Term) -> None:
        def wish(of: Term, rank: int, name: str) -> None:
            if of in self._widths and self._widths[of][1] == 1:
                key = self._widths[of][0]
                self._wishes[key] = min(self._wishes.get(key, (rank, name)), (rank, name))

        if layer_of(term, layers.Attention):
            wish(term, 0, "hidden_size")
        elif layer_of(term, layers.LSTMCell):
            wish(term, 1, "hidden_size")
        elif layer_of(term, layers.Embed) and "method" not in term.attrs:
            wish(term, 2, "embedding_size")
        elif term.op in ("cross_entropy", "sparse_cross_entropy", "softmax") and term.args[0] in self._widths:
            wish(term.args[0], 4, "num_classes")
        elif term.op == "input" and not any(x.args[0].behind(*_LAYOUTS) is term for x in self._uses.values()):
            wish(term, 6, "out_features")
        elif term.op == "input":
            wish(term, 5, "in_channels" if term.rank == 4 else "in_features")
        elif (
            layer_of(term, layers.Dense)
            and layer_of(
                first := term.args[0].args[0] if layer_of(term.args[0], layers.Activation) else term,
                layers.Dense,
            )
            and first.args[0].shape == term.shape != first.shape
            and first is not term
        ):
            wish(first, 3, "mlp_size")

    def _sized(self, name: str, value: int, width: Width | None) -> Setting:
        return Setting(name, int(value), *(width or (None, 1)), positional=True)

    def constructor(self, layer: layers.Layer, counts_rows: Collection[str]) -> Constructor:
        """The tables in `counts_rows` also measure the gradient of the rows that were looked up."""
        if layer is expressions.NOISE:
            return Constructor('rngs["noise"].fork({})', [])
        if isinstance(layer, layers.Parameter):
            *leading, last = layer.value.shape or (None,)
            sizes = [
                Setting(
                    "size",
                    size,
                    self._rows(layer, layer.value) if len(leading) == 1 else None,
                    positional=True,
                )
                for size in leading
            ]
            sizes += [self._sized("features", last, (layer, 1) if last > 1 else None)] if last else []
            shape = "({},)" if len(sizes) == 1 else "({})"
            return Constructor(f"{_VARIABLES[layer.kind]}(jnp.zeros({shape}))", sizes)
        use = self._uses.get(layer)
        assert use is not None
        name, settings = self._settings(layer, use, counts_rows)
        is_plain = isinstance(layer, layers.Attention) and layer.dropout is None
        return Constructor(f"{name}({{}})" if is_plain else f"{name}({{}}, rngs=rngs)", list(settings))

    def _rows(self, layer: layers.Layer, table: layers.Weight) -> Hashable:
        roles = {"max_length": r"pos|wpe", "type_vocab_size": r"type|segment", "vocab_size": ""}
        name = next(
            name for name, pattern in roles.items() if re.search(pattern, table.variable.rpartition("/")[2])
        )
        if isinstance(layer, layers.Parameter) and name != "max_length":
            return None
        self._wishes[layer, "rows"] = 3, name
        return layer, "rows"

    def _shared(self, name: str, value: Any, field: str, positional: bool = False) -> Setting:
        """Equal numbers in the same role are one field."""
        self._wishes[field, value] = 0, field
        return Setting(name, value, (field, value), positional=positional)

    def _settings(self, layer: Any, use: Term, counts_rows: Collection[str]) -> tuple[str, list[Setting]]:
        x = use.args[0]
        sizes = [
            self._sized("in_features", x.shape[-1] if x.shape else 0, self._widths.get(x)),
            self._sized("features", use.shape[-1] if use.shape else 0, self._widths.get(use)),
        ]
        has = [
            Setting(f"use_{name}", name in layer.weights, default=True)
            for name in ("bias", "scale")
            if hasattr(layer, name)
        ]
        if isinstance(layer, layers.Dense):
            return "nnx.Linear", [*sizes, *has]
        if isinstance(layer, layers.Embed):
            rows, features = layer.embedding.shape
            sizes = [
                self._sized("num_embeddings", rows, (self._rows(layer, layer.embedding), 1)),
                self._sized("features", features, (layer, 1)),
            ]
            return "MeasuredEmbed" if layer.embedding.variable in counts_rows else "nnx.Embed", sizes
        if isinstance(layer, layers.Conv):
            ones = (1,) * len(layer.strides)
            window = [
                Setting("kernel_size", layer.kernel.shape[:-2], positional=True),
                Setting("strides", layer.strides, default=ones),
                Setting("padding", layer.padding),
                Setting("kernel_dilation", layer.dilation or ones, default=ones),
            ]
            if layer.transposed:
                return "nnx.ConvTranspose", [*sizes, *window, *has, Setting("transpose_kernel", True)]
            groups = x.shape[-1] // layer.kernel.shape[-2]
            width = self._widths.get(x) if groups == x.shape[-1] > 1 else None
            return "nnx.Conv", [
                *sizes,
                *window,
                Setting("feature_group_count", groups, *(width or (None, 1)), default=1),
                *has,
            ]
        if isinstance(layer, layers.LayerNorm):
            epsilon = self._shared("epsilon", layer.epsilon, "layer_norm_epsilon")
            if not layer.centered:
                return "nnx.RMSNorm", [sizes[1], epsilon, has[1]]
            return "nnx.LayerNorm", [sizes[1], epsilon, *has, Setting("use_fast_variance", False)]
        if isinstance(layer, layers.BatchNorm):
            moving = self._shared("momentum", layer.momentum, "batch_norm_momentum")
            first = Setting("use_running_average", True) if layer.frozen else moving
            settings = [sizes[1], first, self._shared("epsilon", layer.epsilon, "batch_norm_epsilon"), *has]
            if layer.bessel:
                return "BatchNorm", [*settings, Setting("corrections", layer.bessel, default=1)]
            return "nnx.BatchNorm", [*settings, Setting("use_fast_variance", False)]
        if isinstance(layer, layers.Dropout):
            return "nnx.Dropout", [
                self._shared("rate", layer.rate, "dropout_rate", True),
                Setting("broadcast_dims", layer.shared, default=()),
            ]
        if isinstance(layer, layers.Attention):
            rate = (
                []
                if layer.dropout is None
                else [self._shared("dropout_rate", layer.dropout, "attention_dropout_rate")]
            )
            name = "DotProductAttention" if layer.dropout is None else "AttentionWithDropout"
            return name, [
                self._shared("num_heads", layer.heads, "num_heads", True),
                Setting("causal", layer.causal, default=False),
                *rate,
            ]
        return "LSTMCell", [*sizes, Setting("forget_bias", layer.forget_bias)]

    def text(self, setting: Setting, place: str) -> str:
        """As it is written where it is the same for every instance. `place` names a field that has no role."""
        if setting.key is None:
            return repr(setting.value)
        key = self.root(setting.key)
        if key not in self._names:
            wishes = sorted(wish for each, wish in self._wishes.items() if self.root(each) == key)
            own = f"{place}_{setting.name.removeprefix('in_')}".lstrip("_")
            wished = [
                *(wish for _, wish in wishes[:1]),
                *(f"{place}_{wish.removeprefix(f'{names.stem(place)}_')}" for _, wish in wishes[:1]),
            ] or [own]
            value = setting.value // setting.times if setting.times > 1 else setting.value
            self._names[key] = names.first_free(wished, [name for name, _ in self._names.values()]), value
        field = f"config.{self._names[key][0]}"
        return field if setting.times == 1 else f"{setting.times} * {field}"

    def lines(self) -> list[str]:
        """The config's fields: sizes in the order of the data, then counts, then real numbers."""
        first = {self.root(key): term.position for term, (key, _) in reversed(self._widths.items())}
        order = {
            key: (isinstance(value, float), name.startswith("num_"), first.get(key, -1))
            for key, (name, value) in self._names.items()
        }
        fields = [self._names[key] for key in sorted(order, key=order.__getitem__)]
        return [f"{name}: {type(value).__name__} = {value!r}" for name, value in fields]
