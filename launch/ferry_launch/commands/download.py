from __future__ import annotations

from dataclasses import dataclass

from ferry_core.options import REQUIRED, option
from ferry_launch.command import command


@dataclass(frozen=True)
class Download:
    model_name: str = option(
        REQUIRED,
        "117M, 124M, 345M, 355M, 774M, 1558M, a BERT such as uncased_L-12_H-768_A-12, or a Hub id.",
        positional=True,
    )
    models_dir: str = option("models", "The folder that the model's own folder goes in.")


@command("download", Download, example="ferry download 117M")
def download(options: Download) -> None:
    """Fetch GPT-2 or BERT, as a TF1 checkpoint in OpenAI's or Google's layout.

    The weights come from the Hugging Face Hub, or from its cache on this machine. A model that is
    already there is left as it is. Prints the model's folder.
    """
    from ferry.weights import models
    from ferry_launch import console

    with console.showing() as emit:
        folder = models.download(options.model_name, options.models_dir, on_event=emit)
    print(folder)
