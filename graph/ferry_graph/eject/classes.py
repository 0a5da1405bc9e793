"""The source of model.py's classes, and how their code reaches modules."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from ferry_graph.analysis.model.sizes import Size
from ferry_graph.analysis.model.terms import Term
from ferry_graph.eject import expressions, names
from ferry_graph.eject.functions import Function
from ferry_graph.eject.modules import Class, Instance, Modules, in_order
from ferry_graph.eject.structure import Block, Repeat


def definitions(modules: Modules) -> list[str]:
    """The functions that make norms, and the classes."""
    head = "def {}(config: Config, features: int, *, rngs: nnx.Rngs) -> {}:\n    return {}"
    factories = [head.format(name, call.partition("(")[0], call) for call, name in modules.factories.items()]
    return [*factories, *(_class_source(modules, each) for each in modules.classes)]


def _class_source(modules: Modules, own: Class) -> str:
    first = own.instances[0]
    call, head = (
        _call_lines(modules, first),
        ["self", *(["config: Config"] if own.takes_config or first is modules.root else [])],
    )
    for setting in in_order(first.arguments):
        head += [] if setting.positional or "*" in head else ["*"]
        default = f" = {own.defaults[setting.name]!r}" if setting.name in own.defaults else ""
        head.append(f"{setting.name}: {_annotation(setting.value)}{default}")
    head += [*([] if "*" in head else ["*"]), "rngs: nnx.Rngs"]
    init = [*(["self.config = config"] if own.keeps_config else []), *own.init]
    lines = [
        f"def __init__({', '.join(head)}):",
        *(f"    {line}" for line in init or ["pass"]),
        "",
        *call,
    ]
    return "\n".join([f"class {own.name}(nnx.Module):", *(f"    {line}" for line in lines)])


def _call_lines(modules: Modules, instance: Instance) -> list[str]:
    block, given = instance.block, dict[Term, str]()
    for term in block.inputs:
        is_residual = (
            any(each.op == "add" and term in each.args for each in block.terms) and "x" in given.values()
        )
        wishes = (
            ["x", "residual" if is_residual else "y", "context"]
            if term.dtype.kind == "f"
            else ["mask" if term.dtype.kind == "b" else "inputs"]
        )
        # Only the first of a class's instances may be given an input itself.
        is_always = all(
            not each.block.inputs[len(given)].is_activation for each in modules.class_of[instance].instances
        )
        hint = modules.hints.names.get(term) if is_always else None
        given[term] = names.first_free([hint] if hint else wishes, given.values())
    scope = Reach(modules, instance, given.values())
    head = [
        "self",
        *(f"{name}: jax.Array" for name in given.values()),
        *(f"{name}: nnx.Module" for name in scope.parameters.values()),
    ]
    head += ["*", "train: bool"] if _takes_mode(block) else []
    returned = (
        "jax.Array" if len(block.outputs) == 1 else f"tuple[{', '.join(['jax.Array'] * len(block.outputs))}]"
    )
    body = Function(given, scope, modules.hints).lines(block.body, block.outputs, stores=block.stores)
    if instance is modules.root:
        takes, gives = (
            ", ".join(f"{modules.hints.names[x]} {_shown(x.shape)}" for x in each)
            for each in (block.inputs, block.outputs)
        )
        body.insert(
            0, textwrap.fill(f'"""Takes {takes}. Returns {gives}."""', 108, subsequent_indent=" " * 8)
        )
    return [f"def __call__({', '.join(head)}) -> {returned}:", *(f"    {line}" for line in body)]


class Reach:
    """How one function names modules: from `self`, or as its own parameters."""

    def __init__(
        self, modules: Modules, instance: Instance, taken: Collection[str] = (), own: str = "self"
    ) -> None:
        self._modules, self._instance, self._own = modules, instance, own
        self.parameters: dict[Any, str] = {}
        for holder in instance.foreign:
            last = [part for part in modules.path_of(holder) or () if not part.isdigit()][-1]
            self.parameters[holder] = names.first_free([last], {*taken, *self.parameters.values(), "x", "y"})

    def path(self, holder: Any) -> str:
        if holder in self.parameters:
            return self.parameters[holder]
        parts = (
            [] if holder in (None, self._instance.block) else self._modules.path_of(holder, self._instance)
        )
        return self._own + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in parts or ())

    def extras(self, block: Block) -> list[str]:
        passed = map(self.path, self._modules.instance_of(block).foreign)
        return [*passed, *(["train=train"] if _takes_mode(block) else [])]

    def field(self, term: Term) -> str | None:
        name = self._modules.field_for(self._instance, term)
        return name and f"{self._own}.config.{name}"

    def depth(self, repeat: Repeat) -> str:
        return f"{self.path(repeat)}_count" if repeat in self._instance.attributes else str(len(repeat.body))


def _shown(shape: Sequence[int]) -> str:
    sizes = [
        "batch" if at == 0 and isinstance(x, Size) else "any" if isinstance(x, Size) else str(x)
        for at, x in enumerate(shape)
    ]
    return f"[{', '.join(sizes)}]"


def _takes_mode(block: Block) -> bool:
    used = (each for term in block.terms for each in (term, *term.args))
    return any(each.op == "train" for each in used) or any(
        expressions.takes_mode(x.attrs.get("layer")) for x in block.terms
    )


def _annotation(value: Any) -> str:
    return (
        "tuple[int, ...]"
        if isinstance(value, tuple) and isinstance(value[0], int)
        else "str | tuple"
        if isinstance(value, str | tuple)
        else type(value).__name__
    )
