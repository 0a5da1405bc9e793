"""`ferry tokenize`."""

from __future__ import annotations

import dataclasses

from ferry_launch.command import command
from ferry_tokenize.options import TokenizeJob


@command("tokenize", TokenizeJob, example="ferry tokenize input.txt data/shakespeare/ --val_fraction=0.1")
def tokenize(job: TokenizeJob) -> None:
    """Turn text, JSONL, CSV or Parquet into GPT-2 tokens, as an .npz or nanoGPT's .bin.

    It streams, so files of any size will do. It replaces tokenize_dataset.py (add --by_line for that
    script's ids), encode.py and prepare.py, download included: IN may be hf://datasets/OWNER/NAME.
    """
    from ferry.data import tokenizing
    from ferry_launch import console

    with console.showing() as emit:
        results = tokenizing.run(job, emit)
    if job.json:
        console.print_json({"outputs": [dataclasses.asdict(result) for result in results]})
    elif job.output != "-":
        for result in results:
            chunks = f" in {result.chunks:,} chunks" if result.chunks > 1 else ""
            print(f"{result.path or 'not saved'}: {result.tokens:,} tokens{chunks}")
