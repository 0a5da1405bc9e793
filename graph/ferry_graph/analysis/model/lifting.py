"""From a graph's nodes to terms: variables, inputs, conds, loops and writes. The plain ops are in `lifts`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from ferry_graph import blocks, opsets
from ferry_graph.analysis import dropout
from ferry_graph.analysis.candidates import is_gradient
from ferry_graph.analysis.model import loops, rewriting, terms
from ferry_graph.analysis.model.lifts import NotLifted
from ferry_graph.analysis.model.sizes import (
    FIXED_ROWS,
    Size,
    is_one,
)
from ferry_graph.analysis.model.terms import FLOAT, INT, Term, const, elementwise, leaf, make
from ferry_graph.analysis.model.text_lifts import LIFTS
from ferry_graph.graph import ALIASES, Graph, Node, in_order, is_merge, node_name, output_index
from ferry_graph.inputs import describe

_SAME = {
    *ALIASES,
    *("ReadVariableOp", "Snapshot", "PreventGradient", "CheckNumerics", "Print", "EnsureShape", "LoopCond"),
    *("PlaceholderWithDefault", "NextIteration", "TPUReplicatedOutput", "GuaranteeConst"),
}
_CHANGES = {"Assign": None, "AssignAdd": "add", "AssignSub": "sub"}
_CHANGES |= {"ScatterUpdate": None, "ScatterAdd": "add", "ScatterSub": "sub"}
_EXAMPLE_SIZES = (6, 10, 14, 22, 26)  # for a graph's open axes, where there is no batch to look at

Branches = Mapping[str, bool]  # for each predicate of the conds around a node, which side it is on


def unknown(node: Node, args: Sequence[Term] = (), why: str = "", at: int = 0) -> Term:
    shape = tuple(Size(2, "unknown") if size is None else size for size in node.output_shape(at) or ())
    dtype = node.attrs.get("T")
    dtype = dtype if isinstance(dtype, np.dtype) else FLOAT
    return leaf("unknown", "unknown", shape, dtype, *args, type=node.op, node=node.name, at=at, why=why)


class Lifter:
    """`given` has terms for the tensors and variables that are settled, and `shapes` an example of what is fed."""

    def __init__(
        self,
        graph: Graph,
        given: Mapping[str, Term] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.graph, self._given, self._shapes = graph, given or {}, shapes or {}
        self._positions = {name: at for at, name in enumerate(graph.nodes)}
        self._intern = rewriting.Interner()
        self._outputs: dict[str, Sequence[Term]] = {}
        self._branches: dict[str, Branches] = {}
        self._rows: int | None = None
        self._scans: dict[str, dict[str, Term]] = {}
        self._padded_to: dict[Term, int] = {}  # for the lengths of a loop's rows, the number of its steps
        self.sizing: list[Term] = []  # what was wanted as a size, and depends on the data

    def __call__(self, tensor: str) -> Term:
        """The term of a tensor or, for a write, the variable's new value."""
        parents, todo = dict[str, list[str]](), [tensor]
        while todo:
            name = node_name(wanted := todo.pop())
            if (
                name not in parents
                and name not in self._outputs
                and wanted not in self._given
                and wanted not in self._shapes
            ):
                todo += (needs := self._needs(self.graph.nodes[name]))
                parents[name] = list(map(node_name, needs))
        for name in in_order(
            {name: parents[name] for name in sorted(parents, key=self._positions.__getitem__)}
        ):
            node = self.graph.nodes[name]
            try:
                found = self._lift(node)
            except (NotLifted, LookupError, ValueError, ZeroDivisionError) as error:
                args = [self._term(each) for each in node.inputs if node_name(each) in self._outputs]
                self.sizing += error.args[1:] if isinstance(error, NotLifted) else ()
                found = unknown(node, args, error.args[0] if isinstance(error, NotLifted) else "")
            found = [found] if isinstance(found, Term) else found
            self._outputs[name] = [self._intern(each, name, self._positions[name]) for each in found]
        return self._term(tensor)

    def longest_rows(self) -> dict[str, Term]:
        """Where the longest of a loop's rows was wanted as a size: the loop's own length, for that tensor."""
        wanted = {x: self._padded_to.get(x.args[0]) for x in terms.walk(self.sizing) if x.op == "max"}
        nodes = (node.name for node in self.graph.of_type("Max") if node.name in self._outputs)
        return {f"{x}:0": const(size, INT) for x in nodes if (size := wanted.get(self._outputs[x][0]))}

    def own(self, term: Term) -> Term:
        """The one object that stands for this given term."""
        return self._intern(term, "", -1)

    def _term(self, tensor: str) -> Term:
        name, at = node_name(tensor), output_index(tensor)
        if tensor in self._given:
            term = self._given[tensor]
        elif self.graph.nodes[name].op in opsets.SOURCES or tensor in self._shapes:
            term = self._input(tensor)
        else:
            outputs = self._outputs[name]
            term = outputs[at] if at < len(outputs) else unknown(self.graph.nodes[name], outputs[:1], at=at)
        return self._intern(term, name, self._positions[name])

    def _needs(self, node: Node) -> list[str]:
        if node.op in opsets.SOURCES or node.op in opsets.VARIABLES or is_gradient(node.name):
            return []
        if node.op in blocks.EXITS:
            merges, conditions = self._loop_of(node)
            return [f"{each.name}:0" for each in (*merges, *conditions)] + [each.inputs[1] for each in merges]
        if self._is_loop_merge(node) or (node.op in _SAME and "Switch" not in node.op):
            return [node.inputs[0], *self._earlier_writes(node)]
        if blocks.is_loop_switch(self.graph.nodes, node):
            return [node.inputs[0]]
        return [*node.used_inputs, *self._earlier_writes(node)]

    def _earlier_writes(self, node: Node) -> list[str]:
        """The writes to its first input that a control edge puts before it, the latest first."""
        if not node.controls or not node.inputs:
            return []
        own = self.graph.origin(node.inputs[0])
        writes = (
            self.graph.nodes[name]
            for name in sorted(node.controls, key=self._positions.__getitem__, reverse=True)
        )
        return [
            f"{x.name}:0" for x in writes if opsets.writes(x.op) and self.graph.origin(x.inputs[0]) == own
        ]

    def _lift(self, node: Node) -> Term | Sequence[Term]:
        op = node.op
        if op in opsets.SOURCES:
            return []
        if op in opsets.VARIABLES:
            variable = self.graph.variables[node.name]
            shape = tuple(size or 0 for size in variable.shape or ())
            return leaf("weight", "weight", shape, variable.dtype, variable=node.name)
        if is_gradient(node.name):
            return [leaf("gradient", "gradient", (), FLOAT, tensor=f"{node.name}:{at}") for at in range(3)]
        if op in blocks.EXITS:
            return self._exit(node)
        if is_merge(node):
            return self._loop_variable(node) if self._is_loop_merge(node) else self._cond(node)
        first = [*self._earlier_writes(node), *node.inputs[:1]][:1]
        if op in _SAME:
            return [self._term(first[0])] * 2
        args = list(map(self._term, (*first, *node.used_inputs[1:])))
        if op == "IdentityN":
            if "_gradient_op_type" in node.attrs:
                raise NotLifted("it has a custom gradient")
            return args
        if op.startswith("TensorArray"):
            return loops.tensor_array(node, *args)
        if (kind := op.removeprefix("Resource").removesuffix("VariableOp")) in _CHANGES:
            change = elementwise("densify", args[-1]) if kind.startswith("Scatter") else args[-1]
            return elementwise(how, args[0], change) if (how := _CHANGES[kind]) else change
        if found := dropout.match(self.graph, node):
            return self._dropout(found)
        return self._call(node, args)

    def _call(self, node: Node, args: Sequence[Term]) -> Term | Sequence[Term]:
        """An op, a functional cond, or a function such as `tf.nn.swish`."""
        if node.op in ("If", "StatelessIf"):
            yes, no = (self._inlined(node.attrs[f"{side}_branch"], args[1:]) for side in ("then", "else"))
            return [_choice(args[0], *pair) for pair in zip(yes, no, strict=True)]
        if node.op in ("While", "StatelessWhile"):
            return self._functional_loop(node, args)
        if node.op.startswith("TensorList"):
            return loops.tensor_list(node, *args) or unknown(node)
        if (name := node.attrs["f"] if "PartitionedCall" in node.op else node.op) in self.graph.functions:
            return self._inlined(name, args)
        if node.op in LIFTS:
            return LIFTS[node.op](node, *args)
        return args[0] if node.op in _SAME else unknown(node, args)

    def _inlined(self, name: str, args: Sequence[Term]) -> list[Term]:
        function = self.graph.functions[name]
        if any(opsets.is_random(each.op) for each in function.nodes.values()):
            raise NotLifted("its function draws random numbers")
        values = dict(zip(function.parameters, args, strict=True))

        def value(tensor: str) -> Term:
            return values.get(tensor) or unknown(function.nodes[node_name(tensor)], at=output_index(tensor))

        for inner in (x for x in function.nodes.values() if f"{x.name}:0" not in values):
            found = self._call(inner, list(map(value, inner.inputs)))
            values |= {
                f"{inner.name}:{at}": x for at, x in enumerate([found] if isinstance(found, Term) else found)
            }
        return list(map(value, function.results))

    def _functional_loop(self, node: Node, starts: Sequence[Term]) -> list[Term]:
        """A first pass through its body shows which variables count, and which never change."""
        loop, seen = node.name, [loops.carry(node.name, x, str(at)) for at, x in enumerate(starts)]
        for at, new in enumerate(self._inlined(node.attrs["body"], seen)):
            if (
                new is seen[at] or "gradient" in starts[at].sources
            ):  # the latter collect values for the gradient
                seen[at] = starts[at]
            elif (
                starts[at].number == 0
                and new.op == "add"
                and new.args[0] is seen[at]
                and new.args[1].number == 1
            ):
                seen[at] = leaf("time", loop, (), INT, loop=loop)
        following = [
            self._intern(x, loop, self._positions[loop]) for x in self._inlined(node.attrs["body"], seen)
        ]
        pairs = {str(at): (self.own(x), following[at]) for at, x in enumerate(seen) if x is not starts[at]}
        ends = self._ends(loop, pairs, self._inlined(node.attrs["cond"], seen)[0])
        return [ends.get(str(at), start) for at, start in enumerate(starts)]

    def _ends(
        self, loop: str, variables: Mapping[str, tuple[Term, Term]], condition: Term
    ) -> dict[str, Term]:
        length, lengths = loops.count_steps(loop, condition, [new for _, new in variables.values()])
        self._padded_to |= dict.fromkeys(lengths, length)
        return loops.final_values(loop, length, variables)

    def _dropout(self, found: dropout.Dropout) -> Term:
        x, level = self._term(found.input), self._term(found.level).number
        noise = self._term(f"{found.draw.name}:0").shape
        noise = (1,) * (x.rank - len(noise)) + noise
        shared = tuple(at for at, size in enumerate(noise) if is_one(size) and not is_one(x.shape[at]))
        fed = f"from {node_name(dropout.setting(self.graph, found.level))}"
        rate = fed if level is None else round(1 - level if found.level_keeps else level, 6)
        return make("dropout", [x], x.shape, x.dtype, rate=rate, shared=shared, node=found.draw.name)

    def _input(self, tensor: str) -> Term:
        """The first axis counts rows, even where the graph was built for one number of them."""
        described = describe(self.graph, tensor)
        declared = described.shape
        example = self._shapes.get(tensor) or [
            size or _EXAMPLE_SIZES[at % 5] for at, size in enumerate(declared or ())
        ]
        shape = [
            Size(size, f"axis {at} of {size}") if declared is None or declared[at] is None else size
            for at, size in enumerate(example)
        ]
        if shape and self._rows is None:
            self._rows = shape[0] if isinstance(shape[0], Size) else Size(shape[0], FIXED_ROWS)
        if shape and shape[0] == self._rows:
            shape[0] = self._rows
        return leaf("input", "input", tuple(shape), described.dtype or FLOAT, input=described)

    def _sides(self, name: str) -> Branches:
        if name not in self._branches:
            for node in self.graph.nodes.values():
                sides: dict[str, bool] = {}
                for tensor in (*node.inputs, *node.controls):
                    parent = self.graph.nodes[node_name(tensor)]
                    sides |= self._side_of(tensor) if parent.name in self._branches else {}
                if is_merge(node):
                    each = [self._side_of(x) for x in node.inputs if node_name(x) in self._branches]
                    sides = {
                        test: side for test, side in sides.items() if all(x.get(test) == side for x in each)
                    }
                self._branches[node.name] = sides
        return self._branches[name]

    def _side_of(self, tensor: str) -> Branches:
        node = self.graph.node(tensor)
        if "Switch" not in node.op or ":" not in tensor or blocks.is_loop_switch(self.graph.nodes, node):
            return self._sides(node.name)
        return {**self._sides(node.name), self.graph.origin(node.inputs[1]): output_index(tensor) == 1}

    def _cond(self, merge: Node) -> Term:
        if len(merge.inputs) != 2:
            raise NotLifted("it joins more than two branches")
        one, other = map(self._side_of, merge.inputs)
        (tensor,) = [test for test in one if other.get(test, one[test]) != one[test]]
        test = self(tensor)
        yes, no = map(self._term, merge.inputs if one[tensor] else merge.inputs[::-1])
        return _choice(test, yes, no)

    @cached_property
    def _frames(self) -> dict[str, blocks.Frame]:
        return blocks.find_frames(self.graph.nodes)

    def _is_loop_merge(self, node: Node) -> bool:
        return is_merge(node) and self.graph.node(node.inputs[-1]).op.endswith("NextIteration")

    def _loop_of(self, end: Node) -> tuple[list[Node], list[Node]]:
        """The loop's variables, without those that its gradient added, and its condition."""
        frame = self._frames[node_name(end.inputs[0])]
        nodes = [
            x
            for x in self.graph.of_type("Merge", "LoopCond")
            if self._frames[x.name] == frame and not is_gradient(x.name)
        ]
        return list(filter(self._is_loop_merge, nodes)), [x for x in nodes if x.op == "LoopCond"]

    def _loop_variable(self, merge: Node) -> Term:
        loop, start = self._frames[merge.name][-1], self._term(merge.inputs[0])
        following = self.graph.node(self.graph.origin(merge.inputs[1], _SAME))
        if (
            start.number == 0
            and following.op in ("Add", "AddV2")
            and self.graph.constant(following.inputs[1]) == 1
        ):
            return leaf("time", loop, (), INT, loop=loop)
        # A state of zeros for a fixed batch is given the batch's own size.
        if start.op == "broadcast" and start.rank > 1 and start.shape[0] == self._rows:
            start = terms.broadcast(start.args[0], (self._rows, *start.shape[1:]))
        return loops.carry(loop, start, merge.name)

    def _exit(self, node: Node) -> Term:
        merges, (condition,) = self._loop_of(node)
        loop = self._frames[merges[0].name][-1]
        if loop not in self._scans:
            pairs = {x.name: (self._term(f"{x.name}:0"), self._term(x.inputs[1])) for x in merges}
            self._scans[loop] = self._ends(loop, pairs, self._term(f"{condition.name}:0"))
        return self._scans[loop][node_name(self.graph.node(node.inputs[0]).inputs[0])]


def _choice(test: Term, yes: Term, no: Term) -> Term:
    if test.op == "equal" and test.args[1].number == 1 and test.sources <= {"size", "example"}:
        return no  # the other is a shortcut for a single step, as in tf.contrib.crf
    if test.number is not None or yes is no:
        return yes if test.number else no
    return elementwise("cond" if test.op == "train" else "where", test, yes, no)
