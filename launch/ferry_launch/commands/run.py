from __future__ import annotations

from ferry.scripts.options import Job
from ferry_launch.command import command


@command(
    "run", Job, example="ferry run run_classifier.py --do_train=true --use_tpu=true --tpu_name=old-tpu ..."
)
def run(job: Job) -> int:
    """Run a TF1 program as it is, with its model in JAX.

    The script runs on TF 1.15, which builds its graph, reads its data and writes its checkpoints. No TPU's name is
    looked up. On Ctrl-C or SIGTERM an Estimator saves, and any other program gets the signal. The exit status is the
    script's.
    """
    from ferry.scripts.running import run_script
    from ferry_launch import console

    with console.showing() as emit:
        return run_script(job, emit)
