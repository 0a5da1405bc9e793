"""The flags of `ferry tokenize` and `ferry decode`."""

from __future__ import annotations

from dataclasses import dataclass

from ferry_core import textfiles
from ferry_core.errors import UserError
from ferry_core.options import REQUIRED, group, option

_MODEL_HELP = "Whose vocabulary to use: a name under models/, a folder, or a name to download."


@dataclass(frozen=True)
class Mode:
    """How text becomes ids."""

    combine: int = option(
        50000, "Join a folder's text files with <|endoftext|> into chunks of this many characters.", minimum=0
    )
    encoding: str | None = option(None, "The encoding of text without a byte-order mark, if not UTF-8.")
    endoftext: str = option(
        "pieces",
        "What <|endoftext|> in text becomes: ordinary pieces, as in the old scripts, or the one token 50256.",
        choices=("pieces", "token"),
    )
    by_line: bool = option(False, "Encode each line on its own, as tokenize_dataset.py did.")
    format: str = option(
        "auto",
        "How to read files that are not tokens; auto goes by name, and takes a .csv for text. "
        "csv reads it as gpt-2-simple did.",
        choices=("auto", "text", "jsonl", "parquet", "csv"),
    )
    field: str = option("text", "The field or column that holds each document, or a TFRecord's ids.")

    def __post_init__(self) -> None:
        textfiles.check_encoding(self.encoding)


@dataclass(frozen=True)
class OldFlags:
    """Kept from tokenize_dataset.py."""

    batch: bool = option(False, "Encode by line, then add newlines up to a multiple of --step lines.")
    step: int = option(131072, "See --batch.", minimum=1, maximum=1 << 24)
    compression: bool = option(False, "Accepted. The output is never compressed, so that it can be mapped.")
    b: bool = option(False, "Short for --batch.")
    s: int | None = option(None, "Short for --step.", minimum=1, maximum=1 << 24)
    c: bool = option(False, "Short for --compression.")

    @property
    def pad_lines_to(self) -> int | None:
        return (self.s or self.step) if self.batch or self.b else None


@dataclass(frozen=True)
class TokenizeJob:
    paths: tuple[str, ...] = option(
        REQUIRED,
        "IN... OUT. IN is a file, folder, glob, comma list, hf://datasets/OWNER/NAME, or - for standard input. "
        "OUT is an .npz or .bin "
        "file, a folder for train.bin and val.bin, or - to print the ids. Without OUT, "
        "the tokens are only counted.",
        positional=True,
    )
    model_name: str = option("117M", _MODEL_HELP)
    val_fraction: float = option(
        0.0,
        "The share of the text, from its end, for val.bin beside train.bin or X.val.npz beside X.npz.",
        minimum=0,
    )
    mode: Mode = group(Mode)
    old: OldFlags = group(OldFlags)
    json: bool = option(False, "Print the result as JSON.")

    def __post_init__(self) -> None:
        if not self.paths:
            raise UserError("IN is required")
        if self.val_fraction >= 1:
            raise UserError(
                f"--val_fraction must be below 1, not {self.val_fraction:g}", hint="0.1 is a tenth"
            )
        if self.json and self.output == textfiles.STDIN:
            raise UserError("--json and an OUT of - would both write to standard output")
        if self.val_fraction and self.output in (None, textfiles.STDIN):
            raise UserError("--val_fraction writes two files, so OUT must name a file or folder")

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.paths[:-1] or self.paths

    @property
    def output(self) -> str | None:
        return self.paths[-1] if len(self.paths) > 1 else None


@dataclass(frozen=True)
class DecodeJob:
    source: str = option(
        REQUIRED,
        "A token file, a file of ids in decimal, a folder, glob or comma list of them, or - for "
        "standard input.",
        positional=True,
    )
    output: str = option("-", "The text file to write, or - for standard output.", positional=True)
    model_name: str = option("117M", _MODEL_HELP)
