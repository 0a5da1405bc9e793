"""What the nodes of one scope do, in a porter's words: the kind of layer, and its constants."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from ferry_graph import Graph, Node, opsets
from ferry_graph.analysis.dropout import Dropout
from ferry_graph.graph import ALIASES, node_name

_READS = {*ALIASES, "ReadVariableOp", "Reshape", "Cast", "Transpose", "Squeeze", "ExpandDims"}
_SUMS = ("Add", "AddV2")
_WORDS = {
    "SparseSoftmaxCrossEntropyWithLogits": "softmax cross-entropy",
    "SoftmaxCrossEntropyWithLogits": "softmax cross-entropy",
    "LogSoftmax": "log softmax",
    "L2Loss": "half the sum of squares",
    "Erf": "erf GELU",
    "ConcatV2": "concat",
    "GatherNd": "gather",
    "LoopCond": "loop",
    "StopGradient": "stop gradient",
    "RealDiv": "divide",
    "Mul": "multiply",
    "Sub": "subtract",
    "AddV2": "add",
    "AddN": "add",
    "BiasAdd": "bias",
    "Select": "where",
    "OneHot": "one-hot",
    "StridedSlice": "slice",
}
_SILENT = {
    *_READS,
    *opsets.VARIABLES,
    "Merge",
    "Exit",
    "NextIteration",
    "Pack",
    "Unpack",
    "Fill",
    "Range",
    "GreaterEqual",
    "ZerosLike",
}
_WINDOWS = {
    "Conv2D": "convolution",
    "Conv3D": "convolution",
    "DepthwiseConv2dNative": "depthwise convolution",
    "Conv2DBackpropInput": "transposed convolution",
    "MaxPool": "max pool",
    "AvgPool": "average pool",
}


class Describer:
    def __init__(self, graph: Graph, computed: Collection[str], dropouts: Sequence[Dropout]) -> None:
        """`computed` are the nodes whose real numbers follow from the inputs or the weights."""
        self._graph, self._computed = graph, computed
        self._rates: Mapping[str, float | None] = {each.scaling.name: each.rate for each in dropouts}
        self._masks = {each.mask.name for each in dropouts}

    def steps(self, nodes: Sequence[Node]) -> list[str]:
        """In order. A norm or a GELU is many nodes, and one step."""
        nodes = [node for node in nodes if node.name in self._computed]
        steps, hidden = {}, set[str]()
        for node in reversed(nodes):
            if node.name not in hidden and (found := self._compound(node, nodes)):
                steps[node.name], parts = found
                hidden |= parts
        words = (steps.get(x.name) or ("" if x.name in hidden else self._word(x)) for x in nodes)
        return list(filter(None, words))

    def _compound(self, node: Node, nodes: Sequence[Node]) -> tuple[str, set[str]] | None:
        own = {each.name: each for each in nodes}
        cubic = [
            x
            for x in self._near(node, own, 5)
            if any(math.isclose(y, 0.044715, rel_tol=1e-3) for y in self._numbers(x))
        ]
        if node.op == "Erf" or (node.op == "Tanh" and cubic):
            parts = {x.name for x in self._near(node, own, 5) if x.op in ("Mul", "RealDiv", "Pow", *_SUMS)}
            parts = {name for name in parts if not self._weight(own[name])}
            last = node
            for _ in range(3):
                after = [
                    x for x in self._graph.consumers[last.name] if x.name in own and x.op in ("Mul", *_SUMS)
                ]
                last = after[0] if after else last
                parts |= {
                    last.name,
                    *(x for x in map(node_name, last.inputs) if x in own and own[x].op == "Mul"),
                }
            return f"{'erf' if node.op == 'Erf' else 'tanh'} GELU", parts
        if node.op in ("Rsqrt", "Sqrt") and (total := self._graph.node(node.inputs[0])).op in (
            *_SUMS,
            "Maximum",
        ):
            variance = self._graph.node(self._graph.origin(total.inputs[0], {*_READS, "StopGradient"}))
            axes = self._graph.constant(variance.inputs[1]) if variance.op in ("Mean", "Sum") else None
            kind = "batch norm" if axes is None or 0 in axes.ravel() else "layer norm"
            kind = "L2 norm" if variance.op == "Sum" else kind
            arithmetic = (
                "Mean",
                "Sum",
                "Square",
                "SquaredDifference",
                "Sub",
                "Mul",
                "RealDiv",
                "StopGradient",
                *_SUMS,
            )
            epsilon = "".join(f" (epsilon {number:g})" for number in self._numbers(total))
            return kind + epsilon, {name for name, each in own.items() if each.op in (*arithmetic, "Maximum")}
        return None

    def _near(self, node: Node, own: Mapping[str, Node], depth: int) -> Iterator[Node]:
        for parent in (own[name] for name in map(node_name, node.inputs) if name in own and depth):
            if parent.op in ("Mul", "RealDiv", "Pow", *_SUMS):
                yield parent
                yield from self._near(parent, own, depth - 1)

    def _numbers(self, node: Node) -> list[float]:
        values = map(self._constant, node.inputs)
        return [float(x.item()) for x in values if x is not None and x.size == 1 and x.dtype.kind == "f"]

    def _constant(self, tensor: str) -> np.ndarray | None:
        """Also of a root, as in attention's scale."""
        node = self._graph.node(tensor)
        if node.op in ("Sqrt", "Rsqrt") and (value := self._graph.constant(node.inputs[0])) is not None:
            return np.asarray(value ** (0.5 if node.op == "Sqrt" else -0.5))
        return self._graph.constant(tensor)

    def _weight(self, node: Node) -> bool:
        return any(
            node_name(self._graph.origin(name, _READS)) in self._graph.variables for name in node.inputs
        )

    def _word(self, node: Node) -> str:
        op, attrs = node.op, node.attrs
        if node.name in self._rates:
            return "dropout" + (f" (rate {rate:g})" if (rate := self._rates[node.name]) is not None else "")
        if (
            op in _SILENT
            or op.startswith("TensorArray")
            or self._masks.intersection(map(node_name, node.inputs))
        ):
            return ""
        if op in _WINDOWS:
            middle = slice(2, None) if attrs.get("data_format", "").startswith("NC") else slice(1, -1)
            sizes = {
                key: list(attrs[key][middle]) for key in ("ksize", "strides", "dilations") if key in attrs
            }
            listed = [f"{key.replace('ksize', 'window')} {x}" for key, x in sizes.items() if set(x) != {1}]
            return f"{_WINDOWS[op]} ({', '.join([*listed, attrs['padding']])})"
        if op.startswith("FusedBatchNorm"):
            mode = "the batch's statistics" if attrs.get("is_training", True) else "moving averages"
            return f"batch norm (epsilon {attrs.get('epsilon', 1e-4):.4g}, {mode})"
        if "MatMul" in op:
            if self._weight(node):
                return "dense" + " (kernel transposed)" * bool(attrs.get("transpose_b") or attrs.get("adj_y"))
            return f"matrix product {list(node.output_shape() or ())}".replace(
                "None", "?"
            )  # which shows the heads
        if "Gather" in op and self._weight(node):
            return "embedding"
        if op in _SUMS and self._weight(node):
            return "bias"
        word = _WORDS.get(op, op.lower())
        if op == "OneHot":
            return word
        if op == "Split":
            return f"split in {attrs['num_split']}"
        if (
            op in ("Pad", "Mean", "Sum", "Max")
            and (value := self._graph.constant(node.inputs[1])) is not None
        ):
            return f"{word} {'over axes ' * (op != 'Pad')}{np.atleast_1d(value).tolist()}"
        numbers = [*self._numbers(node), *([attrs["alpha"]] if "alpha" in attrs else [])]
        return " ".join([word, *(f"{number:g}" for number in numbers)])
