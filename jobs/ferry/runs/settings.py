"""A run keeps its settings: the flags of a command that resumes it are laid over those in `job.json`."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any, TypeVar

from ferry.runs.folders import JOB_FILE, SavedJob
from ferry_core import events, options
from ferry_core.errors import UserError

T = TypeVar("T")


def build(cls: type[T], given: Mapping[str, Any], resumed: SavedJob | None, emit: events.Emit) -> T:
    """The job of a command with the `given` flags. `resumed` is None for a new run.

    A flag that is given counts, even with its default value. Its declaration says whether a run
    remembers it, and which other stored flags a new value displaces.
    """
    given = options.parse(cls, given)
    kept = _kept(cls, given, resumed) if resumed else {}
    if kept:
        emit(events.Note(f"Kept from the run: {shlex.join(options.to_words(kept))}"))
    return options.build(cls, {**kept, **given})


def note_changes(job: Any, resumed: SavedJob | None, emit: events.Emit) -> None:
    """Name the settings that this command replaces. What the flags left open must be settled in `job`."""
    before, now = _remembered(type(job), resumed) if resumed else {}, options.flatten(job)
    changes = [
        f"--{name} {before[name]} -> {now[name]}"
        for name in before
        if before[name] != now[name] and name not in ("steps", "backend")  # which other lines tell
    ]
    if changes:
        emit(events.Note(f"Changed since the run's last command: {', '.join(changes)}"))


def _kept(cls: type, given: Mapping[str, Any], resumed: SavedJob) -> dict[str, Any]:
    """The stored flags that stay in force, but for those at their defaults."""
    stored, flags = _remembered(cls, resumed), {flag.name: flag for flag in options.declared(cls)}
    changed = [name for name in given if given[name] != stored.get(name, flags[name].default)]
    # `choose_backend` has a line of its own for the stored back end.
    gone = {"backend", *given, *(other for name in changed for other in flags[name].displaces)}
    return {
        name: value for name, value in stored.items() if name not in gone and value != flags[name].default
    }


def _remembered(cls: type, resumed: SavedJob) -> dict[str, Any]:
    names = [flag.name for flag in options.declared(cls) if flag.remembered and flag.name in resumed.flags]
    try:
        return options.parse(cls, {name: resumed.flags[name] for name in names})
    except UserError as error:
        raise UserError(f"the run's {JOB_FILE} is damaged: {error.cause}", hint="correct it there") from None
