from __future__ import annotations

from ferry.eject import Job, eject
from ferry_launch.command import command


@command("eject", Job, example="ferry eject old/model_dir --out=my-model")
def eject_run(job: Job) -> None:
    """Write a TF1 run's model as a Flax project that needs neither ferry nor TensorFlow.

    The project has the model, its optimizer in Optax, a training script and the run's state. It is kept only if it
    trains as the graph does. Nothing is overwritten, and the old run is only read.
    """
    from ferry_launch import console

    with console.showing() as emit:
        ejection = eject(job, emit)
    print(ejection.summary())
