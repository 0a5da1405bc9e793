"""From a graph's nodes to terms: variables, inputs, conds, loops and writes. The plain ops are in `lifts`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ferry_graph import blocks, opsets
from ferry_graph.analysis import dropout
from ferry_graph.analysis.candidates import is_gradient
from ferry_graph.analysis.model import rewriting, terms
from ferry_graph.analysis.model.image_lifts import LIFTS
from ferry_graph.analysis.model.lifts import NotLifted, ints
from ferry_graph.analysis.model.terms import FLOAT, INT, Size, Term, const, elementwise, leaf, make
from ferry_graph.graph import ALIASES, Graph, Node, in_order, is_merge, node_name, output_index
from ferry_graph.inputs import describe

_SAME = {
    *ALIASES,
    *("ReadVariableOp", "Snapshot", "PreventGradient", "CheckNumerics", "Print", "EnsureShape", "LoopCond"),
    *("PlaceholderWithDefault", "NextIteration", "TPUReplicatedOutput", "GuaranteeConst"),
}
_CHANGES = {"Assign": None, "AssignAdd": "add", "AssignSub": "sub", "ScatterAdd": "add", "ScatterSub": "sub"}
_EXAMPLE_SIZES = (
    6,
    10,
    14,
    22,
    26,
)  # for the axes that a graph leaves open, where there is no batch to look at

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
                found = unknown(node, args, str(error) if isinstance(error, NotLifted) else "")
            found = [found] if isinstance(found, Term) else found
            self._outputs[name] = [self._intern(each, name, self._positions[name]) for each in found]
        return self._term(tensor)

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
            return _tensor_array(node, *args)
        if (kind := op.removeprefix("Resource").removesuffix("VariableOp")) in _CHANGES:
            change = elementwise("densify", args[-1]) if kind.startswith("Scatter") else args[-1]
            return elementwise(how, args[0], change) if (how := _CHANGES[kind]) else change
        if found := dropout.match(self.graph, node):
            return self._dropout(found)
        return self._call(node, args)

    def _call(self, node: Node, args: Sequence[Term]) -> Term | Sequence[Term]:
        """An op, or a function without control flow, such as `tf.nn.swish`."""
        function = self.graph.functions.get(node.attrs["f"] if "PartitionedCall" in node.op else node.op)
        if function is None:
            if node.op not in LIFTS and node.op not in _SAME:
                raise NotLifted()
            return LIFTS[node.op](node, *args) if node.op in LIFTS else args[0]
        values: dict[str, Sequence[Term]] = {
            name: [arg] for name, arg in zip(map(node_name, function.parameters), args, strict=True)
        }
        for name, inner in function.nodes.items():
            if name not in values:
                found = self._call(inner, [values[node_name(x)][output_index(x)] for x in inner.inputs])
                values[name] = [found] if isinstance(found, Term) else found
        return [values[node_name(x)][output_index(x)] for x in function.results]

    def _dropout(self, found: dropout.Dropout) -> Term:
        x, level = self._term(found.input), self._term(found.level).number
        noise = self._term(f"{found.draw.name}:0").shape
        noise = (1,) * (x.rank - len(noise)) + noise
        shared = tuple(
            at for at, size in enumerate(noise) if terms.is_one(size) and not terms.is_one(x.shape[at])
        )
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
            self._rows = shape[0] if isinstance(shape[0], Size) else Size(shape[0], terms.FIXED_ROWS)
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
        if test.number is not None or yes is no:
            return yes if test.number else no
        return elementwise("cond" if test.op == "train" else "where", test, yes, no)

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
        return carry(loop, start, merge.name)

    def _exit(self, node: Node) -> Term:
        merges, (condition,) = self._loop_of(node)
        loop = self._frames[merges[0].name][-1]
        if loop not in self._scans:
            pairs = {x.name: (self._term(f"{x.name}:0"), self._term(x.inputs[1])) for x in merges}
            self._scans[loop] = _scan(loop, pairs, self._term(f"{condition.name}:0"))
        return self._scans[loop][node_name(self.graph.node(node.inputs[0]).inputs[0])]


def carry(loop: str, start: Term, name: str) -> Term:
    """A loop's state, as one iteration sees it. It counts as an activation, whatever it starts from."""
    return Term(
        "carry",
        (start,),
        start.shape,
        start.dtype,
        {"loop": loop, "id": name},
        start.sources | {loop, "input", "weight"},
    )


def row(loop: str, sequence: Term, axis: int = 0) -> Term:
    shape = (*sequence.shape[:axis], *sequence.shape[axis + 1 :])
    return leaf("row", loop, shape, sequence.dtype, sequence, loop=loop, axis=axis)


def scan(loop: str, length: int, states: Sequence[tuple[Term, Term]], outputs: Sequence[Term]) -> list[Term]:
    """The last value of each state, which is a carry with its next value, and then each output for all steps."""
    results = [(x.shape, x.dtype) for x, _ in states] + [((length, *x.shape), x.dtype) for x in outputs]
    args = [*(x for x, _ in states), *(x for _, x in states), *outputs]
    whole = make("scan", args, (length,), INT, loop=loop, axis=0, states=len(states), results=tuple(results))
    return [terms.item(whole, at) for at in range(len(results))]


def _scan(loop: str, variables: Mapping[str, tuple[Term, Term]], condition: Term) -> dict[str, Term]:
    """Each variable's value after a loop that runs a number of times that the shapes decide."""
    tests, limits = [condition], []
    for test in tests:
        if test.op == "logical_and":
            tests += test.args
        elif test.op == "less" and test.args[0].op == "time":
            limits.append(test.args[1])
        else:
            raise NotLifted("its loop runs until the data says so")
    fixed = [ints(limit)[0] for limit in limits if terms.static(limit) is not None]
    # dynamic_rnn also stops after its longest row. Further steps would only copy states and write zeros.
    others = [limit for limit in limits if terms.static(limit) is None]
    if not fixed or not all(
        x.op == "minimum" and x.args[1].op == "maximum" and x.args[1].args[1].op == "max" for x in others
    ):
        raise NotLifted("its loop runs until the data says so")
    length = min(fixed)
    states = {
        name: pair for name, pair in variables.items() if pair[0].op == "carry" and pair[1].op != "write"
    }
    outputs = {name: new.args[0] for name, (_, new) in variables.items() if new.op == "write"}
    results = scan(loop, length, list(states.values()), list(outputs.values()))
    return dict.fromkeys(variables, const(length, INT)) | dict(zip([*states, *outputs], results, strict=True))


def _tensor_array(node: Node, *args: Term) -> Term | Sequence[Term]:
    """An array's flow stands for its contents, stacked."""
    kind = node.op.removeprefix("TensorArray").removesuffix("V3")
    if not kind:
        return [leaf("array", "array", (), FLOAT, node=node.name)] * 2
    if kind == "Size":
        return const(args[1].shape[0], INT)
    at: Any = args[1]
    if kind in ("Scatter", "Gather") and at.op == "arange" and at["range"][0] == 0:
        return args[2]
    if kind == "Write" and at.op == "time":
        return make("write", [args[2]], args[2].shape, args[2].dtype)
    if kind == "Read" and at.op == "time":
        return row(at["loop"], args[2])
    if kind == "Read":
        (place,) = ints(at)
        return terms.index(args[2], [-1 if place == args[2].shape[0] - 1 else place])
    raise NotLifted("the array is not filled one step at a time")
