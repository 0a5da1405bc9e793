"""The device's side of one TensorFlow session: its share of each run, and the variables that it holds meanwhile."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ferry.graph import runners
from ferry_convert.checkpoint import Tensors, without_bfloat16
from ferry_core import events
from ferry_core.errors import JobFailed, UserError
from ferry_core.scripts import Program, Split
from ferry_graph import Step, opsets, parse_graph
from ferry_graph.analysis.optimizers import find_optimizers
from ferry_graph.passes.partition import Parts, Splitter, written_by
from ferry_graph.runner import Batch, Runner

Start = Callable[[Step, Tensors], Runner]


class Device:
    def __init__(self, program: Program, script: Path, backend: str, start: Start, emit: events.Emit) -> None:
        self.graph, self._program = parse_graph(program.meta_graph, script), program
        self._splitter = Splitter(self.graph, program, backend)
        self._backend, self._start, self._emit = backend, start, emit
        self.parts: list[Parts] = []
        self.arrived: dict[str, np.ndarray] = {}  # from the host, since the last step
        self._left_to_host: set[int] = set()
        self._runners: dict[int, Runner] = {}
        self._holder: dict[str, Runner] = {}  # of each variable's newest value

    def check(self) -> None:
        """Refuse what cannot be trained, before the script's first save."""
        assert self._program.train_op and self._program.loss
        step = self._splitter.split([self._program.train_op, self._program.loss]).step
        runners.check(self._backend, step)
        silent = {
            x.op: x.name
            for x in step.nodes
            if x.op in opsets.REPORTERS and not x.op.startswith(("Assert", "Outfeed"))
        }
        if silent:
            listed = ", ".join(f"{op} ({name})" for op, name in silent.items())
            self._emit(events.Note(f"Passed over inside the step: {listed}", warning=True))

    def learning_rate(self) -> str | None:
        assert self._program.train_op
        nodes = self.graph.needed([self._program.train_op])
        rates = (each.learning_rate for each in find_optimizers(self.graph, nodes))
        return next((x for x in rates if x and self._can_be_fetched(x)), None)

    def _can_be_fetched(self, tensor: str) -> bool:
        node = self.graph.node(tensor)
        return node.op != "VarHandleOp" and (node.replicated or node.name not in self._program.nested)

    def split(self, fetches: Sequence[str], fed: Sequence[str]) -> Split:
        """Hooks ask for more on some steps, and first of all on the first. One compiled step serves all such runs."""
        parts = self._splitter.split(fetches, set(fed))
        runners.check(self._backend, parts.step)
        outputs = parts.step.calls[0].fetches
        for number, known in enumerate(self.parts):  # noqa: B007
            is_alike = known.effects == parts.effects and known.inputs == parts.inputs
            if is_alike and set(outputs) <= set(known.step.calls[0].fetches):
                break
        else:
            number, known = len(self.parts), parts
            self.parts.append(parts)
        step = known.step
        written = written_by(step.graph, step.nodes)
        return Split(
            number,
            parts.drawn,
            parts.inputs,
            outputs,
            step.variables,
            written,
            parts.host_nodes,
            parts.host_targets,
        )

    def uses(self, fetches: Sequence[str], fed: Sequence[str]) -> tuple[list[str], list[str]]:
        """The variables that a run on the host needs, and those that it may change."""
        nodes = self._splitter.on_host(fetches, set(fed))
        return [x.name for x in nodes if x.name in self.graph.variables], written_by(self.graph, nodes)

    def assign(self, values: Tensors) -> None:
        variables = self.graph.variables
        self.arrived |= {name: x.astype(variables[name].dtype, copy=False) for name, x in values.items()}

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """As a TPU's host does, it takes no weight that is not finite."""
        values = {name: without_bfloat16(x) for name, x in self._held(names).items()}
        for name, value in values.items():
            if self.graph.variables[name].trainable and not np.isfinite(value).all():
                raise JobFailed(f"{name} is not finite; the run stops without saving it")
        return values

    def step(
        self, part: int, batch: Batch, number: int, outputs: Sequence[str]
    ) -> Mapping[str, np.ndarray] | None:
        """Values from inside a TPU's computation have a leading axis for the shards. None: the host must run it."""
        if part in self._left_to_host:
            return None
        step, runner = self.parts[part].step, self._runners.get(part)
        names = self.parts[part].variables
        moved = [x for x in names if x not in self.arrived and self._holder[x] is not runner]
        values = self._held(moved) | {name: self.arrived.pop(name) for name in names if name in self.arrived}
        if runner is None:
            runner = self._runners[part] = self._start(step, values)
        elif values:
            runner.assign(values)
        self._holder |= dict.fromkeys(values, runner)
        del values
        try:
            result = runner.train(batch, number)
        except UserError as error:  # what only tracing finds, such as a shape that depends on the data
            if any(node.replicated for node in step.nodes):
                raise
            if self._program.mode == "train":
                raise UserError(error.cause, error.path, hint="--backend=tf1 runs it on TF 1.15") from None
            self._emit(events.Note(f"TF 1.15 takes this over, since in JAX it {error.cause}", warning=True))
            self._left_to_host.add(part)
            return None
        is_alone = self.graph.shards == 1
        return {
            name: without_bfloat16(
                result[name][None] if is_alone and self.graph.node(name).replicated else result[name]
            )
            for name in outputs
        }

    def _held(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        held = {runner: runner.variables() for runner in {self._holder[name] for name in names}}
        return {name: np.asarray(held[self._holder[name]][name]) for name in names}
