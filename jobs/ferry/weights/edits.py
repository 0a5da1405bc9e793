"""Edits of GPT-2 or BERT that a checkpoint shows. Its weights would load cleanly, and compute something else."""

from __future__ import annotations

from ferry.weights import activations
from ferry.weights.activations import Activation
from ferry_convert import Checkpoint
from ferry_convert.inventory import Inventory, Kind
from ferry_core import events
from ferry_core.errors import UserError, some

_SCOPE = {"gpt2": "model/", "bert": "bert/"}
_EPSILON = {"gpt2": 1e-5, "bert": 1e-12}
_HINT = (
    "`ferry migrate` goes on with a run as it is; "
    "to use the stock weights all the same, `ferry convert` them to an .npz file"
)


def require_stock(checkpoint: Checkpoint, inventory: Inventory, emit: events.Emit) -> str | None:
    """Refuse weights that ferry's trainers cannot compute with. Returns their form of GELU, if it is recorded."""
    found = require_loadable(checkpoint, inventory, emit)
    if found is None:
        return None
    if found.epsilon not in (None, stock := _EPSILON[inventory.family]):
        raise UserError(
            f"has layer norms with epsilon {found.epsilon}, not {stock}", found.source, hint=_HINT
        )
    if inventory.family == "gpt2" and found.gelu != "tanh":
        raise UserError(f"has the {found.gelu} GELU, and GPT-2 has the tanh form", found.source, hint=_HINT)
    return found.gelu


def require_loadable(checkpoint: Checkpoint, inventory: Inventory, emit: events.Emit) -> Activation | None:
    """Refuse weights that no configuration of ferry's Flax models fits. Returns what is recorded of them."""
    unknown = [name for name in inventory.names(Kind.UNKNOWN) if name.startswith(_SCOPE[inventory.family])]
    # A tensor under a weight's own name is a slot or a moving average.
    if extra := [name for name in unknown if name.rpartition("/")[0] not in checkpoint]:
        raise UserError(f"has weights that ferry's model lacks: {some(extra)}", checkpoint.path, hint=_HINT)
    found = activations.recorded(checkpoint, inventory, emit)
    if found and not found.gelu and found.name != getattr(inventory.config, "hidden_act", None):
        raise UserError(f"has {found.name} where ferry's model has GELU", found.source, hint=_HINT)
    return found
