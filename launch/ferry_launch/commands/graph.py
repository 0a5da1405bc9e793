from __future__ import annotations

from typing import Any

from ferry.graph.options import Job
from ferry_launch.command import command


@command(
    "graph train",
    Job,
    example="ferry graph train old/model_dir --out=new --data=gs://old-bucket=/data",
    build=dict,
)
def graph_train(flags: dict[str, Any]) -> None:
    """Go on with any TF1 run, from the graph that it saved.

    Finds the loss, the train op and the inputs, and runs that step in JAX or on TF 1.15. The old run is only
    read, and the old program can resume the new saves. A run in --out is resumed with its settings, and a flag that
    is given replaces its own. Ctrl-C and SIGTERM save first.
    """
    from ferry.graph.train import train_graph
    from ferry_launch import console

    with console.showing() as emit:
        train_graph(on_event=emit, **flags)
