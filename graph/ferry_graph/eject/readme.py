"""The project's README: how to run it, what was compared, and what is left to do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ferry_graph.eject import names
from ferry_graph.eject.project import Project, template


def readme(
    project: Project,
    name: str,
    origin: str,
    compared: Sequence[str],
    settings: Mapping[str, np.ndarray],
    shards: int,
) -> str:
    """`compared` are whole sentences, and `settings` what the graph was fed in every step."""
    rows = []
    for own, wanted in project.inputs.items():
        shape = ", ".join("any" if size is None else str(size) for size in project.shapes[own])
        known = ", ".join(
            f"`{names.text(each)}`" for each in (wanted.feature, wanted.name) if each and each != own
        )
        rows.append(f"| `{own}` | {wanted.dtype or 'float32'} | [{shape}] | {known} |")
    notes = []
    if several := [f"`{own}` for {count}" for own, count in project.calls.items() if count > 1]:
        parts = "turns" if len(project.recipes) > 1 else "micro-batches"
        notes.append(f"A further first axis gives the step's {parts} an array each: {', '.join(several)}.")
    if shards > 1:
        notes.append(
            f"The rows are dealt to {shards} shards, as on the TPU, so their number must divide by {shards}."
        )
    if fixed := [
        f"`{names.text(key)}` = {value.tolist()}" for key, value in settings.items() if value.size <= 8
    ]:
        notes.append(f"These are now part of the code, and a batch does not change them: {', '.join(fixed)}.")
    return template(
        "README.md",
        ["records"] if project.reads_records else [],
        name=name,
        origin=names.text(origin),
        inputs="\n".join(rows),
        notes="".join(f"\n{note}\n" for note in notes),
        compared="\n".join(f"- {line}" for line in compared),
        left="\n".join(f"- {line}" for line in left_to_do(project)),
    )


def left_to_do(project: Project) -> Iterator[str]:
    if project.reads_records:
        yield "`--tfrecords` shuffles whole files, so its order is not that of the old pipeline."
    else:
        yield "Write a data pipeline that gives batches as the table above describes them: see `Batches` in `data.py`."
    if project.has_fixed_rows:
        yield "Free the batch size. A state or a constant in `model.py` still has the old run's number of rows."
    if project.racing:
        yield (
            "Check the moving statistics of the batch norms that are applied several times in a step. Here each "
            "application moves them. TensorFlow's updates raced, so they were not compared."
        )
    if project.has_dropout or project.noise:
        yield "Random numbers come from JAX, so a run with dropout or noise follows the old one only on average."
    if project.left_out:
        listed = ", ".join(f"`{names.text(each)}`" for each in project.left_out[:5])
        yield f"Left out are {len(project.left_out)} variables that training does not read, among them {listed}."
    yield "Add evaluation. Only the training step was written; where the model takes `train`, give it `train=False`."
    yield "To train from scratch, set the layers' initializers. They are Flax's defaults."
