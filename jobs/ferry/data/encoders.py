"""The encoder of a `--model_name`, for commands that need nothing else of the model.

`ferry.weights.models` brings in the checkpoint readers and the Hub's client, which take as long to import as
200 MB of text takes to tokenize. So it is asked only about a vocabulary that is not already at hand.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from ferry.backends import cache
from ferry_core import events
from ferry_tokenize import vocabulary
from ferry_tokenize.bpe import Bpe


def load(model_name: str, emit: events.Emit) -> Bpe:
    if os.path.isfile(os.path.expanduser(model_name)):  # an archive
        from ferry.runs import buckets

        model_name = buckets.local_model(model_name, emit)
    link = cache.cache_folder("encoders") / hashlib.sha256(os.fsencode(model_name)).hexdigest()[:16]
    local = [
        folder for folder in (Path("models", model_name), Path(model_name).expanduser()) if folder.is_dir()
    ]
    at_hand = local[0] if local else link
    if model_name and vocabulary.is_in(at_hand):
        return Bpe.load(at_hand)

    from ferry.weights import models

    folder = models.gpt2_vocabulary(model_name, emit)
    if not local:
        with contextlib.suppress(OSError):  # the link only saves time
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(folder)
    return Bpe.load(folder)
