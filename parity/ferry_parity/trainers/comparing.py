"""The user's graph as the subject of a parity trace, so that ferry's trainer can be held to it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ferry_convert import open_checkpoint
from ferry_core.errors import JobFailed, UserError, as_given
from ferry_core.traces import Entry
from ferry_core.tracing import Tensors
from ferry_graph import Step, engine
from ferry_graph.analysis.anatomy import Anatomy, Differs
from ferry_graph.analysis.step import as_constants
from ferry_graph.engine.coverage import check_runnable
from ferry_jax.devices import explaining_exhaustion
from ferry_parity.comparison import Result, compare
from ferry_parity.trace import Trace

FREE_STEPS = 3  # after the two that are seen in full


class Disagrees(Differs):
    def __init__(self, result: Result) -> None:
        assert result.first_divergence
        super().__init__(f"first at {result.first_divergence}, where {result.first_divergence.explain()}")
        self.result = result


class GraphTracer:
    """The part of a `Tracer` that is the same for both models. Dropout is off.

    `held` names the variables that the trace will write. `layers` gives, for each scope, its bias.
    """

    backend = "the graph"
    open_checkpoint = staticmethod(open_checkpoint)

    def __init__(
        self, anatomy: Anatomy, held: Sequence[str], layers: Mapping[str, str], means: Mapping[str, str]
    ) -> None:
        graph, step = anatomy.graph, anatomy.step
        check_runnable(graph, step.nodes)
        off = {name: value for each in anatomy.dropouts() for name, value in each.off.items()}
        self._step: Step = replace(step, constants={**step.constants, **as_constants(graph, off)})
        others = sorted(set(step.variables) - set(held))
        self._session = engine.Session(graph, engine.initial_state(graph, others) if others else {})
        outputs = {scope: anatomy.output_of(bias) for scope, bias in layers.items()}
        gradients = {weight: anatomy.gradient_of(weight, mean) for weight, mean in means.items()}
        self._outputs = {scope: tensor for scope, tensor in outputs.items() if tensor}
        self._gradients = {weight: tensor for weight, tensor in gradients.items() if tensor}

    def read(self, names: Sequence[str]) -> Tensors:
        return {name: np.array(self._session.variables[name]) for name in names}

    def write(self, tensors: Tensors) -> None:
        variables = self._step.graph.variables
        self._session.assign({name: np.array(tensors[name], variables[name].dtype) for name in tensors})

    def _fetch(self, tensors: Mapping[str, str], batch: Mapping[str, Any]) -> Tensors:
        feeds = next(filter(None, self._step.feeds(batch)))
        result = self._session.run(list(tensors.values()), feeds, constants=self._step.constants)
        return {name: result[tensor] for name, tensor in tensors.items()}

    def _train(self, batch: Mapping[str, Any], fetches: Mapping[str, str]) -> tuple[float, float, Tensors]:
        """The loss, as the mean over shards; the rate; and the tensors of `fetches`."""
        step = self._step
        result = self._session.train(step, batch, 0, list(fetches.values()))
        rate = result.scalar(step.learning_rate) if step.learning_rate else np.nan
        return float(result[step.loss].mean()), rate, {name: result[fetches[name]] for name in fetches}


def hold_to_graph(
    anatomy: Anatomy,
    about: Mapping[str, str],
    trace_graph: Callable[[], list[Entry]],
    trace_ours: Callable[[], list[Entry]],
) -> Result:
    """One after the other, so that only one model is in memory. Raises `Differs`."""
    with _as_a_difference(), explaining_exhaustion():
        theirs = Trace("your graph", trace_graph(), about=dict(about))
    theirs.about["graph"] = as_given(anatomy.graph.path).rpartition("/")[2]
    with explaining_exhaustion():
        ours = [entry for entry in trace_ours() if entry.key in theirs.entries]
    result = compare(theirs, Trace("ferry's trainer", ours, about=about, complete=True))
    if not result.passed:
        raise Disagrees(result)
    return result


@contextlib.contextmanager
def _as_a_difference() -> Iterator[None]:
    try:
        yield
    except (UserError, JobFailed) as error:
        cause = error.cause if isinstance(error, UserError) else f"fails: {error}"
        raise Differs(f"given what ferry's trainer takes, it {cause}") from None


def check_settings(found: Mapping[str, Any], stock: Mapping[str, float]) -> None:
    """An optimizer's constants."""
    if odd := [
        f"{name} is {found.get(name, 'not a constant')}, not {value}"
        for name, value in stock.items()
        if found.get(name) != value
    ]:
        raise Differs(f"its optimizer's {'; '.join(odd)}")


def by_token(scope: str, output: np.ndarray, rows: int, length: int) -> np.ndarray:
    """A layer's output as [row, token, channel], however the graph lays it out."""
    if output.size != rows * length * output.shape[-1]:
        raise Differs(f"its {scope} gives {list(output.shape)} for {rows} rows of {length} tokens")
    return output.reshape(rows, length, -1)
