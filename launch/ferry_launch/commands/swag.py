from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from ferry_core.options import group, option, parse
from ferry_core.swag.job import SwagJob
from ferry_launch.command import command


@dataclass(frozen=True)
class SwagRun:
    """Output."""

    job: SwagJob = group(SwagJob)
    json: bool = option(False, "Print the result as JSON.")


@command(
    "swag run",
    SwagRun,
    example="ferry swag run --input_data=swagaf/data --output_dir=swag-base --do_train --predict_test",
    build=lambda flags: parse(SwagRun, flags),
)
def swag_run(flags: dict[str, Any]) -> None:
    """Fine-tune BERT on multiple-choice questions, and score it.

    Takes the flags of the SWAG tutorial's run_bert.py. A run in --output_dir is resumed, on either back end,
    and keeps each setting that no flag replaces. Ctrl-C and SIGTERM save first.
    """
    from ferry.swag.run import run_swag
    from ferry_launch import console

    as_json = flags.pop("json", False)
    with console.showing() as emit:
        result = run_swag(on_event=emit, **flags)
    if as_json:
        console.print_json(dataclasses.asdict(result))
        return
    remark = " (UNTRAINED HEAD)" if result.untrained_head else ""
    for split, accuracy in (("val", result.val_accuracy), ("test", result.test_accuracy)):
        if accuracy is not None:
            print(f"{split} accuracy {accuracy:.2%} at step {result.step}{remark}")
    for path in result.files:
        print(f"wrote {path}")
