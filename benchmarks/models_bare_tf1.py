"""ferry's TF1 graph under nothing but `session.run`, to show what the loop around it costs. Python 3.7."""

import json
import sys
import time
from pathlib import Path

import numpy as np

sys.path[:0] = [str(Path(__file__).parent.parent / folder) for folder in ("core", "tf1")]


def main(model, batches):
    from ferry_core import options
    from ferry_core.gpt2.hparams import STOCK
    from ferry_core.gpt2.job import Job
    from ferry_core.gpt2.member import StepInfo
    from ferry_tf1.gpt2.member import Member

    batches = np.load(batches)[:-1]
    _, rows, length = batches.shape
    job = options.build(
        Job, {"optimizer": "adam", "learning_rate": 1e-5, "batch_size": rows, "sample_ctx": length}
    )
    member = Member(job, STOCK["117M"])
    member.write(dict(member.open_checkpoint(Path(model) / "model.ckpt")))
    member.reset_optimizer()
    step, times, losses = member.graph.train_step(), [time.perf_counter()], []
    for batch in batches:
        losses.append(step.run(member._session.run, batch[None], StepInfo())[0])
        times.append(time.perf_counter())
    print(json.dumps({"seconds": np.diff(times).tolist(), "results": losses}))


if __name__ == "__main__":
    main(*sys.argv[1:])
