"""Tiny models on both back ends, compiled once, for tests that record many traces."""

import copy

from ferry.parity import gpt2, swag
from ferry_core import events
from ferry_core.gpt2 import tracing as gpt2_tracing
from ferry_core.swag import tracing as swag_tracing
from ferry_parity.trace import Trace
from support.gpt2 import DATASET, MODEL
from support.swag import TRAINING

GPT2_FLAGS = {
    "model_name": MODEL,
    "dataset": DATASET,
    "restore_from": "fresh",
    "batch_size": 4,
    "max_cores": 2,
    "learning_rate": 1e-3,
    "learning_rate_cos": True,
    "learning_rate_warmup": 8,
    "steps": 3,
}
SWAG_FLAGS = {**TRAINING, "shuffle": True, "dropout": 0.1, "shards": 2, "steps": 3}


class Gpt2:
    """A tracer for one job. Weights and data may change from trace to trace."""

    def __init__(self, backend, numerics=None, **flags):
        self.backend, self.flags = backend, GPT2_FLAGS | flags
        plan, _ = gpt2.prepare(self.flags, events.ignore)
        self.tracer = backend.create("gpt2.tracing:Tracer", plan.job, plan.hparams, *filter(None, [numerics]))

    def trace(self, tracer=None, **flags):
        plan, steps = gpt2.prepare(self.flags | flags, events.ignore)
        return _trace(self.backend, gpt2_tracing.record, (plan, steps), tracer or self.tracer)


class Swag:
    def __init__(self, backend, numerics=None, **flags):
        self.backend, self.flags = backend, SWAG_FLAGS | flags
        plan, _, batches = swag.prepare(self.flags, events.ignore)
        full = copy.deepcopy(batches[0])
        full.input_mask[:] = 1  # so that the compiled shape holds any seed's batches
        self.tracer = backend.create("swag.tracing:Tracer", plan, [full], *filter(None, [numerics]))

    def trace(self, tracer=None, **flags):
        prepared = swag.prepare(self.flags | flags, events.ignore)
        return _trace(self.backend, swag_tracing.record, prepared, tracer or self.tracer)


def _trace(backend, record, prepared, tracer):
    entries = backend.call(record, *prepared, backend.name == "tf1", backend.emitter, tracer)
    return Trace(backend.name, entries, complete=True)


class Altered:
    """`original`, with some attributes replaced."""

    def __init__(self, original, **replaced):
        vars(self).update(replaced, original=original)

    def __getattr__(self, name):
        return getattr(self.original, name)


def grafted(port, planted, part):
    """The port's tracer with one part of another's, so that only that part is compiled again."""
    tracer = copy.copy(port.tracer)
    setattr(tracer, part, getattr(planted.tracer, part))
    return tracer


def where(result):
    """The first divergence, as the user reads it."""
    assert not result.passed, result.summary()
    return str(result.first_divergence)
