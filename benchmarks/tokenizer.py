"""`ferry tokenize` beside plain scripts on other libraries, its worst inputs, and opening a large `.npz`.

FERRY_PEERS_PYTHON=peers/bin/python python benchmarks/tokenizer.py --texts FOLDER --megabytes 1000
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np
import tokenizer_corpus as corpus
from tokenizer_peers import PEERS

from ferry.weights import models

HUGE_PAGES = ", huge pages"  # which the `ferry` command sets for itself
_OPEN = """
import sys
from ferry.data import datasets
from ferry_core import events, tokens
(path,) = datasets.prepare(sys.argv[1], None, n_vocab=50257, emit=events.ignore)
print(tokens.open_chunks(path)[-1][-1])
"""


def ferry(text: Path, output: Path | str) -> harness.Command:
    return [sys.executable, "-m", "ferry_launch", "tokenize", text, output]


def speed(flags: argparse.Namespace, folder: Path) -> str:
    text, mixed = folder / "mixed.txt", corpus.Mixed(flags.texts)
    corpus.write(text, mixed.blocks(), flags.megabytes * 10**6)
    vocabulary = models.gpt2_vocabulary("117M")
    script = [harness.peers_python(), Path(__file__).with_name("tokenizer_peers.py")]
    names = [peer + pages for peer in flags.peers for pages in ("", HUGE_PAGES)]
    outputs = {name: folder / f"{name}.npz" for name in ["ferry", *names]}

    def commands(text: Path) -> dict[str, harness.Command]:
        peers = {
            name: harness.in_huge_pages(
                [*script, name.removesuffix(HUGE_PAGES), vocabulary, text, outputs[name]], HUGE_PAGES in name
            )
            for name in names
        }
        return {"ferry": ferry(text, outputs["ferry"]), **peers}

    def start_clean(name: str) -> None:
        outputs[name].unlink(missing_ok=True)
        os.sync()  # or one run would pay for another's writes

    for command in commands(Path(__file__)).values():  # a small text, to warm the caches
        harness.run(command)
    runs = harness.interleave(commands(text), flags.repeats, before=start_clean)
    ours, rows = np.load(outputs["ferry"])["arr_0"], []
    for name, each in runs.items():
        if not np.array_equal(np.load(outputs[name])["arr_0"], ours):
            sys.exit(f"{name}'s ids differ from ferry's")
        run = harness.median(each)
        ratio = run.seconds / harness.median(runs["ferry"]).seconds
        rows.append([name, *_costs(run), f"{flags.megabytes / run.seconds:.0f}", f"{ratio:.2f}"])
    return (
        f"{flags.megabytes:,} MB of {mixed.describe()}. Whole processes, median of {flags.repeats}. "
        f"All give the same {len(ours):,} ids.\n\n"
    ) + harness.table(["program", "seconds", "CPU seconds", "peak memory", "MB/s", "time / ferry's"], rows)


def memory(flags: argparse.Namespace, folder: Path) -> str:
    text, mixed, rows = folder / "text.txt", corpus.Mixed(flags.texts), []
    kinds = {
        "mixed": mixed.blocks(),
        "without a newline": mixed.blocks(b" "),
        "ever-new words": corpus.new_words(),
    }
    for kind, blocks in kinds.items():
        corpus.write(text, blocks, flags.megabytes * 10**6)
        rows.append([kind, *_costs(harness.run(ferry(text, folder / "ferry.npz")))])
    return harness.table([f"{flags.megabytes:,} MB of text", "seconds", "CPU seconds", "peak memory"], rows)


def long_runs(flags: argparse.Namespace, folder: Path) -> str:
    text, lengths, rows = folder / "run.txt", (1, 10**6, 4 * 10**6), []
    for character in "a^ \n":
        rows.append([repr(character)])
        for length in lengths:
            text.write_text(character * length + "x")
            rows[-1].append(f"{harness.run(ferry(text, folder / 'ferry.npz')).seconds:.2f}")
    return harness.table(["seconds for a run of", *(f"{length:,}" for length in lengths)], rows)


def opening(flags: argparse.Namespace, folder: Path) -> str:
    path, rows = folder / "large.npz", []
    for gigabytes in (0.01, 10):
        corpus.write_sparse_npz(path, int(gigabytes * 1e9))
        run = harness.run([sys.executable, "-c", _OPEN, path])
        if run.stdout.strip() != "50256":
            sys.exit(f"the last id of {gigabytes} GB was read as {run.stdout}")
        rows.append([f"{gigabytes} GB", *_costs(run)])
    return harness.table(["opening an .npz to train", "seconds", "CPU seconds", "peak memory"], rows)


def _costs(run: harness.Run) -> list[str]:
    return [f"{run.seconds:.2f}", f"{run.cpu_seconds:.2f}", harness.megabytes(run.peak_bytes)]


PARTS = {part.__name__: part for part in (speed, memory, long_runs, opening)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, required=True, help="a folder of UTF-8 text to draw lines from")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    flags = parser.parse_args()
    print(f"Tokenizer, on {harness.machine()}")
    with harness.keeping_bytecode():
        harness.run(ferry(Path(__file__), "-"))
        for part in flags.parts:
            with tempfile.TemporaryDirectory(prefix="ferry-benchmark-") as folder:
                print(f"\n{PARTS[part](flags, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
