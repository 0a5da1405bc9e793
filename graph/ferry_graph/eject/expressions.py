"""One term as a Python expression."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ferry_graph.analysis.model import layers, terms
from ferry_graph.analysis.model.sizes import (
    Size,
    is_one,
    same,
)
from ferry_graph.analysis.model.terms import Term

CHOICE, COMPARISON, OR, AND, SUM, PRODUCT, SIGN, POWER, ATOM = range(9)  # how tightly an expression binds

_OPERATORS = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "floordiv": ("//", PRODUCT),
    "mod": ("%", PRODUCT),
    "matmul": ("@", PRODUCT),
    "pow": ("**", POWER),
    "logical_and": ("&", AND),
    "logical_or": ("|", OR),
    "equal": ("==", COMPARISON),
    "not_equal": ("!=", COMPARISON),
    "less": ("<", COMPARISON),
    "less_equal": ("<=", COMPARISON),
    "greater": (">", COMPARISON),
    "greater_equal": (">=", COMPARISON),
}
_FUNCTIONS = {
    **{
        name: f"nnx.{name}"
        for name in ("relu", "elu", "selu", "sigmoid", "softplus", "soft_sign", "softmax", "log_softmax")
    },
    "erf": "jax.lax.erf",
    "stop_gradient": "jax.lax.stop_gradient",
    "cross_entropy": "optax.softmax_cross_entropy",
    "tf_cross_entropy": "tf_cross_entropy",
    "sparse_cross_entropy": "optax.softmax_cross_entropy_with_integer_labels",
    "sigmoid_cross_entropy": "optax.sigmoid_binary_cross_entropy",
    "div_no_nan": "divide_no_nan",
    "reverse_sequences": "reverse_sequences",
}
_ACTIVATIONS = {
    "tanh": "jnp.tanh({0})",
    "tanh GELU": "nnx.gelu({0}, approximate=True)",
    "erf GELU": "nnx.gelu({0}, approximate=False)",
    "quick GELU": "quick_gelu({0})",
    "Keras's hard sigmoid": "keras_hard_sigmoid({0})",
    "mish": "jax.nn.mish({0})",
    "relu6": "jax.nn.relu6({0})",
    "squared relu": "jnp.square(nnx.relu({0}))",
    "leaky relu": "nnx.leaky_relu({0}, negative_slope={1})",
}
NOISE = layers.Layer()  # stands for the stream of keys that a module draws its noise from


class Unwritable(Exception):
    """A part of the graph that has no counterpart in Flax, as a clause that names it."""


class Expression(NamedTuple):
    text: str
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


class Scope(Protocol):
    """What the function around an expression calls things."""

    def value(self, term: Term) -> Expression: ...

    def size(self, size: Size) -> Expression: ...

    def holder(self, holder: Any) -> str: ...

    def features(self, term: Term) -> str:
        """The size of its last axis."""


def number(value: Any) -> str:
    """The shortest decimal that gives the same float32."""
    if isinstance(value, float | np.floating):
        shown = float(str(np.float32(value)))
        return (
            repr(shown)
            if np.isfinite(shown)
            else repr(shown).replace("inf", "jnp.inf").replace("nan", "jnp.nan")
        )
    return repr(value.item() if isinstance(value, np.generic) else value)


def literal(value: Any, scope: Scope) -> str:
    """Numbers and sizes, in tuples and lists."""
    if isinstance(value, Size):
        return scope.size(value).text
    if isinstance(value, tuple | list):
        inner = ", ".join(literal(each, scope) for each in value)
        return f"[{inner}]" if isinstance(value, list) else f"({inner}{',' if len(value) == 1 else ''})"
    return number(value)


def binary(op: str, left: Expression, right: Expression) -> Expression:
    if op not in _OPERATORS:  # the larger or the smaller of two sizes
        return Expression(f"{op[:3]}({left.text}, {right.text})")
    sign, binding = _OPERATORS[op]
    return Expression(
        f"{left.within(binding + (binding in (POWER, COMPARISON)))} {sign} {right.within(binding + 1)}",
        binding,
    )


def holder_of(term: Term) -> Any:
    """The attribute of a module that this term needs."""
    layer = NOISE if term.op == "random" else term.attrs.get("layer")
    return None if isinstance(layer, layers.Activation) else layer


def takes_mode(layer: Any) -> bool:
    if isinstance(layer, layers.Attention):
        return layer.dropout is not None
    return isinstance(layer, layers.Dropout) or (isinstance(layer, layers.BatchNorm) and not layer.frozen)


def render(term: Term, scope: Scope) -> Expression:
    if term.op in _SPECIAL:
        found = _SPECIAL[term.op](term, scope)
        return found if isinstance(found, Expression) else Expression(found)
    if term.op == "pow" and (term.args[1].number or 0.5).is_integer():
        return binary("pow", scope.value(term.args[0]), Expression(str(int(term.args[1].number or 0))))
    if term.op in _OPERATORS:
        return binary(term.op, *map(scope.value, term.args))
    if term.op in terms.REDUCTIONS:
        return Expression(_reduction(term, scope))
    if term.op in _FUNCTIONS or term.op in terms.ELEMENTWISE:
        return Expression(_call(_FUNCTIONS.get(term.op, f"jnp.{term.op}"), term.args, scope))
    if term.op in ("positions", "selected"):
        raise Unwritable(
            f"selects rows by a mask at {term.name}, and does more with them than sum or average them"
        )
    raise Unwritable(
        f"has {term.attrs.get('type', term.op)} at {term.name}, which ferry cannot write in Flax"
    )


def _call(function: str, args: Sequence[Term], scope: Scope, *more: Any, **keywords: Any) -> str:
    parts = [*(scope.value(arg).text for arg in args), *(literal(each, scope) for each in more)]
    return (
        f"{function}({', '.join([*parts, *(f'{key}={literal(x, scope)}' for key, x in keywords.items())])})"
    )


def _method(term: Term, name: str, scope: Scope, *more: Any, **keywords: Any) -> str:
    return _call(f"{scope.value(term.args[0]).within(ATOM)}.{name}", (), scope, *more, **keywords)


def _dtype(term: Term) -> str:
    return "bool" if term.dtype == terms.BOOL else f"jnp.{term.dtype.name.replace('64', '32')}"


def _shape(term: Term, scope: Scope) -> str:
    if term.rank < 2:
        return literal(term.shape, scope)
    return f"({', '.join([*(literal(size, scope) for size in term.shape[:-1]), scope.features(term)])})"


def _const(term: Term, scope: Scope) -> Expression:
    value = term["value"]
    if term.shape:
        return Expression(f"jnp.array({literal(value.tolist(), scope)})")
    if isinstance(value.item(), Size):
        return scope.size(value.item())
    return Expression(text := number(value.item()), SIGN if text.startswith("-") else ATOM)


def _cast(term: Term, scope: Scope) -> Expression | str:
    (x,) = term.args
    if not x.shape and (x.op == "const" or (x.dtype.kind, term.dtype) == ("i", terms.FLOAT)):
        return scope.value(x)  # JAX promotes it
    if not x.shape:
        return f"jnp.asarray({scope.value(x).text}, {_dtype(term)})"
    return f"{scope.value(x).within(ATOM)}.astype({_dtype(term)})"


def _reduction(term: Term, scope: Scope) -> str:
    axes = term["axes"]
    keywords: dict[str, Any] = {"keepdims": True} if term["keepdims"] else {}
    if len(axes) < term.args[0].rank:
        keywords = {
            "axis": axes[0] if len(axes) == 1 else tuple(at % term.args[0].rank for at in axes),
            **keywords,
        }
    return _method(term, term.op, scope, **keywords)


def _reshape(term: Term, scope: Scope) -> str:
    (x,), shape = term.args, term.shape
    for longer, shorter in ((shape, x.shape), (x.shape, shape)):
        ones = [at for at, size in enumerate(longer) if is_one(size)]
        for axes in itertools.combinations(ones[::-1], max(len(longer) - len(shorter), 0)):
            if axes and same(tuple(size for at, size in enumerate(longer) if at not in axes), shorter):
                if longer is shape:
                    return _indexed(
                        x, [None if at in axes else slice(None) for at in range(len(shape))], scope
                    )
                return _method(
                    term, "squeeze", scope, terms.axis_of(axes[0], x.rank) if len(axes) == 1 else axes[::-1]
                )
    open_axes = [at for at, size in enumerate(shape) if isinstance(size, Size)]
    derived = [at for at in open_axes if shape[at].args]  # type: ignore[attr-defined]
    is_flattening = len(shape) < x.rank and len(shape) - 1 not in open_axes
    free = (
        derived[0]
        if derived
        else open_axes[0]
        if len(open_axes) == 1 and not is_flattening
        else len(shape) - 1
    )
    sizes: list[Any] = [-1 if at == free else size for at, size in enumerate(shape)]
    return _method(term, "reshape", scope, *sizes or [()])


def _transpose(term: Term, scope: Scope) -> str:
    moved = [at for at, axis in enumerate(term["axes"]) if at != axis]
    if term.rank == 2:
        return f"{scope.value(term.args[0]).within(ATOM)}.T"
    return (
        _method(term, "swapaxes", scope, *moved)
        if len(moved) == 2
        else _method(term, "transpose", scope, *term["axes"])
    )


def _indexed(x: Term, key: Sequence[Any], scope: Scope) -> str:
    def part(each: Any) -> str:
        if not isinstance(each, slice):
            return literal(each, scope)
        ends = ["" if end is None else literal(end, scope) for end in (each.start, each.stop, each.step)]
        return ":".join(ends if ends[2] else ends[:2])

    parts = list(map(part, key))
    if len(parts) > 2 and set(parts[:-1]) == {":"} and sum(each is not None for each in key) == x.rank:
        parts = ["...", parts[-1]]
    return f"{scope.value(x).within(ATOM)}[{', '.join(parts)}]"


def _pick(term: Term, scope: Scope) -> str:
    x, *places = map(scope.value, term.args)
    return f"{x.within(ATOM)}[{', '.join(place.text for place in places)}]"


def _put(term: Term, scope: Scope) -> str:
    x, values, *places = map(scope.value, term.args)
    return f"{x.within(ATOM)}.at[{', '.join(place.text for place in places)}].{term['how']}({values.text})"


def _broadcast(term: Term, scope: Scope) -> str:
    (x,) = term.args
    if x.number not in (0, 1):
        return _call("jnp.broadcast_to", [x], scope, term.shape)
    dtype = "" if term.dtype == terms.FLOAT else f", {_dtype(term)}"
    return f"jnp.{'ones' if x.number else 'zeros'}({_shape(term, scope)}{dtype})"


def _joined(term: Term, scope: Scope) -> str:
    parts = ", ".join(scope.value(arg).text for arg in term.args)
    return f"jnp.{'stack' if term.op == 'stack' else 'concatenate'}([{parts}], axis={term['axis']})"


def _split(term: Term, scope: Scope) -> str:
    sizes = [shape[term["axis"]] for shape, _ in term["results"]]
    parts = len(sizes) if len(set(sizes)) == 1 else list(itertools.accumulate(sizes[:-1]))
    return _call("jnp.split", term.args, scope, parts, axis=term["axis"])


def _arange(term: Term, scope: Scope) -> str:
    start, stop, step = term["range"]
    is_plain = step == 1 and start == 0 and not isinstance(start, Size) and term.dtype.kind != "f"
    return _call(
        "jnp.arange", (), scope, *([stop] if is_plain else [start, stop] if step == 1 else term["range"])
    )


def _pool(term: Term, scope: Scope) -> str:
    edges = {"count_include_pad": False} if term.op == "avg_pool" and term["padding"] == "SAME" else {}
    return _call(
        f"nnx.{term.op}",
        term.args,
        scope,
        term["window"],
        strides=term["strides"],
        padding=term["padding"],
        **edges,
    )


def _pad(term: Term, scope: Scope) -> str:
    filling = f", constant_values={scope.value(term.args[1]).text}" if term.args[1:] else ""
    mode = "" if term["mode"] == "constant" else f", mode={term['mode']!r}"
    return f"jnp.pad({scope.value(term.args[0]).text}, {literal(term['widths'], scope)}{mode}{filling})"


def _conv(term: Term, scope: Scope) -> str:
    """With a kernel that is computed, and so is no layer's."""
    axes = "DHW"[5 - term.rank :]
    layout = {"dimension_numbers": (f"N{axes}C", f"{axes}IO", f"N{axes}C")}
    if term.op == "conv_transpose":
        return _call(
            "jax.lax.conv_transpose",
            term.args,
            scope,
            term["strides"],
            term["padding"],
            transpose_kernel=True,
            **layout,
        )
    more = {
        "rhs_dilation": term["dilation"],
        "feature_group_count": term.args[0].shape[-1] // term.args[1].shape[-2],
    }
    return _call(
        "jax.lax.conv_general_dilated", term.args, scope, term["strides"], term["padding"], **more, **layout
    )


def _layer(term: Term, scope: Scope) -> str:
    layer, args = term["layer"], [scope.value(arg).text for arg in term.args]
    if isinstance(layer, layers.Activation):
        return _ACTIVATIONS.get(layer.name, f"nnx.{layer.name}({{0}})").format(args[0], layer.slope)
    if isinstance(layer, layers.Attention) and layer.takes:
        args[3] = f"{layer.takes}={args[3]}"
    if takes_mode(layer):
        flags = {layers.Dropout: "deterministic=not train", layers.BatchNorm: "use_running_average=not train"}
        args.append(flags.get(type(layer), "train=train"))
    method = f".{term['method']}" if "method" in term.attrs else ""
    return f"{scope.holder(layer)}{method}({', '.join(args)})"


def _read(term: Term, scope: Scope) -> str:
    return ".".join([scope.holder(term["layer"]), *term["layer"].path(term["role"])]) + "[...]"


def _random(term: Term, scope: Scope) -> str:
    if term["kind"] == "candidates":
        return (
            f"sample_candidates({scope.holder(NOISE)}(), {scope.value(term.args[0]).text}, {term.shape[0]})"
        )
    limits = "-2.0, 2.0, " if term["kind"] == "truncated_normal" else ""
    return f"jax.random.{term['kind']}({scope.holder(NOISE)}(), {limits}shape={_shape(term, scope)})"


def _choice(term: Term, scope: Scope) -> Expression:
    _, yes, no = (scope.value(arg).within(COMPARISON) for arg in term.args)
    return Expression(f"{yes} if train else {no}", CHOICE)


_SPECIAL: dict[str, Callable[[Term, Scope], Expression | str]] = {
    "const": _const,
    "train": lambda term, scope: "train",
    "cast": _cast,
    "cond": _choice,
    "neg": lambda term, scope: Expression(f"-{scope.value(term.args[0]).within(SIGN)}", SIGN),
    "rsqrt": lambda term, scope: (
        _call("jax.lax.rsqrt", term.args, scope)
        if term.shape
        else Expression(f"{scope.value(term.args[0]).within(ATOM)}**-0.5", POWER)
    ),
    "reshape": _reshape,
    "transpose": _transpose,
    "index": lambda term, scope: _indexed(term.args[0], term["key"], scope),
    "pick": _pick,
    "take": lambda term, scope: _call("jnp.take", term.args, scope, axis=term["axis"]),
    "broadcast": _broadcast,
    "tile": lambda term, scope: _call("jnp.tile", term.args, scope, term["reps"]),
    "concat": _joined,
    "stack": _joined,
    "split": _split,
    "pad": _pad,
    "arange": _arange,
    "one_hot": lambda term, scope: f"nnx.one_hot({scope.value(term.args[0]).text}, {scope.features(term)})",
    "triangle": lambda term, scope: _call("jnp.tril" if term["lower"] else "jnp.triu", term.args, scope),
    "call": lambda term, scope: _call(
        term["function"], term.args, scope, *term["literals"], **term["keywords"]
    ),
    "put": _put,
    "argmax": lambda term, scope: _method(term, "argmax", scope, **term.attrs),
    "argmin": lambda term, scope: _method(term, "argmin", scope, **term.attrs),
    "segment_sum": lambda term, scope: _call("jax.ops.segment_sum", term.args, scope, term.shape[0]),
    "l2_loss": lambda term, scope: _call("optax.l2_loss", term.args, scope) + ".sum()",
    "penalty": lambda term, scope: f"{term['function']}(model)",
    "max_pool": _pool,
    "avg_pool": _pool,
    "conv": _conv,
    "conv_transpose": _conv,
    "layer": _layer,
    "read": _read,
    "random": _random,
}
