"""The report as one page that needs no other file. All text from a trace passes through `escape`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from string import Template

from ferry_parity import charts
from ferry_parity.comparison import CURVE, Result, Row, Stage, times
from ferry_parity.floors import MARGIN, agrees

_PANELS = {
    ("activation", "logits"): ("Forward pass", "activations and logits, by layer"),
    ("fetch",): ("Fetched values", "in the order of the call"),
    ("gradient",): ("Backward pass", "gradients, last layer first"),
    ("slot",): ("Optimizer state", "each kind of slot, by layer"),
    ("update",): ("Weight updates", "change of each weight, by layer"),
}
_WHOLE = {"pinned": "pinned step", "call": "call"}  # the phases in which a step is seen whole
_LEADING_FACTS = ("model", "start", "batch", "optimizer", "swarm", "changed")


def render(result: Result, command: str | None) -> str:
    def asset(name: str) -> str:
        return resources.files(__package__).joinpath("assets", name).read_text("utf-8")

    about, stages = {**result.candidate.about, **result.reference.about}, result.stages()
    return Template(asset("page.html")).substitute(
        style=asset("page.css"),
        script=asset("page.js"),
        verdict="passed" if result.passed else "failed",
        headline=escape(result.headline()),
        detail=escape(" ".join([result.detail(), *result.notes])),
        facts=_each("li", (about[name] for name in _LEADING_FACTS if name in about)),
        stages="".join(map(_stage, stages)),
        layer_charts="".join(_layer_chart(result, kinds) for kinds in _PANELS),
        loss_charts=_loss_charts(result),
        reference=escape(result.reference.label),
        candidate=escape(result.candidate.label),
        margin=f"{MARGIN:g}",
        options=_each("option", (stage.name for stage in stages)),
        rows="\n".join(_row(number, row) for number, row in enumerate(result.rows, 1)),
        about=_about(result),
        command=f"<pre>{escape(command)}</pre>" if command else "",
    )


def _each(element: str, texts: Iterable[str]) -> str:
    return "".join(f"<{element}>{escape(text)}</{element}>" for text in texts)


def _stage(stage: Stage) -> str:
    count = f"{stage.differing:,} of {stage.count:,} differ" if stage.differing else f"{stage.count:,} agree"
    worst = (
        "equal"
        if stage.worst == 0
        else f"{times(stage.worst)}&times;"
        if stage.worst < math.inf
        else "unequal"
    )
    return (
        f'<li class="{"differs" if stage.differing else "agrees"}"><span>{stage.name}</span><b>{worst}</b>'
        f'<i><i style="width:{min(stage.worst / MARGIN, 1):.0%}"></i></i><small>{count}</small></li>'
    )


def _drawable(rows: Iterable[Row]) -> list[Row]:
    """An error has no share of a tensor that is zero, or only rounding."""
    return [row for row in rows if 0 < MARGIN * row.floor < math.inf and row.floor < row.size < math.inf]


def _layer_chart(result: Result, kinds: tuple[str, ...]) -> str:
    """Of the step or call in which the traces part, or else of the last."""
    rows = _drawable(row for row in result.judged if row.phase in _WHOLE and row.kind in kinds)
    rows = [row for row in rows if row.kind != "gradient" or not agrees(row.size, row.floor)]
    if not rows:
        return ""
    first, steps = result.first_divergence, {(row.phase, row.step) for row in rows}
    phase, step = (first.phase, first.step) if first and (first.phase, first.step) in steps else max(steps)
    title, subject = _PANELS[kinds]
    rows = [row for row in rows if (row.phase, row.step) == (phase, step)]
    if kinds == ("slot",):  # each kind of slot has a floor of its own, and side by side they would zigzag
        rows.sort(key=lambda row: row.name.rpartition("/")[2])
    chart = charts.errors(rows, title, first)
    return _figure(title, f"{subject}; {_WHOLE[phase]} {step}", chart)


def _loss_charts(result: Result) -> str:
    rows = _drawable(row for row in result.rows if row.stage == CURVE)
    if not rows or not result.reference.losses():
        return ""
    ours, theirs = result.reference, result.candidate
    curves = charts.losses(ours.losses(), theirs.losses(), "Loss curves")
    gaps = charts.errors(rows, "Difference in loss", result.first_divergence)
    legend = f"by step; {ours.label} is the line, {theirs.label} the dots"
    return _figure("Loss curves", legend, curves) + _figure(
        "Difference in loss", "by step, running freely", gaps
    )


def _figure(title: str, subject: str, chart: str) -> str:
    return f"<figure><figcaption><b>{title}</b> {escape(subject)}</figcaption>{chart}</figure>"


def _row(number: int, row: Row) -> str:
    def amount(value: float, text: str) -> str:
        return f'<td data-value="{value if math.isfinite(value) else "Infinity"}">{text}</td>'

    texts = ["start" if row.phase == "start" else f"{row.phase} {row.step}", row.stage, row.name]
    cells = [
        amount(number, str(number)),
        _each("td", texts),
        amount(math.prod(row.shape), "&times;".join(map(str, row.shape))),
        *(amount(value, f"{value:.2e}" if value else "0") for value in (row.size, row.error, row.floor)),
        amount(row.ratio, times(row.ratio)),
        _each("td", [f"{row.status}: {row.note}" if row.note else row.status]),
    ]
    return f'<tr class="{row.status}">{"".join(cells)}</tr>'


def _about(result: Result) -> str:
    sides: Sequence[dict[str, str]] = (result.reference.about, result.candidate.about)
    return "".join(
        f"<tr>{_each('th', [name])}{_each('td', (side.get(name, '') for side in sides))}</tr>"
        for name in {**sides[0], **sides[1]}
    )
