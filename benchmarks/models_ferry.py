"""ferry's side of `models.py`. Training goes through the public functions, so the loop and its logs count."""

import json
import statistics
import sys
import tempfile
import time
import timeit

import numpy as np

import ferry
from ferry_core import events


class Enough(Exception):
    """Ends a run before its last step, and so before the save that no other contestant makes."""


def timed_steps(train, folder_flag, flags):
    times, losses = [time.perf_counter()], []

    def listen(event):
        if isinstance(event, events.Step):
            times.append(time.perf_counter())
            losses.append(event.loss)
            if event.step == event.last_step - 1:
                raise Enough

    with tempfile.TemporaryDirectory() as folder:
        try:
            train(on_event=listen, **{folder_flag: folder}, **flags)
        except Enough:
            return {"seconds": np.diff(times).tolist(), "results": losses}
    sys.exit("the run ended before its steps were timed")


def gpt2(**flags):
    return timed_steps(ferry.train_gpt2, "run_name", flags)


def swag(**flags):
    return timed_steps(ferry.run_swag, "output_dir", flags)


def sample(model_name, prompts, length):
    from ferry import backends
    from ferry.gpt2 import presets, start
    from ferry_core.gpt2.member import Sampling
    from ferry_core.gpt2.plan import load_start

    job, prompts = presets.build_job({"model_name": model_name, "optimizer": "sgd"}), np.load(prompts)
    source, seconds = start.resolve(job, None, events.ignore), []
    with backends.start("jax") as backend:
        member = backend.create("gpt2.member:Member", job, source.hparams)
        load_start(member, source.start, job, source.hparams)
        greedy = np.stack(list(member.generate(prompts, 8, Sampling(temperature=0), 0)), axis=1)
        for seed in range(2):
            began = time.perf_counter()
            list(member.generate(prompts, length, Sampling(top_k=40), seed))
            seconds.append(time.perf_counter() - began)
    return {"seconds": seconds, "warm_up": 1, "results": greedy.tolist()}


def peak():
    """The fastest that a float32 product runs here, in XLA or in NumPy's BLAS, as seconds for each FLOP."""
    import jax

    from ferry_jax import devices

    cpu, seconds = devices.choose(1, "cpu")[0], []
    for multiply, place in (
        (jax.jit(jax.numpy.matmul), lambda x: jax.device_put(x, cpu)),
        (np.matmul, np.array),
    ):
        for size, repeats in ((1024, 100), (2048, 12), (4096, 3)):
            matrix = place(np.ones((size, size), np.float32))
            times = timeit.repeat(
                lambda f=multiply, x=matrix: jax.block_until_ready(f(x, x)), number=1, repeat=repeats
            )
            seconds.append(statistics.median(times) / (2 * size**3))
    return {"seconds": [min(seconds)], "warm_up": 0, "results": []}


if __name__ == "__main__":
    work = {"gpt2": gpt2, "swag": swag, "sample": sample, "peak": peak}[sys.argv[1]]
    print(json.dumps(work(**json.loads(sys.argv[2]))))
