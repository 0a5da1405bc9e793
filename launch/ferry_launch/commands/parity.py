from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ferry
from ferry import parity
from ferry.graph.options import RUN_HELP
from ferry.parity.options import GraphSteps, Length, ScriptSteps
from ferry.parity.port import Comparing, load
from ferry_core import options
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.job import Job
from ferry_core.options import REQUIRED, group, option
from ferry_core.swag.job import SwagJob
from ferry_launch.command import command

_JAX_SET = (
    "NAME=VALUE: change one setting on the JAX side only. NAME is layer_norm_epsilon, gelu (erf, tanh), "
    "adam (tf1, bert, optax), dtype, precision, or any training flag."
)


@dataclass(frozen=True)
class Reporting:
    """The report."""

    report: str = option("parity-report", "The folder for parity.json and parity.html.")
    json: bool = option(False, "Print parity.json instead of the summary.")


@dataclass(frozen=True)
class Check:
    """Parity."""

    jax_set: tuple[str, ...] = option((), _JAX_SET)
    reporting: Reporting = group(Reporting)


@dataclass(frozen=True)
class Record:
    """The trace."""

    out: str = option(REQUIRED, "The new trace file.")
    keep_dropout: bool = option(False, "Leave dropout and noise on. Give it for both traces or for neither.")
    jax_set: tuple[str, ...] = option((), _JAX_SET)


@dataclass(frozen=True)
class Compare:
    reference: str = option(
        REQUIRED, "The trace that is trusted, and gives the noise floor.", positional=True
    )
    candidate: str = option(REQUIRED, "The trace to check.", positional=True)
    reporting: Reporting = group(Reporting)


@dataclass(frozen=True)
class SwagSteps:
    length: Length = group(Length)
    job: SwagJob = group(SwagJob)


@dataclass(frozen=True)
class Port:
    run: str = option(REQUIRED, RUN_HELP, positional=True)
    port: str = option(
        REQUIRED,
        "FILE.py:FUNCTION, which returns (model, function) or (model, function, loss_fn, optimizer).",
        positional=True,
    )
    reporting: Reporting = group(Reporting)


@dataclass(frozen=True)
class Given:
    """A command's own options, and the training flags just as the user gave them."""

    own: Any
    flags: Mapping[str, Any] = field(default_factory=dict)


def _training_command(words: str, own: type, job: type, example: str) -> Callable[..., Any]:
    """Register a command that takes the flags of both `own` and `job`."""

    @dataclass(frozen=True)
    class Flags:
        first: Any = group(own)
        second: Any = group(job)

    register = command(words, Flags, example, lambda given: Given(*options.split(own, given)))
    return lambda function: register(_without_verdict()(function))


@contextlib.contextmanager
def _without_verdict() -> Iterator[None]:
    """Status 1 says that the two sides differ, so whatever else goes wrong ends with 2."""
    try:
        yield
    except JobFailed as error:
        raise UserError(f"could not compare: {error}") from None
    except OSError as error:
        if not error.filename:
            raise
        raise UserError(str(error.strerror), error.filename) from None


@_training_command(
    "parity gpt2", Check, Job, "ferry parity gpt2 --model_name=117M --dataset=corpus.txt --sample_ctx=128"
)
def gpt2(given: Given) -> int:
    """Check that TF 1.15 and JAX train GPT-2 alike, on your weights, data and flags.

    Compares every activation, gradient, optimizer slot and weight update, and then the loss curve, each
    against a measured noise floor. Exits with 1 if they differ. Takes the flags of `ferry gpt2 train`, but
    --steps counts the steps to compare (default 4), and no run is changed.
    """
    return _check(parity.check_gpt2, given)


@_training_command(
    "parity record gpt2",
    Record,
    Job,
    "ferry parity record gpt2 --backend=tf1 --out=tf1.trace --dataset=corpus.txt --sample_ctx=128",
)
def record_gpt2(given: Given) -> None:
    """Save one back end's trace of GPT-2, to compare on another machine.

    Takes the flags of `ferry parity gpt2`, and needs --backend.
    """
    _record(parity.record_gpt2, given)


@_training_command(
    "parity swag",
    Check,
    SwagSteps,
    "ferry parity swag --input_data=swag --max_seq_length=64 --train_batch_size=4",
)
def swag(given: Given) -> int:
    """Check that TF 1.15 and JAX train BERT on SWAG alike, on your weights, data and flags.

    Compares what `ferry parity gpt2` does, and exits with 1 if they differ. Takes the flags of `ferry swag run`.
    A run in --output_dir is where the steps start, and is not changed.
    """
    return _check(parity.check_swag, given)


@_training_command(
    "parity record swag",
    Record,
    SwagSteps,
    "ferry parity record swag --backend=tf1 --out=tf1.trace --input_data=swag",
)
def record_swag(given: Given) -> None:
    """Save one back end's trace of BERT on SWAG, to compare on another machine.

    Takes the flags of `ferry parity swag`, and needs --backend.
    """
    _record(parity.record_swag, given)


@_training_command("parity graph", Reporting, GraphSteps, "ferry parity graph old/model_dir --report=report")
def graph(given: Given) -> int:
    """Check that TF 1.15 and JAX run a saved graph alike, and name the first node that differs.

    Both get the same weights, batches and random draws. Each node's output, each variable's update and the loss
    curve are held to a measured noise floor. Exits with 1 if they differ. Takes the step and data flags of
    `ferry graph train`, and changes no run.
    """
    from ferry_launch import console

    with console.showing() as emit:
        result = parity.check_graph(report=given.own.report, on_event=emit, **given.flags)
    return _show(result, given.own)


@_training_command(
    "parity run", Reporting, ScriptSteps, "ferry parity run --steps=20 run_classifier.py --do_train ..."
)
def run(given: Given) -> int:
    """Check that a script computes under `ferry run` what it does on TF 1.15.

    Each of its calls runs both ways from the same variables, up to the first --steps that train, and the script ends
    there. Exits with 1 if they differ, and with 2 if they could not be compared. No checkpoint is changed.
    """
    from ferry.parity.script import check_script
    from ferry_launch import console

    with console.showing() as emit:
        result = check_script(options.build(ScriptSteps, given.flags), Path(given.own.report), emit)
    return _show(result, given.own)


@_training_command(
    "parity port", Port, Comparing, "ferry parity port old/run my_port.py:build --report=report"
)
def port(given: Given) -> int:
    """Check your own JAX port against a saved graph, and name the first layer that differs.

    Maps the checkpoint's variables to the port's parameters, and writes that map to weights.json in the report.
    Activations are matched by value and held to a measured noise floor; with a loss and an optimizer, so are
    gradients and updates. Exits with 1 if they differ. Runs the file that you name, and changes no run.
    """
    from ferry_launch import console

    own = given.own
    options.build(Comparing, given.flags)
    with contextlib.redirect_stdout(sys.stderr), console.showing() as emit:  # a port may print
        built = load(own.port)
        result = ferry.check_port(own.run, **built, report=own.reporting.report, on_event=emit, **given.flags)
    return _show(result, own.reporting)


@command("parity compare", Compare, example="ferry parity compare tf1.trace tpu.trace --report=report")
@_without_verdict()
def compare(given: Compare) -> int:
    """Compare two traces. Needs neither TensorFlow nor the model.

    Exits with 1 if they differ.
    """
    result = parity.compare_traces(given.reference, given.candidate, report=given.reporting.report)
    return _show(result, given.reporting)


def _check(check: Callable[..., parity.Result], given: Given) -> int:
    from ferry_launch import console

    with console.showing() as emit:
        result = check(
            report=given.own.reporting.report, jax_set=given.own.jax_set, on_event=emit, **given.flags
        )
    return _show(result, given.own.reporting)


def _record(record: Callable[..., parity.Trace], given: Given) -> None:
    from ferry_launch import console

    with console.showing() as emit:
        trace = record(**vars(given.own), on_event=emit, **given.flags)
    print(f"wrote {len(trace.entries):,} tensors of {trace.label} to {given.own.out}")


def _show(result: parity.Result, reporting: Reporting) -> int:
    from ferry_parity.report import JSON_FILE, PAGE_FILE

    folder = Path(reporting.report)
    if reporting.json:
        print((folder / JSON_FILE).read_text("utf-8"), end="")
    else:
        print(f"{result.summary()}\nReport: {folder / PAGE_FILE}")
    return 0 if result.passed else 1
