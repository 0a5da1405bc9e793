"""Gradients, slots and updates. Each step starts from the graph's own state, which is loaded into the port."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_core.errors import UserError
from ferry_core.traces import ROUNDING, Entry, Key, distance
from ferry_graph import Step, engine
from ferry_graph.analysis.anatomy import Anatomy
from ferry_graph.analysis.model import find_model, given
from ferry_graph.analysis.model.layers import BatchNorm, layer_of
from ferry_graph.analysis.model.lifting import Lifter
from ferry_graph.analysis.model.recipe import steps_of
from ferry_graph.analysis.model.terms import walk
from ferry_parity import comparison
from ferry_parity.comparison import DIFFERS, Row, status_of
from ferry_parity.floors import agrees, running_sum
from ferry_parity.port.candidate import Arrays, Batch, Candidate, filled, named, place
from ferry_parity.port.matching import rms
from ferry_parity.port.reference import Reference, narrowed, nudged
from ferry_parity.port.result import Divergence
from ferry_parity.port.tape import Flow
from ferry_parity.port.weightmap import Source, Sources
from ferry_parity.trace import Trace

# For each field of an Optax state, what TensorFlow's optimizers, Keras's and BERT's call that slot.
_FIELDS = {
    "mu": ("Adam", "AdamW", "Nadam", "adam_m", "m", "RMSProp/mg"),
    "nu": ("Adam_1", "AdamW_1", "Nadam_1", "adam_v", "v", "RMSProp", "rms"),
    "trace": ("Momentum", "momentum", "RMSProp_1"),
    "sum_of_squares": ("Adagrad", "accumulator"),
    "e_g": ("Adadelta", "accum_grad"),
    "e_x": ("Adadelta_1", "accum_var"),
}


def kind_of(field: str, kinds: Collection[str]) -> str | None:
    return next((kind for kind in _FIELDS.get(field, ()) if kind in kinds), None)


def adam_count(step: Step, state: Mapping[str, Any], default: int) -> int:
    """It starts anew if its power of beta was not saved."""
    beta = next((each.settings["beta2"] for each in step.optimizers if "beta2" in each.settings), None)
    powers = [float(state[name]) for name in state if re.search(r"beta2_power(_\d+)?$", name)]
    return steps_of(powers[0], beta, default) if beta and beta < 1 and powers else default


def visit_fields(state: Any, change: Callable[[str, Any, Any], Any]) -> Any:
    """An Optax state in which each field is `change(its name, its value, its named tuple)`, innermost first."""

    def is_record(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields")

    def changed(node: Any) -> Any:
        if not is_record(node):
            return node
        fields = ((name, visit_fields(getattr(node, name), change)) for name in node._fields)
        return type(node)(*(change(name, value, node) for name, value in fields))

    return jax.tree.map(changed, state, is_leaf=is_record)


def with_counts(state: Any, adam: int, number: int) -> Any:
    """A schedule counts the run's steps."""

    def counted(name: str, value: Any, record: Any) -> Any:
        is_count = name == "count" and hasattr(value, "dtype")
        return jnp.asarray(adam if hasattr(record, "nu") else number, value.dtype) if is_count else value

    return visit_fields(state, counted)


_HUGE = 1e8  # the size of a gradient that any clipping cuts down
_ROW_NORM = (
    "The graph's global norm takes an embedding's gradient before duplicate rows are summed, and Optax's after. "
    "On steps that are clipped, the two differ a little."
)
_BESSEL = "The port's moving variances lack the graph's factor of n / (n - 1). Training does not read them."

Tensors = Iterator[tuple[str, str, np.ndarray]]  # each with its kind and its name


def slot_arrays(
    reference: Reference, candidate: Candidate, sources: Sources, state: Arrays
) -> dict[str, dict[str, np.ndarray]]:
    """Each kind of slot in the port's layout. It is zero for a parameter that has none."""
    found: dict[str, dict[str, np.ndarray]] = {}
    trained = set(candidate.model.trained)
    for kind, held in reference.slots.items():
        values = {weight: state[name] for weight, name in held.items() if name in state}
        parts = {
            name: candidate.load(name, source, values, offsets=False)
            if (source := sources.get(name)) and values.keys() >= set(source.variables)
            else np.zeros_like(candidate.load(name, None, {}))
            for name in candidate.shapes
            if values and candidate.array_of(name) in trained
        }
        found |= {kind: candidate.joined(parts)} if parts else {}
    return found


class Training:
    def __init__(self, reference: Reference, candidate: Candidate, sources: Sources, optimizer: Any) -> None:
        self._reference, self._candidate, self._sources = reference, candidate, sources
        self._optimizer, model, graph = optimizer, candidate.model, reference.graph
        # Gradients come last layer first, since an error spreads backwards.
        self._compared: dict[str, Source] = {
            name: source
            for name, source in reversed(sources.items())
            if source
            and candidate.array_of(name) in model.trained
            and all(graph.variables[each].trainable for each in source.variables)
        }
        self._names = dict(zip(named(model.parameters({})), model.trained, strict=True))
        self.compares_updates = (
            optimizer is not None and reference.shards == 1 and len(reference.step.calls) == 1
        )
        self.notes: list[str] = []
        self._session = engine.Session(graph, {})
        # The 1 that `tf.gradients` starts from, and the number of the step in which it is made huge.
        seeds = [x.name for x in reference.step.nodes if x.op == "Const" and x.name.endswith("/grad_ys_0")]
        self._seed, self._magnified = f"{seeds[0]}:0" if len(seeds) == 1 else None, 0
        loss = reference.step.loss
        self._our_gradients = jax.jit(
            jax.grad(
                lambda weights, feeds, scale: scale * reference.run([loss], weights, feeds, True)[0].sum()
            )
        )
        self._their_gradients = jax.jit(
            jax.grad(
                lambda arrays, batch, scale: (
                    scale * candidate.result(candidate.functions[-1], arrays, batch).sum()
                )
            )
        )

    @property
    def subject(self) -> str:
        return "gradients and updates" if self.compares_updates else "gradients"

    def opt_state(self, state: Arrays, number: int) -> Any:
        reference, candidate = self._reference, self._candidate
        held = slot_arrays(reference, candidate, self._sources, state)

        def fill(field: str, value: Any, _: Any) -> Any:
            kind = kind_of(field, held)
            return filled(value, {x: held[kind][y] for x, y in self._names.items()}) if kind else value

        fresh = self._optimizer.init(candidate.model.parameters(candidate.arrays(self._sources, state)))
        counted = with_counts(fresh, adam_count(reference.step, state, number), number)
        return visit_fields(counted, fill)

    def rows(self, batches: Sequence[Arrays], first: int, port: Flow) -> list[Row]:
        reference, state = self._reference, dict(self._reference.state)
        found: list[Row] = []
        for label, batch in enumerate(batches, 1):
            found += self._step_rows(label, state, batch, first + label - 1, 1.0)
            if any(row.status == DIFFERS for row in found):
                break
            state |= {name: np.array(value) for name, value in self._session.variables.items()}
        updates = [row for row in found if row.kind == "update"]
        if updates and not any(row.size for row in updates):
            self.compares_updates = False
            self.notes.append(
                "The graph's rate is 0, so no weight moves. To check updates, give --learning_rate."
            )
        if self.compares_updates and self._seed and not any(row.status == DIFFERS for row in found):
            self._magnified = len(batches) + 1
            largest = max(row.size for row in found if row.kind == "gradient" and row.step == 1)
            if (
                true_norm := Anatomy(reference.step).with_true_norm()
            ).nodes.keys() != reference.graph.nodes.keys():
                self._session = engine.Session(true_norm, {})
                self.notes.append(_ROW_NORM)
            scale = 2.0 ** round(math.log2(_HUGE / largest)) if largest else 1.0
            rows = self._step_rows(self._magnified, reference.state, batches[0], first, scale)
            found += [row for row in rows if row.kind != "gradient"]
        return [self._placed(row, port) if row.status == DIFFERS else row for row in found]

    def _step_rows(
        self, label: int, state: Arrays, batch: Arrays, number: int, scale: float
    ) -> Sequence[Row]:
        """On both sides the gradients are `scale` times the loss's."""
        feeds = self._reference.feeds(batch)

        def entries(tensors: Tensors) -> dict[Key, Entry]:
            keyed = ((Key("pinned", label, kind, name), tensor) for kind, name, tensor in tensors)
            return {key: Entry.of(key, tensor) for key, tensor in keyed}

        twins = entries(self._ours(nudged(state), batch, number, scale))
        theirs = entries(self._theirs(state, self._reference.named(feeds), number, scale))
        # A floor also follows from the size of the batch, and from that of the weights.
        known = entries(("input", name, value) for name, value in feeds.items())
        for name, weight in self._laid_out(state):
            known[Key("start", 0, "weight", name)] = Entry.of(Key("start", 0, "weight", name), weight)
        ours = entries(self._ours(state, batch, number, scale))
        noisy = [replace(entry, noise=distance(entry, twins[key])) for key, entry in ours.items()]
        return comparison.compare(Trace("", [*known.values(), *noisy]), Trace("", theirs.values())).rows

    def averages(self, batch: Arrays, number: int) -> list[Row]:
        """How far one step moves each batch norm's statistics, if the port's function moves any."""
        reference, candidate = self._reference, self._candidate
        if (
            not any(name not in candidate.model.trained for name in candidate.model.arrays)
            or not reference.step.optimizers
        ):
            return []
        feeds, state = reference.feeds(batch), reference.state
        lift = Lifter(
            reference.graph, given(reference.step.constants), {name: x.shape for name, x in feeds.items()}
        )
        applied = walk(find_model(lift, [reference.step.loss], reference.step.nodes).results)
        norms = [
            (layer, term) for term in applied if (layer := layer_of(term, BatchNorm)) and not layer.frozen
        ]
        if not norms:
            return []
        arrays = candidate.arrays(self._sources, state)
        with jax.default_matmul_precision("float32"):
            run = jax.jit(lambda own, fed: candidate.model.changed(candidate.functions[-1], own, Batch(fed)))
            after = run(arrays, reference.named(feeds))
        moved = {
            name: source
            for name, source in self._sources.items()
            if source and candidate.array_of(name) in after
        }
        moved = {
            x: source
            for x, source in moved.items()
            if not np.array_equal(candidate.part(after, x), candidate.part(arrays, x))
        }
        if not moved:
            return []
        results = []
        for start in (state, nudged(state)):
            self._session.assign({name: start[name] for name in reference.step.variables})
            self._session.train(reference.step, feeds, number).scalar(reference.step.loss)
            results.append(
                {**start, **self._session.read(x for x in reference.weights if x in self._session.variables)}
            )
        rows = []
        for layer, term in norms:
            for variable in (layer.mean.variable, layer.var.variable):
                for name in (
                    x for x, source in self._sources.items() if source and source.variables == [variable]
                ):
                    new, twin, old = (np.ravel(each[variable]) for each in (*results, state))
                    rows.append(
                        self._average_row(
                            name,
                            layer,
                            math.prod(term.shape[:-1]),
                            old,
                            new,
                            twin,
                            candidate.part(after, name).ravel(),
                        )
                    )
        return rows

    def _average_row(
        self, name: str, layer: BatchNorm, count: int, old: Any, new: Any, twin: Any, found: Any
    ) -> Row:
        """Flax averages the biased variance, and a fused batch norm the unbiased one. Either passes, with a note."""
        variable = self._sources[name].variables[0]  # type: ignore[union-attr]
        floor = max(rms(twin - new), ROUNDING * running_sum(count) * max(rms(new), rms(old)))
        error, kept = rms(found - new), layer.momentum * old
        if variable == layer.var.variable and layer.bessel and not agrees(error, floor):
            error = rms(found - kept - (new - kept) * (1 - 1 / count) ** layer.bessel)
            self.notes += [_BESSEL] if agrees(error, floor) and _BESSEL not in self.notes else []
        row = Row(
            "pinned",
            1,
            "update",
            variable,
            new.shape,
            rms(new - old),
            error,
            floor,
            status_of(error, floor),
            "",
        )
        if row.status != DIFFERS:
            return row
        theirs = 1 - (1 - layer.momentum) * rms(found - old) / max(row.size, floor)
        trap = f"The momentum is {layer.momentum:g} in the graph and about {theirs:.3g} in the port."
        return Divergence(
            **dataclasses.asdict(row), scope=variable.rpartition("/")[0], module=name, traps=(trap,)
        )

    def _laid_out(self, values: Arrays) -> Iterator[tuple[str, np.ndarray]]:
        for name, source in self._compared.items():
            if all(variable in values for variable in source.variables):
                yield (
                    source.name(self._reference.shapes),
                    source.make(values, self._candidate.shapes[name], False),
                )

    def _ours(self, state: Arrays, batch: Arrays, number: int, scale: float) -> Tensors:
        reference = self._reference
        weights = {name: state[name] for name in reference.weights}
        feeds = {name: narrowed(value) for name, value in reference.feeds(batch).items()}
        try:
            gradients = self._our_gradients(weights, feeds, scale)
        except (ValueError, NotImplementedError) as error:  # as for a loop whose length nothing bounds
            cause = f"has a loss that JAX cannot differentiate: {str(error).splitlines()[0]}"
            raise UserError(cause, reference.graph.path, hint="leave out loss_fn and optimizer") from error
        yield from (("gradient", *each) for each in self._laid_out(gradients))
        del gradients
        if not self.compares_updates:
            return
        self._session.assign({name: state[name] for name in reference.step.variables})
        seeded = {**batch, self._seed: np.float32(scale)} if self._seed else batch
        self._session.train(reference.step, seeded, number).scalar(reference.step.loss)
        after = self._session.variables
        for kind, held in reference.slots.items():
            values = {weight: after[name] for weight, name in held.items() if name in after}
            yield from (("slot", f"{name}/{kind}", x) for name, x in self._laid_out(values))
        changes = {name: np.asarray(after.get(name, value)) - value for name, value in weights.items()}
        yield from (("update", *each) for each in self._laid_out(changes))

    def _theirs(self, state: Arrays, batch: Arrays, number: int, scale: float) -> Tensors:
        candidate, shapes = self._candidate, self._reference.shapes
        arrays = candidate.arrays(self._sources, state)

        def parts(kind: str, values: Mapping[str, Any], suffix: str = "") -> Tensors:
            for name, source in self._compared.items():
                if candidate.array_of(name) in values:
                    yield kind, source.name(shapes) + suffix, candidate.part(values, name)

        def by_name(tree: Any) -> dict[str, Any]:
            return {self._names[name]: x for name, x in named(tree).items() if name in self._names}

        with jax.default_matmul_precision("float32"):
            gradients = self._their_gradients(arrays, batch, scale)
        yield from parts("gradient", gradients)
        if not self.compares_updates:
            return
        given = (
            candidate.model.parameters(gradients),
            self.opt_state(state, number),
            candidate.model.parameters(arrays),
        )
        updates, after = jax.jit(self._optimizer.update)(*given)
        fields: list[tuple[str, Any]] = []
        visit_fields(after, lambda field, value, _: fields.append((field, value)))
        for field, value in fields:
            if kind := kind_of(field, self._reference.slots):
                held = self._reference.slots[kind]
                names = {
                    x.name(shapes) + f"/{kind}"
                    for x in self._compared.values()
                    if held.keys() >= {*x.variables}
                }
                yield from (each for each in parts("slot", by_name(value), f"/{kind}") if each[1] in names)
        yield from parts(
            "update", {x: (arrays[x] + np.asarray(y)) - arrays[x] for x, y in by_name(updates).items()}
        )

    def _placed(self, row: Row, port: Flow) -> Row:
        weight = row.name.rpartition("/")[0] if row.kind == "slot" else row.name
        name = next(
            x for x, source in self._compared.items() if source.name(self._reference.shapes) == weight
        )
        where = {**(place(port, port.uses[name].at) if name in port.uses else {}), "module": name}
        scope = self._compared[name].variables[0].rpartition("/")[0]
        return Divergence(**dataclasses.asdict(row), scope=scope, **where, traps=tuple(self._traps(row)))

    def _traps(self, row: Row) -> Iterator[str]:
        step = self._reference.step
        if row.kind == "gradient":
            yield "The losses agree, so look for a stop_gradient or a custom gradient after this layer."
            return
        if row.step == self._magnified:
            limits = [f"clips by a global norm of {limit:g}" for _, limit in Anatomy(step).clips() if limit]
            found = limits[0] if limits else "does not clip by a global norm"
            yield f"They agree until the gradients are made huge, so they clip differently. The graph {found}."
            return
        for each in step.optimizers:
            settings = ", ".join(f"{name} {value}" for name, value in each.settings.items())
            yield f"The graph's optimizer is {each.name}" + (f", with {settings}." if settings else ".")
            if row.kind == "update" and each.name == "Adam":
                yield "TensorFlow adds Adam's epsilon before the bias correction, and optax.adam after it."
            elif row.kind == "update" and each.name.endswith(" Adam"):
                yield "BERT's Adam has no bias correction, and does not decay biases and norms."
        if row.kind == "slot" and any("clip_by_global_norm" in node.name for node in step.nodes):
            yield "It clips by a global norm, to which an embedding adds its rows before duplicates are summed."
