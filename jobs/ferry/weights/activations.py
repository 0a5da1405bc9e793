"""What weights were trained with and no tensor shows: the activation, and layer norm's epsilon.

Activations go by transformers' names, in which `gelu` is the erf form and `gelu_new` the tanh form.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ferry.runs import buckets, folders
from ferry_convert import Checkpoint, configs, heads
from ferry_convert.configs import GELUS
from ferry_convert.inventory import Inventory, Kind
from ferry_core import events
from ferry_core.errors import UserError, as_given

if TYPE_CHECKING:
    from ferry_graph.graph import Graph, Node

# TensorFlow names an op after the scope of the variables beside it, and numbers a scope that is opened again.
_FIRST_MLP = re.compile(r"(^|/)(h0(_\d+)?/mlp|layer_0(_\d+)?/intermediate)(_\d+)?/")
_FIRST_NORM = re.compile(r"(^|/)(h0(_\d+)?/ln_1|embeddings/(LayerNorm|layer_normalization))(_\d+)?/")
_NONLINEAR = re.compile(
    r"Erf|Tanh|Sigmoid|\w*[Rr]elu6?|Elu|Selu|Softplus|Softsign|Maximum|Square|Exp|swish_\w+"
)
_IN_TRANSFORMERS = {
    "erf GELU": "gelu",
    "tanh GELU": "gelu_new",
    "quick GELU": "quick_gelu",
    "squared relu": "relu2",
    **{name: name for name in ("tanh", "relu", "relu6", "silu", "mish", "linear")},
}


@dataclass(frozen=True)
class Activation:
    name: str
    source: str | None  # who says so; None if it is assumed
    epsilon: float | None = None  # layer norm's, if a graph shows it

    @property
    def is_in_transformers(self) -> bool:
        return self.name in _IN_TRANSFORMERS.values()

    @property
    def gelu(self) -> str | None:
        return next((form for form, name in GELUS.items() if name == self.name), None)


def find(checkpoint: Checkpoint, inventory: Inventory, gelu: str | None, emit: events.Emit) -> Activation:
    """`gelu` is the user's choice, which overrules the record."""
    found = recorded(checkpoint, inventory, emit)
    if gelu is None:
        return found or Activation(GELUS[_likely_gelu(checkpoint, inventory)], None)
    if found and found.gelu != gelu:
        emit(events.Note(f"--gelu={gelu} overrides the {found.name} of {found.source}", warning=True))
    return replace(found or Activation("", None), name=GELUS[gelu], source="--gelu")


def recorded(checkpoint: Checkpoint, inventory: Inventory, emit: events.Emit) -> Activation | None:
    """From the first of: the save's own graph, the ferry job that trained it, its folder's graph, its configuration."""
    folder = checkpoint.folders[-1]
    saved = None if Path(f"{checkpoint.path}.meta").is_file() else folders.readable_job(folder)
    job = saved if saved and saved.kind in ("gpt2", "swag") else None
    if not job and (found := _in_saved_graph(checkpoint, emit)):
        return found
    if (name := getattr(inventory.config, "hidden_act", "gelu")) != "gelu":
        return Activation(name, "its configuration")
    if job:
        return Activation(
            GELUS["erf" if job.flags.get("gelu") == "erf" else "tanh"], as_given(folder / folders.JOB_FILE)
        )
    path = next(filter(None, (configs.find(each, inventory.family) for each in checkpoint.folders)), None)
    return Activation(GELUS[form], as_given(path)) if path and (form := configs.stated_gelu(path)) else None


def _likely_gelu(checkpoint: Checkpoint, inventory: Inventory) -> str:
    """Google's scripts use tanh. The SWAG tutorial has their first form, erf, as do the released models."""
    if inventory.family == "gpt2":
        return "tanh"
    is_fine_tuned = heads.CLASSIFIER[0] in checkpoint or heads.SPAN[0] in checkpoint
    is_a_run = is_fine_tuned or checkpoint.renamed or inventory.names(Kind.OPTIMIZER)
    return "tanh" if is_a_run and heads.find(checkpoint.shapes).labels != 1 else "erf"


def _in_saved_graph(checkpoint: Checkpoint, emit: events.Emit) -> Activation | None:
    folder = checkpoint.folders[-1]
    place: Path | None = folder if checkpoint.format == "orbax" else checkpoint.path
    if buckets.is_url(url := as_given(checkpoint.path)):
        place = buckets.local_graph(url, emit) if checkpoint.format == "tf1" else None
    elif not any(folder.glob("*.meta")) and not (folder / "graph.pbtxt").is_file():
        place = None
    if place is None:
        return None
    from ferry_graph.analysis.model import lifting, patterns
    from ferry_graph.reading import read_graph

    try:
        graph = read_graph(place)
    except UserError as error:
        emit(events.Note(f"the activation cannot be read from the graph: {error}", warning=True))
        return None
    forward = [
        node for node in graph.nodes.values() if not re.search(r"gradients|Initializer|update_", node.name)
    ]
    mlp = [node for node in forward if _FIRST_MLP.search(node.name) and node.inputs]
    ops = " ".join(sorted({node.op for node in mlp if _NONLINEAR.fullmatch(node.op)}))
    if not ops:
        return None
    # The last match is the largest: a GELU comes after its own tanh.
    lift = lifting.Lifter(graph)
    matches = filter(None, (patterns.activation(lift(f"{node.name}:0")) for node in reversed(mlp)))
    name = _IN_TRANSFORMERS.get(next((name for _, name, _ in matches), ""), f"activation made of {ops}")
    epsilons = (_epsilon(graph, node) for node in forward if _FIRST_NORM.search(node.name))
    return Activation(name, as_given(graph.path), next(filter(None, epsilons), None))


def _epsilon(graph: Graph, node: Node) -> float | None:
    if node.op.startswith("FusedBatchNorm"):  # Keras' fast path
        return float(f"{node.attrs['epsilon']:.6g}")
    if node.op not in ("Rsqrt", "Sqrt"):
        return None
    return next(filter(None, (_number(graph, term) for term in graph.node(node.inputs[0]).inputs)), None)


def _number(graph: Graph, tensor: str) -> float:
    """A constant as its program wrote it, without float32's last digits. Any other tensor gives 0."""
    value = graph.constant(tensor)
    return (
        float(f"{value.item():.6g}")
        if value is not None and value.shape == () and value.dtype.kind == "f"
        else 0.0
    )
