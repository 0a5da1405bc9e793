"""What the wiring of a transformer's training step shows, without running it.

Steps that agree on a few random batches agree on all, but only as far as they are smooth. So whatever could stay
idle in a comparison is looked for here: ops that branch on values, state that is kept, and dropout.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ferry_convert.checkpoint import Shape
from ferry_core.errors import some
from ferry_graph import opsets
from ferry_graph.analysis import dropout
from ferry_graph.analysis.optimizers import input_names, written
from ferry_graph.analysis.step import Step
from ferry_graph.graph import ALIASES, Graph, Node, node_name, sort

_SAME = {*ALIASES, "ReadVariableOp", "Reshape"}
_SUMS = ("Add", "AddV2", "BiasAdd")
_ONLY_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_BRANCHES = re.compile(
    r"(Not)?Equal|(Less|Greater)(Equal)?|M(ax|in)imum|ClipByValue|Relu6|Abs|Sign|Floor.*|Ceil|Round|Rint|Mod"
    r"|Select.*|Where|(Ref)?Switch|(Stateless)?(If|While)|Case|.*PartitionedCall|TopK.*|Arg(Max|Min)|Cumsum|Cumprod"
)
# TensorFlow's own gradients of two smooth uses: the shift inside a softmax, and the cube in GELU.
_SMOOTH_GRADIENTS = re.compile(r".*/(Max|[Pp]ow)(_\d+)?_grad(_\d+)?/[^/]+")
_DRAWS = re.compile(r".*Random.*|.*TruncatedNormal|.*Multinomial|.*CandidateSampler")
_NEAR = 12  # ops between dropout and the weight that names its place


class Differs(Exception):
    """The graph is not what ferry's trainer computes. The message says where, as a clause."""


@dataclass(frozen=True)
class Dropout:
    nodes: frozenset[str]  # the draw, and what makes a mask of it
    rate: float
    place: str  # the ops that lead back from it to the nearest weight, and that weight
    off: Mapping[str, float]  # the constant that turns it off


class Anatomy:
    def __init__(self, step: Step) -> None:
        self.step, self.graph = step, step.graph

    @cached_property
    def writes(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.step.nodes:
            if opsets.writes(node.op):
                found.setdefault(self._variable_of(node), []).append(node)
        return found

    @cached_property
    def nodes(self) -> list[Node]:
        """Those whose values reach a variable or the loss. Assertions are not among them."""
        reached = {node_name(self.step.loss), *(node.name for each in self.writes.values() for node in each)}
        todo = list(reached)
        known = {node.name: node for node in self.step.nodes}
        while todo:
            node = known.get(todo.pop())
            inputs = node.used_inputs if node and node.op not in opsets.SOURCES else ()
            todo += (parents := set(map(node_name, inputs)) - reached)
            reached |= parents
        return [node for node in self.step.nodes if node.name in reached]

    def source(self, tensor: str) -> Node:
        return self.graph.node(self.graph.origin(tensor, _SAME))

    def number(self, tensor: str) -> float | None:
        """A scalar constant, in the shortest decimal that gives its float32."""
        value = self.graph.constant(tensor)
        return (
            float(str(value[()]))
            if value is not None and not value.shape and value.dtype.kind in "fi"
            else None
        )

    def heads(self) -> int | None:
        """Attention's scores are the first product of shape [batch, head, to, from]."""
        shapes = (node.output_shape() for node in self.nodes if node.op.startswith("BatchMatMul"))
        return next((shape[1] for shape in shapes if shape and len(shape) == 4), None)

    def check_weights(self, weights: Mapping[str, Shape]) -> None:
        used = {name: self.graph.variables[name] for name in self.step.variables}
        # graph.pbtxt does not tell weights from slots. There, `check_updates` finds an extra one.
        declared = [name for name in used if used[name].trainable and self.graph.meta.collection_def]
        if extra := [name for name in declared if used[name].shape and name not in weights]:
            raise Differs(f"it has weights that ferry's model lacks: {some(extra)}")
        if absent := [name for name in weights if name not in used]:
            raise Differs(f"it does not use {some(absent)}")
        for name, shape in weights.items():
            if (used[name].shape, used[name].dtype.name) != (shape, "float32"):
                raise Differs(
                    f"its {name} is {used[name].dtype} {list(used[name].shape or ())}, not float32 {list(shape)}"
                )

    def check_updates(self, trained: Collection[str], state: Collection[str]) -> None:
        """Each of `trained` is written once, `state` is kept, and nothing else is but a count of steps."""
        if self.step.left_out:
            raise Differs(f"it also changes weights in {some(self.step.left_out)}")
        if frozen := [name for name in trained if name not in self.writes]:
            raise Differs(f"it does not train {some(frozen)}")
        if again := [self.writes[name][1] for name in trained if len(self.writes[name]) > 1]:
            raise Differs(f"it changes {self._variable_of(again[0])} twice in a step, as weight decay would")
        known = {*trained, *state, self.step.global_step}
        local = {name for name, variable in self.graph.variables.items() if variable.local}
        if extra := [name for name in self.writes if name not in known and name not in local]:
            raise Differs(f"it keeps state that ferry's trainer does not: {some(extra)}")
        if absent := sorted(set(state) - set(self.step.variables)):
            raise Differs(f"its optimizer does not keep {some(absent)}")

    def check_smooth(self, allowed: Collection[str]) -> None:
        """Refuse ops that draw random numbers or that branch on values, but for those `allowed`."""
        varying: set[str] = set()
        for node in self.nodes:
            inputs = [node_name(name) in varying for name in node.used_inputs]
            is_drawn = bool(_DRAWS.fullmatch(node.op))
            if is_drawn or node.op in {*opsets.SOURCES, *opsets.VARIABLES} or any(inputs):
                varying |= set() if node.op in _ONLY_SHAPES else {node.name}
            if node.name in allowed or _SMOOTH_GRADIENTS.fullmatch(node.name):
                continue
            if is_drawn:
                raise Differs(f"it draws random numbers at {node.name}, and not for dropout")
            if any(inputs) and self._branches(node, inputs):
                raise Differs(f"it has {node.name} ({node.op}), which clips, masks or branches")

    def _branches(self, node: Node, varying: list[bool]) -> bool:
        if node.op.startswith("Select"):  # a causal mask may be written so, and clipping guards against NaN
            return varying[0] and self.source(node.inputs[0]).op != "IsFinite"
        if node.op.startswith("Gather"):  # a table of constants, such as a weight for each token
            return not varying[0]
        if node.op == "Cast":  # to anything that loses most of a value
            return node.attrs["DstT"].kind == "b" or (node.attrs["SrcT"].kind, node.attrs["DstT"].kind) == (
                "f",
                "i",
            )
        return bool(_BRANCHES.fullmatch(node.op)) or node.op in self.graph.functions

    def dropouts(self) -> list[Dropout]:
        """Those whose rate is a constant, and that have a mask for each number."""
        found = []
        for each in dropout.find(self.graph, self.nodes):
            setting = dropout.setting(self.graph, each.level)
            value, is_keep = self.number(setting), each.level_keeps == (setting == each.level)
            if value is not None and each.draw.output_shape() == each.scaling.output_shape():
                nodes = frozenset({each.draw.name, each.test.name, each.mask.name})
                rate = round(1 - value if is_keep else value, 6)
                found.append(Dropout(nodes, rate, self._place(each.input), {setting: float(is_keep)}))
        return found

    def _place(self, tensor: str) -> str:
        level = {self.source(tensor).name: ""}
        for _ in range(2 * _NEAR):
            if weight := next((name for name in level if name in self.graph.variables), None):
                return level[weight] + weight
            level = {
                self.source(name).name: f"{path}{node.op.removesuffix('V2')} "
                for node, path in ((self.graph.nodes[each], level[each]) for each in level)
                for name in (() if node.op in _ONLY_SHAPES else node.inputs)
            }
        return node_name(tensor)

    def dropout_rates(self, sites: Mapping[str, tuple[str, int]]) -> dict[str, float]:
        """`sites` has, for each of ferry's rates, a pattern for its places and their number."""
        found = self.dropouts()
        for each in found:
            if not any(re.fullmatch(pattern, each.place) for pattern, _ in sites.values()):
                raise Differs(f"it has dropout at {node_name(next(iter(each.off))).rpartition('/')[0]}")
        rates = {}
        for name, (pattern, count) in sites.items():
            own = {each.place: each.rate for each in found if re.fullmatch(pattern, each.place)}
            is_once_each = len(own) == sum(each.place in own for each in found)
            if own and (list(Counter(own.values()).values()) != [count] or not is_once_each):
                raise Differs(f"its {name} is not the same in each of the {count} places where ferry has it")
            rates[name] = next(iter(own.values()), 0.0)
        return rates

    def output_of(self, bias: str) -> str | None:
        """What the layer with this bias gives. tf.nn.batch_normalization subtracts from it first."""
        user = next(iter(self._users.get(bias, ())), None)
        if user and user.op == "Sub":
            user = next(iter(self._users.get(user.name, ())), None)
        return f"{user.name}:0" if user and user.op in _SUMS else None

    def gradient_of(self, weight: str, mean: str) -> str | None:
        """As the optimizer takes it: a stock update's input, or what is added to the moving `mean`."""
        update = self.writes[weight][0]
        if re.fullmatch(r"(Resource)?Apply.*", update.op):
            return update.inputs[input_names(update.op).index("grad")]
        total = self.source(self.writes[mean][0].inputs[-1]) if mean in self.writes else update
        terms = [self.source(name) for name in total.inputs] if total.op in _SUMS else []
        factors = [term.inputs[1] for term in terms if term.op == "Mul"]
        return next((name for name in factors if self.source(name).name != mean), None)

    def decay_of(self, weight: str) -> float:
        """The constant that multiplies the weight itself."""
        products = (node for node in self._users.get(weight, ()) if node.op == "Mul")
        return sum(self.number(name) or 0.0 for node in products for name in node.inputs)

    def clips(self) -> Iterator[tuple[Node, float | None]]:
        """`tf.clip_by_global_norm` takes the lesser of 1 / norm and 1 / limit."""
        for node in self.nodes:
            parts = [self.source(name) for name in node.inputs] if node.op == "Minimum" else []
            if (
                parts
                and all(part.op == "RealDiv" for part in parts)
                and self.source(parts[0].inputs[1]).op == "Sqrt"
            ):
                yield node, self.number(parts[1].inputs[1])

    def with_true_norm(self) -> Graph:
        """The graph, but for a gathered table's gradient, whose rows are summed before their norm is taken."""
        nodes = dict(self.graph.nodes)
        for total in (node for node in self.nodes if node.op == "UnsortedSegmentSum"):
            clipped = self.graph.node(self.graph.origin(total.inputs[0]))
            rows = self.graph.origin(clipped.inputs[0]) if clipped.op == "Mul" else None
            for norm in (node for node in self.nodes if node.op == "L2Loss"):
                if self.graph.origin(norm.inputs[0]) == rows:
                    dense = replace(total, name=f"{norm.name}/dense", inputs=(rows, *total.inputs[1:]))
                    nodes |= {dense.name: dense, norm.name: replace(norm, inputs=(f"{dense.name}:0",))}
        return replace(self.graph, nodes=sort(nodes))

    @cached_property
    def _users(self) -> dict[str, list[Node]]:
        users: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in () if node.op in (*_SAME, *_ONLY_SHAPES) else node.used_inputs:
                users.setdefault(self.source(name).name, []).append(node)
        return users

    def _variable_of(self, write: Node) -> str:
        """A write to a ref variable hands the variable on, so one may take it from another."""
        while opsets.writes((target := self.graph.node(written(self.graph, write))).op):
            write = target
        return target.name
