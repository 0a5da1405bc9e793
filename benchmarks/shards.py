"""The compiler's count of what a TPU graph's shards cost on CPU devices. Nothing is timed."""

import functools
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from ferry.backends import tf1_runtime
from ferry_graph import find_step, read_graph
from ferry_graph.engine import Session
from ferry_jax.layout import Layout

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import lowering, tf1_child


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    tf1 = tf1_child.Child(tf1_runtime.ensure())
    print("| Graph | Shards | Devices | MFLOP | Variables, kB | Temporaries, kB |\n|---|---|---|---|---|---|")
    for program, runs in {
        ("resnet",): [(1, False), (8, False)],
        ("dense", 64): [(1, False), (8, False), (8, True)],
        ("deep", False): [(1, False)],
        ("deep", True): [(1, False)],
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            tf1.call("tf1_tpu_graphs.save", program[0], folder, False, *program[1:])
            step = find_step(read_graph(folder))
        for count, fsdp in runs:
            session = Session(
                step.graph, {}, 0, jax.devices()[:count], layout=functools.partial(Layout, fsdp=fsdp)
            )
            compiled = session.lower(step, step.graph.variables, lowering.blank_feeds(step)).compile()
            memory, flops = compiled.memory_analysis(), compiled.cost_analysis()["flops"]
            figures = np.round(
                [flops / 1e6, memory.alias_size_in_bytes / 1e3, memory.temp_size_in_bytes / 1e3], 1
            )
            print(
                "", program, step.graph.shards, f"{count}, --fsdp" if fsdp else count, *figures, "", sep=" | "
            )
    tf1.close()


if __name__ == "__main__":
    main()
