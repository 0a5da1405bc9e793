"""A running program's training step, for `ferry eject`: its calls in their order, with what they were fed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ferry.scripts.device import Device
from ferry.scripts.options import Job, Script
from ferry.scripts.planning import Planner
from ferry.scripts.stores import Store
from ferry.scripts.watching import Enough, Watcher
from ferry_core import events
from ferry_core.errors import UserError, some
from ferry_core.scripts import Computed, Plan, Signature
from ferry_graph import Graph, Node, Step, find_step, opsets
from ferry_graph.analysis import recurrence
from ferry_graph.analysis.candidates import find_updates, is_gradient
from ferry_graph.analysis.model.turns import find_turns
from ferry_graph.analysis.model.updates import Unrecognized
from ferry_graph.analysis.optimizers import written
from ferry_graph.editing import make, with_nodes
from ferry_graph.graph import node_name
from ferry_graph.staging.partition import Request

_MOST_CALLS = 10_000  # that train, in all the steps that are watched
_MOST_TURNS = 12  # updates in one step


@dataclass(frozen=True)
class FirstSteps:
    step: Step
    state: dict[str, np.ndarray]  # before the first of them, but for what only ferry's own nodes hold
    batches: list[dict[str, np.ndarray]]


@dataclass(frozen=True)
class _Run:
    writes: tuple[str, ...]
    outputs: Sequence[str]
    fed: dict[str, np.ndarray]


def first_steps(script: Script, count: int, loss: str | None, emit: events.Emit) -> FirstSteps:
    """Run the script for `count` steps. Its files are left alone."""
    with _Recorder(Job(program=script), emit, count) as recorder:
        recorder.watch(_MOST_CALLS)
    if not recorder.steps or not recorder.recording:
        raise UserError("made no training call that JAX can run", recorder.name)
    planner, updates, period = recorder.recording.plain, recorder.steps, _period(recorder.steps)
    if period > 1 and len(updates) < 2 * period:
        named = some(dict.fromkeys(each[-1].writes[0] for each in updates))
        raise UserError(f"trains in turns that do not repeat, at {named}", recorder.name)
    if idle := recorder.idle():
        said = (
            f"the script's first {len(updates)} updates did not run {some(idle)}; the project does not either"
        )
        emit(events.Note(said, warning=True))
    starts = range(0, len(updates) - period + 1, period)[:count]
    steps = [[run for each in updates[at : at + period] for run in each] for at in starts]
    first = steps[0]
    # A TPU's infeed is fed here, and not by the host's nodes.
    graph = with_nodes(planner.graph, [replace(x, inputs=()) for x in planner.graph.of_type(*opsets.INFEEDS)])
    calls = [*(planner.resets(first) if period == 1 else ()), *(run.writes for run in first)]
    nodes = graph.needed(name for call in calls for name in call)
    graph, loss = (graph, loss) if loss else _loss(graph, nodes, first, recorder.loss)
    batches = list(map(_batch, steps))
    # A recurrent state that is fed was carried over from the last step, unless it is always zeros.
    states = {x: y for x, y in recurrence.find_states(graph, nodes).items() if x in batches[0]}
    carry = {x: y for x, y in states.items() if any(batch[x].any() for batch in batches)}
    batches = [{name: x for name, x in batch.items() if name not in states} for batch in batches]
    ops = ["+".join(call) for call in calls]
    step = find_step(graph, loss, ops, update_ops=["none"], carry=carry or "none", batched=batches[0].keys())
    others = recorder.recording.others - {name for run in first for name in run.writes}
    if changed := sorted({written(graph, graph.nodes[name]) for name in others} & set(step.variables)):
        emit(
            events.Note(
                f"between steps the script also sets {some(changed)}; the project does not", warning=True
            )
        )
    return FirstSteps(step, recorder.recording.state, batches)


def _period(updates: Sequence[Sequence[_Run]]) -> int:
    """After how many the same calls come again."""
    kinds = [[run.writes for run in each] for each in updates]
    return next(count for count in range(1, len(kinds) + 2) if kinds[count:] == kinds[:-count])


def _batch(runs: Sequence[_Run]) -> dict[str, np.ndarray]:
    """An input that several calls read has a first axis for them."""
    fed = {name: [run.fed[name] for run in runs if name in run.fed] for each in runs for name in each.fed}
    return {name: np.stack(values) if values[1:] else values[0] for name, values in fed.items()}


def _loss(graph: Graph, nodes: Sequence[Node], runs: Sequence[_Run], known: str | None) -> tuple[Graph, str]:
    """An Estimator's own, or else what is minimized."""
    if known and graph.shards == 1 and known in runs[-1].outputs:
        return graph, known
    try:
        last = {node.name for node in graph.needed(runs[-1].writes)}
        first, *others = max(find_turns(graph, nodes), key=lambda turn: bool(turn.writes & last)).objective
    except (Unrecognized, ValueError) as error:
        raise UserError(f"has a step that {error}", graph.path, hint="name its loss with --loss") from None
    if not others:
        return graph, first
    mark = {"_tpu_replicate": "ferry"} if graph.node(first).replicated else {}
    total = make("ferry/loss", "AddN", [first, *others], N=len(others) + 1, T=np.dtype(np.float32), **mark)
    return with_nodes(graph, [total]), f"{total.name}:0"


class _Plain(Planner):
    """It leaves random ops as they are, since the project draws its own numbers."""

    def __init__(self, script: Path, backend: str, seed: int, fall_back: Callable[[str], None]) -> None:
        super().__init__(script, backend, seed, fall_back)
        self._unfed: list[tuple[str, ...]] = []  # the writes of each kind of call that is fed nothing

    def plan(self, signature: Signature, prefers_host: bool) -> Plan:
        request = Request(self.graph, signature.fetches, set(signature.fed))
        writes = tuple(name for name, node in request.nodes.items() if opsets.writes(node.op))
        self._unfed += [writes] if writes and not signature.fed else []
        return super().plan(signature, prefers_host)

    def _new_streams(self, request: Request) -> list[Node]:
        return []

    def _pinned(self, request: Request) -> set[str]:
        return set()

    def resets(self, step: Sequence[_Run]) -> list[tuple[str, ...]]:
        """The call that clears the sums of accumulated gradients. The host may run it, so it is not among the runs."""

        def variables(writes: Collection[str]) -> set[str]:
            return {written(self.graph, self.graph.nodes[name]) for name in writes}

        sums = variables([name for run in step[:-1] for name in run.writes])
        own = {run.writes for run in step}
        found = (each for each in self._unfed if each not in own and variables(each) <= sums)
        return list(found)[:1]


class _Recording(Device):
    def __init__(self, recorder: _Recorder, planner: _Plain, store: Store, seed: int) -> None:
        super().__init__(planner, store, seed, recorder)
        self._recorder, self.plain = recorder, planner
        self.state: dict[str, np.ndarray] = {}
        self.others: set[str] = set()  # the writes of calls that do not train
        self._runs: list[_Run] = []

    def run(self, number: int, inputs: Sequence[np.ndarray], call: int, counters: Sequence[str]) -> Computed:
        part, graph = self.planner.parts[number], self.planner.graph
        writes = tuple(name for name in part.stage.nodes if opsets.writes(graph.nodes[name].op))
        changed = (graph.variables.get(written(graph, graph.nodes[name])) for name in writes)
        moves_weights = any(each and each.trainable and each.shape for each in changed)
        if writes and (any(map(is_gradient, part.stage.nodes)) or (moves_weights and self._runs)):
            self.state |= self._store.read(
                [name for name in part.computation.variables if name not in self.state]
            )
            is_infeed = {
                name: graph.nodes.get(node_name(name)) in graph.of_type(*opsets.INFEEDS)
                for name in part.sources
            }
            fed = {
                name if is_infeed[name] else part.sources[name]: np.array(x)
                for name, x in part.batch(inputs).items()
            }
            self._runs.append(_Run(writes, part.stage.outputs, fed))
            if moves_weights:
                self._recorder.recording = self
                self._recorder.steps.append(self._runs)
                self._runs = []
        elif self._recorder.steps:
            self.others.update(writes)
        return super().run(number, inputs, call, counters)


class _Recorder(Watcher):
    def __init__(self, job: Job, emit: events.Emit, count: int) -> None:
        super().__init__(job, emit)
        self._count = count
        self.steps: list[list[_Run]] = []
        self.recording: _Recording | None = None

    def _device(self, backend: str, host_seed: int, store: Store, seed: int) -> Device:
        return _Recording(self, _Plain(self.name, backend, host_seed, self.fall_back), store, seed)

    def trained(self, session: int, loss: str | None) -> None:
        super().trained(session, loss)
        period = _period(self.steps)
        if period > _MOST_TURNS:
            raise Enough
        if len(self.steps) >= self._count * period and (len(self.steps) > _MOST_TURNS or not self.idle()):
            raise Enough

    def idle(self) -> list[str]:
        """The graph's train ops whose weights the script has not changed yet. Their turn may still come."""
        assert self.recording
        graph = self.recording.plain.graph
        changed = {written(graph, graph.nodes[x]) for step in self.steps for run in step for x in run.writes}
        weights = {name for name, each in graph.variables.items() if each.trainable and each.shape} - changed
        return [x.op for x in find_updates(graph) if x.trains and x.variables & weights] if weights else []
