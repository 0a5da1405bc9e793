"""How often `ferry parity graph` fails a right program, over many seeds.

    python -m ferry_core.network python benchmarks/parity_seeds.py --seeds=8 'old/run --batches=batches.npz' ...

Without a run, it takes examples/shapes.py, the programs of the tests, and the recorded graphs that `make setup` built.
Seed 0 is the run as it was saved. Any other moves each weight by about a tenth, reorders the batches and changes the
random draws. One TF child serves all runs, and each step is compiled once.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness
import numpy as np

from ferry.backends import tf1_runtime
from ferry.graph.options import Devices, build
from ferry.parity.graph import both_backends, load
from ferry.parity.options import GraphSteps
from ferry_core import events
from ferry_graph import Computation, Graph
from ferry_graph.passes import seeding
from ferry_graph.runner import Runner
from ferry_parity.comparison import Result
from ferry_parity.graph import runs
from ferry_parity.graph.sides import Backends

ROOT = Path(__file__).resolve().parents[1]
WITH_BATCHES = (
    *(
        "channels_first",
        "batch_norm_of_equal_terms",
        "long_sums",
        "saturated",
        "read_of_the_step",
        "unused_sum",
    ),
    *("optimizer_in_a_cond", "adam_on_shards", "relus_in_a_loop", "relus"),
)
WITH_DATA = ("estimator", "on_two_shards", "word_vectors")
_BUILD = """
import importlib, sys, tensorflow as tf
for module, program in (each.split(".") for each in sys.argv[2:]):
    with tf.Graph().as_default():
        importlib.import_module(module).build(program, sys.argv[1] + "/" + program)
"""


def own_runs(folder: Path) -> Iterator[str]:
    python = tf1_runtime.ensure()
    programs = [
        *(f"tf1_parity_runs.{name}" for name in WITH_BATCHES),
        *(f"tf1_runs.{name}" for name in WITH_DATA),
    ]
    for words in (
        ["-c", _BUILD, folder, *programs],
        [ROOT / "examples/shapes.py", f"--model_dir={folder}/shapes/run", "--train_steps=1"],
    ):
        subprocess.run([python, *words], cwd=ROOT / "tests/support", check=True, capture_output=True)  # type: ignore[list-item]
    yield f"{folder}/shapes/run"
    yield from (f"{folder}/{name}/run --batches={folder}/{name}/batches.npz" for name in WITH_BATCHES)
    yield from (f"{folder}/{name}/run --data=data={folder}/{name}/data" for name in WITH_DATA)
    for case in sorted(ROOT.glob(".venv/graphs/*/case.json")):
        calls = json.loads(case.read_text())["train"]
        flag = f" --train_op={','.join(calls)}" if len(calls) > 1 else ""
        yield f"{case.parent}/run --batches={case.parent}/batches.npz{flag}"
    yield from (
        f"{x}/checkpoint/run1 --batches={x}/batches.npy" for x in sorted(ROOT.glob(".venv/graphs/fork_*"))
    )


def remembering(start: Callable[..., Runner]) -> Callable[..., Runner]:
    started: dict[Graph, Runner] = {}

    def resume(step: Computation, state: Any, *watched: Any) -> Runner:
        if step.graph not in started:
            started[step.graph] = start(step, state, *watched)
        started[step.graph].assign(state)
        return started[step.graph]

    return resume


def over_seeds(words: list[str], seeds: int, backends: Backends) -> Iterator[Result]:
    flags = dict(word.removeprefix("--").split("=", 1) for word in words[1:])
    step, restored, batches, first = load(build(GraphSteps, {"run": words[0], **flags}), events.ignore)
    step = seeding.seeded(step)
    backends = Backends(remembering(backends.reference), remembering(backends.candidate))
    weights = {name for name in restored if step.graph.variables[name].trainable}
    for seed in range(seeds):
        random, state = np.random.default_rng(seed), dict(restored)
        for name in sorted(weights) if seed else ():
            state[name] = np.asarray(
                state[name] * random.normal(1, 0.1, state[name].shape), state[name].dtype
            )
        order = random.permutation(len(batches)) if seed else range(len(batches))
        yield runs.compare(step, state, [batches[at] for at in order], first, seed, backends, events.ignore)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("runs", nargs="*", help="each a run and its flags, as one word")
    given = parser.parse_args()
    rows = []
    with contextlib.ExitStack() as stack:
        listed = given.runs or own_runs(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        backends, _ = stack.enter_context(both_backends(0, Devices(), events.ignore))
        for words in map(shlex.split, listed):
            name, results = (
                Path(words[0].removesuffix("/run1")).parent.name,
                list(over_seeds(words, given.seeds, backends)),
            )
            failed = [
                f"seed {seed}: {each.summary()}" for seed, each in enumerate(results) if not each.passed
            ]
            worst = max(row.ratio for each in results for row in each.judged)
            closer = sum(any(row.note for row in each.rows) for each in results)
            rows.append((name, len(results), len(failed), closer, f"{worst:.1f}"))
            print(*rows[-1], *failed, file=sys.stderr)
    print(harness.table(("program", "runs", "false alarms", "needed a closer look", "worst / floor"), rows))
    print(
        f"{sum(row[2] for row in rows)} false alarms in {sum(row[1] for row in rows)} runs, on {harness.machine()}"
    )


if __name__ == "__main__":
    main()
