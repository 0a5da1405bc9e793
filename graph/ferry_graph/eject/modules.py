"""The model's modules: a class for each form of block, the path of each layer, and what its constructor is given."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ferry_graph.analysis.model import layers
from ferry_graph.analysis.model.terms import Term
from ferry_graph.eject import expressions, names, naming
from ferry_graph.eject.functions import Hints
from ferry_graph.eject.settings import Constructor, Fields, Setting
from ferry_graph.eject.structure import Block, Compound, Repeat, Statement, inline_args

Path = tuple[str | int, ...]

_HELPERS = ("BatchNorm", "LSTMCell", "DotProductAttention", "AttentionWithDropout", "MeasuredEmbed")
_IN_ORDER = ("in_features", "features", "kernel_size")  # the parameters that are given by position


@dataclass(eq=False)
class Instance:
    """One module of the model. `attributes` are its layers, its blocks, and its lists of blocks."""

    block: Block
    path: Path
    attributes: list[Any] = field(default_factory=list)
    children: dict[Any, list[Instance]] = field(default_factory=dict)
    foreign: list[Any] = field(default_factory=list)  # what it uses and another holds
    arguments: dict[str, Setting] = field(default_factory=dict)


@dataclass(eq=False)
class Class:
    instances: list[Instance]
    name: str = ""
    attributes: list[str] = field(default_factory=list)
    takes_config: bool = False
    keeps_config: bool = False  # whether its code reads a field
    defaults: dict[str, Any] = field(default_factory=dict)
    init: list[str] = field(default_factory=list)


def _holders(statements: Sequence[Statement]) -> Iterator[Any]:
    for statement in statements:
        if isinstance(statement, Block | Repeat):
            yield statement
        else:
            yield from _holders(statement.body) if isinstance(statement, Compound) else ()
            terms = [*inline_args(statement.terms[-1]), statement.terms[-1]]
            yield from filter(None, map(expressions.holder_of, terms))


class Modules:
    """`extra` are the layers that only the loss uses, which the model holds too."""

    def __init__(
        self,
        root: Block,
        extra: Sequence[layers.Layer],
        fields: Fields,
        hints: Hints,
        counts_rows: Collection[str],
    ) -> None:
        self.fields, self.hints, self._counts_rows = fields, hints, counts_rows
        self._owners: dict[Any, tuple[Instance, Any]] = {}  # for each layer, and each block by its layers
        self._instances: dict[Statement, Instance] = {}
        self.class_of: dict[Instance, Class] = {}
        self.factories: dict[str, str] = {}  # for each call of a norm that is made often, a function's name
        self.root = self._place(root, (), extra)
        self.classes = self._classify()
        for each in self.classes:
            first = each.instances[0]
            each.attributes = naming.attribute_names(
                first.attributes, [x for x in first.block.layers if x not in first.foreign]
            )
        for each in self.classes:
            each.name = "Model" if each.instances[0] is self.root else self._class_name(each)
        self._norms = sum(
            isinstance(x, layers.LayerNorm | layers.BatchNorm)
            for each in self.classes
            for x in each.instances[0].attributes
        )
        constructors = [self._constructors(each) for each in self.classes]
        for each, found in reversed(list(zip(self.classes, constructors, strict=True))):
            each.init = self._init_lines(each, found)

    def _place(self, block: Block, path: Path, extra: Sequence[layers.Layer] = ()) -> Instance:
        """Each layer belongs to the first module that uses it. A block on the same layers is that module again."""
        self._instances[block] = instance = Instance(block, path)
        reads = filter(None, map(expressions.holder_of, (x for x in block.outputs if x.op == "read")))
        for holder in dict.fromkeys([*_holders(block.body), *reads, *extra]):
            members: list[Any] = holder.body if isinstance(holder, Repeat) else [holder]
            first = members[0]
            key = (first.form, *first.layers) if isinstance(first, Block) else holder
            is_list = isinstance(holder, Repeat) and not holder.is_shared
            if key in self._owners and (isinstance(first, Block) or holder.weights):
                owner, held = self._owners[key]
                if isinstance(first, Block):
                    self._instances[first] = self._instances[
                        held.body[0] if isinstance(held, Repeat) else held
                    ]
                    self._owners[first] = owner, held
                instance.foreign += [first]
                continue
            instance.attributes.append(holder)
            self._owners[key] = self._owners[first] = self._owners[holder] = instance, holder
            if isinstance(first, Block):
                instance.children[holder] = [
                    self._place(
                        member, (*path, len(instance.attributes) - 1, *([str(at)] if is_list else []))
                    )
                    for at, member in enumerate(members if is_list else [first])
                ]
                instance.foreign += [each for child in instance.children[holder] for each in child.foreign]
        instance.foreign = [
            x for x in dict.fromkeys(instance.foreign) if self._owners[x][0].path[: len(path)] != path
        ]
        return instance

    def _classify(self) -> list[Class]:
        """Inner classes first."""
        found: dict[Any, Class] = {}

        def visit(instance: Instance) -> Class:
            inner = [frozenset(map(visit, children)) for children in instance.children.values()]
            own = [holder in instance.attributes for holder in dict.fromkeys(_holders(instance.block.body))]
            each = found.setdefault((instance.block.form, *inner, *own, instance is self.root), Class([]))
            each.instances.append(instance)
            self.class_of[instance] = each
            return each

        visit(self.root)
        return list(found.values())

    def _class_name(self, own: Class) -> str:
        first = own.instances[0]
        parts = [
            self.class_of[first.children[x][0]].name if x in first.children else "" for x in first.attributes
        ]
        rivals = [
            x.attributes
            for x in self.classes
            if x is not own and x.instances[0].block.kind == first.block.kind != ""
        ]
        wishes = naming.class_names(
            [x.block for x in own.instances],
            dict(zip(own.attributes, first.attributes, strict=True)),
            parts,
            rivals,
        )
        # An encoder's blocks and a decoder's are told apart by what holds them.
        outer = [x.block.kind for x in self.class_of if any(first in each for each in x.children.values())]
        wishes[:0] = [
            kind + first.block.kind for kind in outer if rivals and kind.endswith(("Encoder", "Decoder"))
        ]
        return names.first_free(wishes, {"Model", "Config", *_HELPERS, *(each.name for each in self.classes)})

    def _constructor(self, instance: Instance, holder: Any) -> Constructor:
        if holder not in instance.children:
            return self.fields.constructor(holder, self._counts_rows)
        members = instance.children[holder]
        inner = self.class_of[members[0]]
        for name, setting in members[0].arguments.items():
            self.fields.join([x.arguments[name].key for x in members] if setting.key is not None else [None])
        call = f"{inner.name}({'config, ' if inner.takes_config else ''}{{}}, rngs=rngs)"
        settings = in_order(members[0].arguments)
        if isinstance(holder, Repeat):
            settings.append(Setting("depth", len(holder.body), (holder, "depth")))
        return Constructor(call, settings)

    def _constructors(self, own: Class) -> list[tuple[str, list[tuple[Setting, str | None]]]]:
        """For each attribute, its call and its settings. One that differs between instances becomes a parameter."""
        found, parameters = [], dict[Any, str]()
        for at, attribute in enumerate(own.attributes):
            calls = [self._constructor(instance, instance.attributes[at]) for instance in own.instances]
            settings: list[tuple[Setting, str | None]] = []
            for column in zip(*(call.settings for call in calls), strict=True):
                first = column[0]
                # Equal numbers are one parameter only if they are the same size, or the same setting.
                values = tuple(
                    (repr(x.value), x.name if x.key is None else self.fields.root(x.key)) for x in column
                )
                keys = [setting.key for setting in column]
                if len({repr(setting.value) for setting in column}) == 1:
                    if None in keys or len({setting.times for setting in column}) > 1:
                        first = replace(first, key=None)
                    else:
                        self.fields.join(keys)
                    settings.append((first, None))
                    own.takes_config |= first.key is not None
                    continue
                if values not in parameters:
                    is_input = (
                        not parameters
                        and first.name == "features"
                        and attribute == own.attributes[0]
                        and isinstance(own.instances[0].attributes[0], layers.BatchNorm | layers.LayerNorm)
                    )
                    wishes = ["in_features" if is_input else first.name, f"{attribute}_{first.name}"]
                    parameters[values] = name = names.first_free(wishes, parameters.values())
                    if set(keys) == {None} and first.name not in _IN_ORDER:
                        own.defaults[name] = statistics.mode(setting.value for setting in column)
                for instance, setting in zip(own.instances, column, strict=True):
                    held = instance.arguments.setdefault(
                        parameters[values],
                        replace(
                            setting,
                            name=parameters[values],
                            positional=parameters[values] in _IN_ORDER,
                            default=own.defaults.get(parameters[values], ...),
                        ),
                    )
                    if None not in (held.key, setting.key) and held.times == setting.times:
                        self.fields.join([held.key, setting.key])
                settings.append((first, parameters[values]))
            own.takes_config |= "(config, " in calls[0].template
            found.append((calls[0].template, settings))
        return found

    def _init_lines(
        self, own: Class, constructors: Sequence[tuple[str, list[tuple[Setting, str | None]]]]
    ) -> list[str]:
        first, init = own.instances[0], []
        for name, holder, (template, settings) in zip(
            own.attributes, first.attributes, constructors, strict=True
        ):
            is_nested = len(own.instances) == 1 and holder in first.children
            place = "_".join(
                [*(part for part in self._names(first.path)[-1:] if is_nested and not part.isdigit()), name]
            )
            if isinstance(holder, Repeat):
                *settings, (depth, parameter) = settings
                coder = [part for part in self._names(first.path) if part in ("encoder", "decoder")]
                count = parameter or self.fields.text(replace(depth, name=name), "_".join(["num", *coder]))
            texts = [
                (setting, parameter or self.fields.text(setting, place))
                for setting, parameter in settings
                if parameter or setting.value != setting.default
            ]
            call = template.format(
                ", ".join(text if x.positional else f"{x.name}={text}" for x, text in texts)
            )
            call = call.replace("(, ", "(").replace(", , ", ", ")
            if (
                isinstance(holder, layers.LayerNorm | layers.BatchNorm)
                and self._norms > 2
                and not any(x for _, x in settings[1:])
            ):
                general = call.replace(f"({texts[0][1]},", "(features,", 1)
                self.factories.setdefault(
                    general, names.first_free([naming.KINDS[type(holder)]], self.factories.values())
                )
                call = f"{self.factories[general]}(config, {texts[0][1]}, rngs=rngs)"
            if isinstance(holder, Repeat) and holder.is_shared:
                init.append(f"self.{name}_count = {count}")
            elif isinstance(holder, Repeat):
                call = f"nnx.List({call} for _ in range({count}))"
            init.append(f"self.{name} = {call}")
        return init

    def _names(self, path: Path) -> list[str]:
        """A path's attributes by name. In it, a whole number is an attribute's place, and a text a list's index."""
        instance, found, steps = self.root, [], list(path)
        while steps:
            at = int(steps.pop(0))
            found.append(self.class_of[instance].attributes[at])
            index = steps.pop(0) if steps and isinstance(steps[0], str) else None
            found += [] if index is None else [str(index)]
            instance = instance.children.get(instance.attributes[at], [instance])[int(index or 0)]
        return found

    def path_of(self, holder: Any, start: Instance | None = None) -> list[str] | None:
        """From `start`, or else from the model. None if it lies outside."""
        start = start or self.root
        owner, held = (start, holder) if holder in start.attributes else self._owners[holder]
        if owner.path[: len(start.path)] != start.path:
            return None
        return self._names((*owner.path, owner.attributes.index(held)))[len(self._names(start.path)) :]

    def field_for(self, instance: Instance, term: Term) -> str | None:
        own = self.class_of[instance]
        name = self.fields.field(term) if own.takes_config or instance is self.root else None
        own.keeps_config |= name is not None
        return name

    def instance_of(self, block: Block) -> Instance:
        return self._instances[block]

    def weights(self) -> dict[str, layers.Weight]:
        """By their paths in the model."""
        found = {}
        for layer in (each for each in self._owners if isinstance(each, layers.Layer)):
            path = self.path_of(layer) or []
            for role, weight in layer.weights.items():
                found["/".join([*path, *layer.path(role)])] = weight
        return found


def in_order(arguments: Mapping[str, Setting]) -> list[Setting]:
    return sorted(
        arguments.values(), key=lambda each: _IN_ORDER.index(each.name) if each.positional else len(_IN_ORDER)
    )
