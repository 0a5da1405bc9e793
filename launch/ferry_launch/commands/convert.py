from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ferry_core.options import REQUIRED, option
from ferry_launch.command import command


@dataclass(frozen=True)
class Convert:
    source: str = option(
        REQUIRED, "A checkpoint: its folder, its prefix or any of its files.", positional=True
    )
    destination: str = option(REQUIRED, "A new folder or, for hdf5 and npz, a new file.", positional=True)
    to: str | None = option(
        None,
        "The format to write. Without it, the destination's suffix decides.",
        choices=("tf1", "orbax", "hf", "hdf5", "npz"),
    )
    model_name: str | None = option(
        None, "Supplies the head count and vocabulary where the source lacks them."
    )
    n_head: int | None = option(None, "The number of attention heads, which no tensor records.", minimum=1)
    fill_from: str | None = option(None, "A model or checkpoint to take missing weights from.")
    gelu: str | None = option(
        None, "The form of GELU that it was trained with, where no graph says.", choices=("erf", "tanh")
    )
    keep_names: bool = option(
        False, "Keep a scope such as module/, and Keras' names, for the program that wrote them."
    )
    json: bool = option(False, "Print the result as JSON.")


@command("convert", Convert, example="ferry convert checkpoint/run1 my-gpt2 --to=hf --model_name=117M")
def convert(options: Convert) -> None:
    """Write a checkpoint in another format, without TensorFlow.

    Reads TF1 checkpoints, Orbax, the swarm's HDF5, Hub safetensors, Flax's msgpack and .npz, also inside a
    .tar or .zip. tf1 and orbax keep the whole run, optimizer state included. hf, hdf5 and npz keep the weights.
    """
    from ferry.weights import conversion
    from ferry_launch import console

    with console.showing() as emit:
        done = conversion.convert(
            options.source,
            options.destination,
            options.to,
            model_name=options.model_name,
            n_head=options.n_head,
            fill_from=options.fill_from,
            gelu=options.gelu,
            keep_names=options.keep_names,
            on_event=emit,
        )
    if options.json:
        console.print_json(dataclasses.asdict(done))
        return
    if done.heads:
        print(f"{done.heads} attention heads, from {done.heads_from}")
    if done.architecture:
        print(f"transformers loads it as {done.architecture}")
    if done.activation_from:
        print(f"the activation is {done.activation}, from {done.activation_from}")
    print(f"wrote {len(done.written)} tensors from {done.source} to {done.path} ({done.format})")
