"""How long `ferry parity port` takes on BERT-base, and how much memory: the whole command, as a user runs it.

The graph is that of graphs.py. The port is this file's `build`, in stock NNX under its own names.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import harness
import jax.numpy as jnp
import numpy as np
from flax import nnx

WORDS, WIDTH, HEADS, DEPTH = 30522, 768, 12, 12


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.mha = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs) for _ in range(2))
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, mask):
        x = self.norm1(x + self.mha(x, mask=mask))
        return self.norm2(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class Bert(nnx.Module):
    def __init__(self, rngs):
        self.tokens, self.positions, self.segments = (nnx.Embed(n, WIDTH, rngs=rngs) for n in (WORDS, 512, 2))
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.layers = nnx.List([Layer(rngs) for _ in range(DEPTH)])
        self.pool, self.classify = nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 2, rngs=rngs)

    def __call__(self, ids):
        x = self.norm(self.tokens(ids) + self.segments(ids % 2) + self.positions(jnp.arange(ids.shape[1])))
        for layer in self.layers:
            x = layer(x, (ids > 0)[:, None, None, :])
        return self.classify(jnp.tanh(self.pool(x[:, 0])))


def build():
    return Bert(nnx.Rngs(0)), lambda model, batch: model(batch["tokens"])


def main():
    from ferry.backends import tf1_runtime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    arguments = parser.parse_args()
    shape = arguments.rows, arguments.length
    with tempfile.TemporaryDirectory(prefix="ferry-port-") as folder:
        saver = Path(__file__).with_name("graphs_tf1.py")
        harness.run([tf1_runtime.ensure(), "-I", saver, "save", folder, "bert", *shape, 0.1])
        random = np.random.default_rng(0)
        is_real = np.arange(shape[1]) < random.integers(2, shape[1], size=(2, shape[0], 1))
        np.save(f"{folder}/batches.npy", random.integers(1, WORDS, size=(2, *shape)) * is_real)
        flags = f"--batches={folder}/batches.npy", f"--report={folder}/report"
        run = harness.run([sys.executable, "-m", "ferry_launch", "parity", "port", folder, __file__, *flags])
    row = "BERT-base, {} x {}".format(*shape), f"{run.seconds:.0f} s", f"{run.cpu_seconds:.0f} s"
    table = harness.table(
        ["graph", "time", "CPU time", "peak memory"], [(*row, harness.megabytes(run.peak_bytes))]
    )
    print(harness.machine(), table, "\n".join(run.stdout.splitlines()[-8:-1]), sep="\n\n")


if __name__ == "__main__":
    main()
