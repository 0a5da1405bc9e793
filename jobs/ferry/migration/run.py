"""The whole job: hold ferry's trainer to the run's graph, write the new run, check parity, say how to go on."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import shlex
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ferry import parity as checks
from ferry.backends import tf1_runtime
from ferry.backends.cache import cache_folder
from ferry.migration import as_graph, gpt2, steps, swag
from ferry.migration import old as old_runs
from ferry.migration.old import NewRun, OldRun
from ferry_core import accelerators, events, files, options
from ferry_core.accelerators import Accelerator
from ferry_core.errors import JobFailed, UserError, as_given, some
from ferry_graph.analysis.anatomy import Anatomy, Differs
from ferry_jax import devices
from ferry_parity import report as reports
from ferry_parity.trainers.comparing import Disagrees

AnyPath = str | os.PathLike[str]

DESTINATIONS = ("auto", "trainer", "graph")
REPORT_FOLDER = "parity"
TRAINER_REPORT = f"{REPORT_FOLDER}/trainer"  # ferry's trainer, held to the run's graph
_TRAIN = {"gpt2": ("gpt2", "train"), "swag": ("swag", "run"), "graph": ("graph", "train")}
_MODELS = {"gpt2": "GPT-2", "swag": "SWAG"}

SCRIPT_FILE = "continue.sh"
_IN_THE_RUN = ("run_name", "restore_from", "output_dir", "model_name", "init_checkpoint", "out")
_DATA = ("dataset", "val_dataset", "batches", "input_data", "data")

_SCRIPT = """\
#!/bin/sh
# Continues this run, from any folder. Flags that it is given win over those below.
PATH={scripts}:$PATH
run=$(dirname -- "$0")
case $run in /* | ./*) ;; *) run=./$run ;; esac
from={here}  # where the data's relative paths begin, if that folder is still there
if [ . -ef "$from" ] || [ ! -d "$from" ]; then from=; fi
{unless_batches}exec ferry {words} "$@"
"""
_UNLESS_BATCHES = 'case " $*" in *" --batches"*) ;; *) set -- {} "$@" ;; esac\n'


@dataclasses.dataclass(frozen=True)
class Migration:
    kind: str  # gpt2 or swag for ferry's trainers, or graph
    source: str  # the checkpoint that was read
    out: str
    step: int
    heads: int | None  # None for a model other than GPT-2 and BERT
    heads_from: str | None
    lost: tuple[str, ...]  # what could not be carried over
    dropped: tuple[str, ...]  # old flags that `command` lacks
    command: str  # for a shell: it continues the run on JAX
    parity: str  # passed, failed or not run
    parity_summary: str
    parity_commands: tuple[str, ...] = ()  # if it did not run, these run it
    report: str | None = None
    graph: str | None = None  # the run's own, if it was read
    difference: str | None = None  # where that is not ferry's trainer


def migrate(
    old_run: AnyPath,
    *,
    out: AnyPath,
    script: AnyPath | None = None,
    accelerator_type: str | None = None,
    to: str = "auto",
    parity: bool = True,
    on_event: events.Emit = events.ignore,
    **flags: Any,
) -> Migration:
    """Make `out`, a JAX run that goes on from `old_run`, which is only read. `flags` override the script's.

    It goes `to` ferry's "trainer" or stays a "graph"; by default the first, unless its graph computes something else.
    """
    if to not in DESTINATIONS:
        raise UserError(f"--to is one of {', '.join(DESTINATIONS)}, not {to!r}")
    target = accelerators.parse(accelerator_type) if accelerator_type else None
    folder = _check_out(out, old_run)
    name = old_runs.from_here(folder)
    old = old_runs.read(os.fspath(old_run), None if script is None else Path(script), flags, to, on_event)
    if (old.checkpoint.path.parent / "counter").exists() or old.checkpoint.format == "tf1":
        _check_outside(folder, old.checkpoint.path.parent)  # the run was named by one of its files
    chosen = steps.choose(old, on_event) if old.graph else None
    if old.graph and not chosen:
        if to == "graph":
            raise UserError("has no op that trains", old.graph.path)
        on_event(
            events.Note(f"{as_given(old.graph.path)} has no op that trains, so it is not used", warning=True)
        )
        old = dataclasses.replace(old, graph=None)
    with files.replacing(folder) as scratch:
        new, difference = _move(old, chosen, to == "graph", scratch, name, target, on_event)
        words = (*_TRAIN[new.kind], *new.operands)
        (scratch / SCRIPT_FILE).write_bytes(os.fsencode(_continuing_script(words, new.flags, name)))
    if target and target.workers > 1:
        text = (
            f"a {target.name}'s hosts share no disk: copy {name} to a bucket, and name it so in the command"
        )
        alone = f"`ferry graph train` uses one host, and a {target.name} has {target.workers}"
        on_event(events.Note(alone if new.kind == "graph" else text, warning=True))
    checked = _parity(new, f"{name}/{REPORT_FOLDER}", parity, on_event)
    before, after = _about_the_graph(old, new, difference, name, to), _about_parity(new, checked["parity"])
    checked["parity_summary"] = f"{before}\n\n{checked['parity_summary']}{after}"
    return Migration(
        kind=new.kind,
        source=as_given(old.checkpoint.path),
        out=name,
        step=new.step,
        heads=new.heads,
        heads_from=new.heads_from,
        lost=new.lost,
        dropped=new.dropped,
        command=_command_line(words, new.flags),
        graph=as_given(old.graph.path) if old.graph else None,
        difference=str(difference) if difference else None,
        **checked,
    )


def _move(
    old: OldRun,
    chosen: steps.Chosen | None,
    as_it_is: bool,
    folder: Path,
    name: str,
    target: Accelerator | None,
    emit: events.Emit,
) -> tuple[NewRun, Differs | None]:
    difference = None
    if old.kind != "graph" and not (chosen and as_it_is):
        folder.mkdir()
        if chosen:  # the graph will be compared with ferry's trainer
            devices.keep_compilations(cache_folder("jax"))
        try:
            with _notes_unless_it_differs(emit) if chosen else contextlib.nullcontext(emit) as held:
                anatomy = Anatomy(chosen.step) if chosen else None
                new = (gpt2 if old.kind == "gpt2" else swag).migrate(old, anatomy, folder, name, target, held)
        except Differs as error:
            difference = error
            files.remove(folder)
        else:
            if new.agreement:
                reports.write(folder / TRAINER_REPORT, new.agreement, None)
            return new, None
    assert chosen
    folder.mkdir()
    if isinstance(difference, Disagrees):
        reports.write(folder / TRAINER_REPORT, difference.result, None)
    return as_graph.migrate(old, chosen, folder, name, target, emit), difference


@contextlib.contextmanager
def _notes_unless_it_differs(emit: events.Emit) -> Iterator[events.Emit]:
    """What is assumed for ferry's trainer does not concern a run that stays a graph."""
    notes: list[events.Event] = []
    try:
        yield lambda event: notes.append(event) if isinstance(event, events.Note) else emit(event)
    except Differs:
        notes.clear()
        raise
    finally:
        for note in notes:
            emit(note)


def _about_the_graph(old: OldRun, new: NewRun, difference: Differs | None, name: str, to: str) -> str:
    if old.graph is None:
        why = "The run's graph was not read" if to == "trainer" else "The run has no training graph"
        return f"{why}, so ferry cannot see changes to your code."
    graph, report = (
        f"Your graph, {as_given(old.graph.path)},",
        f"\nReport: {name}/{TRAINER_REPORT}/{reports.PAGE_FILE}",
    )
    if new.agreement:
        what = f"{len(new.agreement.judged):,} tensors, from activations to weight updates"
        agree = f"{graph} and ferry's {_MODELS[old.kind]} trainer agree on all {what}."
        return f"{agree}\n{new.agreement.detail()}{report}"
    if difference:
        differs = f"{graph} differs from ferry's {_MODELS[old.kind]} trainer: {difference}."
        differs += report if isinstance(difference, Disagrees) else ""
        return f"{differs}\nSo the run goes on as that graph."
    why = "as --to=graph asks" if to == "graph" else "since ferry has no trainer of its own for this model"
    return f"{graph} goes on as it is, {why}."


def _about_parity(new: NewRun, verdict: str) -> str:
    if verdict != "passed":
        return ""
    if new.kind == "graph":
        return "\nThat compared your own graph, on TF 1.15 and on JAX."
    unseen = "" if new.agreement else " It cannot see changes to your code."
    return f"\nThat compared ferry's two models of {_MODELS[new.kind]}, TF1's and JAX's, on this run's weights.{unseen}"


def _check_out(out: AnyPath, old_run: AnyPath) -> Path:
    if "://" in os.fspath(out):
        raise UserError("is not on this machine", out, hint="migrate to a local folder, then copy it")
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder == Path.cwd()):
        raise UserError("already exists", out, hint="name a new folder")
    files.check_writable(folder.parent)
    _check_outside(folder, Path(old_run).expanduser())
    return folder


def _check_outside(folder: Path, old: Path) -> None:
    if folder.is_relative_to(old.resolve()):
        raise UserError(f"lies in {old}, which is never changed", folder, hint="name a folder outside it")


def _parity(new: NewRun, report: str, is_wanted: bool, emit: events.Emit) -> dict[str, Any]:
    """The fields of `Migration` that tell of it."""
    here = (_command_line(("parity", new.kind, *new.operands), {**new.parity_flags, "report": report}),)
    if new.left_behind:
        text = (
            f"ferry's {_MODELS[new.kind]} model lacks {some(new.left_behind)}, so the new run is not the model that "
            "was trained. With its .meta file beside the checkpoint, the run would go on as a graph"
        )
        if is_wanted:
            return {"parity": "failed", "parity_summary": f"FAILED: {text}."}
        emit(events.Note(text, warning=True))
        return _not_run("it was turned off", ())
    if not tf1_runtime.is_supported():
        return _not_run(
            "TensorFlow 1.15 has no build for this machine",
            here if new.kind == "graph" else _on_two_machines(new, report),
        )
    if new.parity_lacks or not is_wanted:
        return _not_run(new.parity_lacks or "it was turned off", here)
    try:
        result = getattr(checks, f"check_{new.kind}")(
            *new.operands, report=report, on_event=emit, **new.parity_flags
        )
    except (JobFailed, UserError) as error:  # the new run is whole, and its command should not be lost
        return {
            "parity": "failed",
            "parity_summary": f"Parity did not finish: {error}.",
            "parity_commands": here,
        }
    return {
        "parity": "passed" if result.passed else "failed",
        "parity_summary": result.summary(),
        "report": report,
    }


def _not_run(why: str, commands: tuple[str, ...]) -> dict[str, Any]:
    return {"parity": "not run", "parity_summary": f"Parity did not run: {why}.", "parity_commands": commands}


def _on_two_machines(new: NewRun, report: str) -> tuple[str, ...]:
    def record(backend: str) -> str:
        flags = {"backend": backend, "out": f"{backend}.trace", **new.parity_flags}
        return _command_line(("parity", "record", new.kind), flags)

    compare = _command_line(("parity", "compare", "tf1.trace", "jax.trace"), {"report": report})
    return f"{record('tf1')}  # on an x86 machine, with a copy of the run", record("jax"), compare


def _command_line(words: Sequence[str], flags: Mapping[str, Any]) -> str:
    return shlex.join(["ferry", *words, *options.to_words(flags)])


def _continuing_script(words: Sequence[str], flags: Mapping[str, Any], run: str) -> str:
    """`run` is what the words and the flags call the script's own folder."""

    def path(text: str) -> str:
        if text == run or text.startswith(f"{run}/"):
            return '"$run"' + (shlex.quote(text[len(run) :]) if text != run else "")
        is_here = not os.path.isabs(text) and (os.path.exists(text) or glob.glob(text, recursive=True))
        return f'"$from"{shlex.quote(text)}' if is_here else shlex.quote(text)

    def word(name: str, value: Any) -> str:
        if name == "data":
            moves = (move.partition("=") for move in value)
            return "--data=" + ",".join(f"{shlex.quote(old)}={path(new)}" for old, _, new in moves)
        if name in (*_IN_THE_RUN, *_DATA):
            return f"--{name}=" + ",".join(map(path, value.split(",") if name in _DATA else [value]))
        return shlex.join(options.to_words({name: value}))

    # A file of batches takes the dataset's place, and says itself where the run ends.
    of_dataset = [
        "dataset",
        "steps",
        "sample_ctx",
        *(() if "val_dataset" in flags else ("val_every", "keep_best")),
    ]
    spelt = {name: word(name, value) for name, value in flags.items() if value is not None}
    held_back = [spelt.pop(name) for name in of_dataset if name in spelt and "batches" not in flags]
    return _SCRIPT.format(
        scripts=shlex.quote(sysconfig.get_path("scripts")),
        here=shlex.quote(os.path.join(Path.cwd(), "")),
        unless_batches=_UNLESS_BATCHES.format(" ".join(held_back)) if held_back else "",
        words=" ".join([*words[:2], *map(path, words[2:]), *spelt.values()]),
    )
