"""`ferry decode`."""

from __future__ import annotations

from ferry_launch.command import command
from ferry_tokenize.options import DecodeJob


@command("decode", DecodeJob, example="ferry decode data/shakespeare/val.bin val.txt")
def decode(job: DecodeJob) -> None:
    """Turn GPT-2 tokens back into text, byte for byte."""
    from ferry.data import decoding
    from ferry_launch import console

    with console.showing() as emit:
        decoding.decode(job, emit)
