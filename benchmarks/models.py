"""Training and sampling speed: ferry's two back ends beside PyTorch, on the same weights and batches.

Each contestant is a process of its own, and they take turns. A time is the median over all rounds of the
steps after the first two, which compile and warm up. All get the allocator that the `ferry` command sets, and
those marked "small pages" run again without it.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np

from ferry.backends import tf1_runtime
from ferry.demo import TEXT
from ferry.swag.prepare import prepare
from ferry.weights import models
from ferry_convert import hub
from ferry_core import events, options
from ferry_core.gpt2.hparams import STOCK
from ferry_core.swag.job import SwagJob
from ferry_tokenize.bpe import Bpe

HERE = Path(__file__).parent
WARM_UP = 2
SMALL_PAGES = ", small pages"
GPT2, BERT = "117M", "bert-base-uncased"


def hub_folder(name):
    return str(hub.fetch_weights(hub.REPOSITORIES[name], events.ignore).parent)


def text_windows(*shape):
    ids = Bpe.load(models.gpt2_vocabulary(GPT2)).encode(TEXT.read_text("utf-8"))
    return np.resize(np.array(ids, np.int32), shape)


def ferry_side(work, **flags):
    return [sys.executable, HERE / "models_ferry.py", work, json.dumps(flags, default=str)]


def torch_side(work, **settings):
    return [harness.peers_python(), HERE / "models_torch.py", work, json.dumps(settings, default=str)]


def also_in_small_pages(args, commands):
    again = ("ferry, TF1", "PyTorch") if args.small_pages else ()
    return commands | {name + SMALL_PAGES: commands[name] for name in again}


def race(commands, repeats):
    """For each contestant: the seconds of each step, the peak memory, and the results."""
    found = {}
    commands = {name: harness.in_huge_pages(each, SMALL_PAGES not in name) for name, each in commands.items()}
    for name, runs in harness.interleave(commands, repeats).items():
        reports = [json.loads(run.stdout.splitlines()[-1]) for run in runs]
        seconds = [each for report in reports for each in report["seconds"][report.get("warm_up", WARM_UP) :]]
        found[name] = (seconds, harness.median(runs).peak_bytes, np.array(reports[-1]["results"]))
    return found


def show(title, found, unit, amount, gaps, average=statistics.median):
    ours = average(found["ferry, JAX"][0])
    rows = [
        (
            name,
            f"{amount / average(seconds):,.2f}",
            f"{average(seconds) / ours:.2f}",
            harness.megabytes(peak),
            gaps[name],
        )
        for name, (seconds, peak, _) in found.items()
    ]
    print(
        f"\n{title}\n\n" + harness.table(["", unit, "time over JAX's", "peak memory", "gap to JAX"], rows),
        flush=True,
    )


def agreement(found, allowed):
    """The largest difference from JAX's results. Past `allowed`, the race was not on the same work."""
    gaps = {name: np.abs(results - found["ferry, JAX"][2]).max() for name, (*_, results) in found.items()}
    if not all(gap <= allowed for gap in gaps.values()):
        sys.exit(f"the results differ by more than {allowed}: {gaps}")
    return {name: f"{gap:.0e}" if gap else "0" for name, gap in gaps.items()}


def gpt2_training(args, scratch, rows, length):
    np.save(batches := scratch / "batches.npy", text_windows(WARM_UP + args.steps + 1, rows, length))
    flags = {
        "model_name": GPT2,
        "batches": batches,
        "optimizer": "adam",
        "learning_rate": 1e-5,
        "dtype": args.dtype,
    }
    on_cpu = args.platform == "cpu"
    commands = {
        "ferry, JAX": ferry_side("gpt2", backend="jax", platform=args.platform, max_cores=1, **flags),
        "PyTorch": torch_side("gpt2", **flags, folder=hub_folder(GPT2), device="cpu" if on_cpu else "cuda"),
    }
    if on_cpu:
        commands["ferry, TF1"] = ferry_side("gpt2", backend="tf1", **flags)
        commands = also_in_small_pages(args, commands)
        commands["matrix products"] = ferry_side("peak")
        if rows > 1:
            commands["TF1, bare loop"] = [
                tf1_runtime.ensure(),
                HERE / "models_bare_tf1.py",
                models.gpt2_folder(GPT2),
                batches,
            ]
    found = race(commands, args.repeats)
    peak = found.pop("matrix products", None)
    # PyTorch's Adam places epsilon elsewhere, which shows in the fourth decimal.
    gaps = agreement(found, 5e-3 if args.dtype == "float32" else 0.3)
    show(f"GPT-2 124M, Adam, {rows} x {length} tokens, {args.dtype}", found, "tokens/s", rows * length, gaps)
    if peak:
        limit = 1 / statistics.median(peak[0])
        reached = (
            STOCK[GPT2].training_flops(length) * rows * length / statistics.median(found["ferry, JAX"][0])
        )
        print(f"\nJAX: {reached / 1e9:.0f} GFLOP/s, {reached / limit:.0%} of the peak of {limit / 1e9:.0f}")


def swag_training(args, scratch):
    def commands(steps, dropout):
        flags = {
            "model_name": BERT,
            "input_data": args.swag,
            "max_seq_length": 64,
            "dropout": dropout,
            "do_train": True,
        }
        flags |= {"num_train": 16 * (steps + 1), "num_train_epochs": 1, "warmup_proportion": 0, "seed": 0}
        prepared = prepare(options.build(SwagJob, flags))
        features = prepared.splits["train"][prepared.plan.batches(0, steps).ravel()]
        path = scratch / f"features-{steps}.npz"
        arrays = {
            name: getattr(features, name) for name in ("input_ids", "input_mask", "segment_ids", "labels")
        }
        np.savez(path, **arrays, head=prepared.start.fresh["output_weights"])
        return {
            "ferry, JAX": ferry_side("swag", backend="jax", **flags),
            "ferry, TF1": ferry_side("swag", backend="tf1", iterations_per_loop=1, **flags),
            "PyTorch": torch_side("swag", folder=hub_folder(BERT), features=path, dropout=dropout),
        }

    # PyTorch's masks and optimizer differ, so what must agree is the first loss without dropout.
    gaps = agreement(race(commands(1, dropout=0), 1), 1e-4)
    found = race(also_in_small_pages(args, commands(WARM_UP + args.steps, dropout=0.1)), args.repeats)
    show("BERT-base on SWAG, batch 16, length 64, dropout on", found, "questions/s", 16, gaps)


def sampling(args, scratch, rows):
    np.save(prompts := scratch / "prompts.npy", text_windows(rows, 8))
    commands = {
        "ferry, JAX": ferry_side("sample", model_name=GPT2, prompts=prompts, length=256),
        "transformers": torch_side("sample", folder=hub_folder(GPT2), prompts=prompts, length=256),
    }
    found = race(commands, args.repeats)
    show(
        f"Sampling 256 tokens from GPT-2 124M, top-k 40, batch {rows}",
        found,
        "tokens/s",
        rows * 256,
        agreement(found, 0),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "work", nargs="*", default=["2x256", "1x1024", "swag", "sample1", "sample8"], help="or ROWSxTOKENS"
    )
    parser.add_argument("--repeats", type=int, default=3, help="rounds")
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each round")
    parser.add_argument(
        "--swag", type=Path, help="a folder with SWAG's train.csv; without it SWAG is left out"
    )
    parser.add_argument("--small_pages", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--platform", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    args = parser.parse_args()
    print(harness.machine())
    with tempfile.TemporaryDirectory() as scratch, harness.keeping_bytecode():
        for work in args.work:
            if work == "swag":
                swag_training(args, Path(scratch)) if args.swag else print("\nSWAG is left out: give --swag")
            elif work.startswith("sample"):
                sampling(args, Path(scratch), int(work.removeprefix("sample")))
            else:
                gpt2_training(args, Path(scratch), *map(int, work.split("x")))


if __name__ == "__main__":
    main()
