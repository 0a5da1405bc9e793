"""The Hub's `model.safetensors`, whole or in shards, and its names for TF1's tensors."""

from __future__ import annotations

import enum
import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from ferry_convert.checkpoint import BFLOAT16, Checkpoint, LazyTensor, Tensors, plain, raw_bytes, reading
from ferry_core import files
from ferry_core.errors import UserError

WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"

_WHAT = "a safetensors file"
_DTYPES = {"BF16": BFLOAT16, "BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_HEADER_BYTES_PER_TENSOR = 256  # beyond its name


class Layout(enum.Enum):
    """How TF1's tensor differs from the Hub's."""

    SAME = enum.auto()
    LEADING_ONE = enum.auto()  # GPT-2's [1, in, out] against [in, out]
    TRANSPOSED = enum.auto()  # BERT's [in, out] against [out, in]


def _table() -> list[tuple[str, str, Layout]]:
    """Rows of TF1's name, the Hub's name and the layout. `{}` stands for a layer's number."""
    rows = []

    def add(scope: str, hub_scope: str, leaves: tuple[str, str], layout: Layout = Layout.SAME) -> None:
        rows.append((f"{scope}/{leaves[0]}", f"{hub_scope}.weight", layout))
        rows.append((f"{scope}/{leaves[1]}", f"{hub_scope}.bias", Layout.SAME))

    def gpt2(scope: str) -> tuple[str, str]:
        return f"model/{scope}", "transformer." + scope.replace("h{}", "h.{}").replace("/", ".")

    def bert(scope: str) -> tuple[str, str]:
        return scope, scope.replace("layer_{}", "layer.{}").replace("/", ".")

    for scope in ("h{}/ln_1", "h{}/ln_2", "ln_f"):
        add(*gpt2(scope), ("g", "b"))
    for scope in ("h{}/attn/c_attn", "h{}/attn/c_proj", "h{}/mlp/c_fc", "h{}/mlp/c_proj"):
        add(*gpt2(scope), ("w", "b"), Layout.LEADING_ONE)

    layer, masked_lm = "bert/encoder/layer_{}", "cls/predictions/transform"
    outputs = (f"{layer}/attention/output", f"{layer}/output", masked_lm)
    for scope in (*outputs, "bert/embeddings"):
        add(*bert(f"{scope}/LayerNorm"), ("gamma", "beta"))
    for scope in (*outputs, f"{layer}/intermediate", "bert/pooler"):
        add(*bert(f"{scope}/dense"), ("kernel", "bias"), Layout.TRANSPOSED)
    for part in ("query", "key", "value"):
        add(*bert(f"{layer}/attention/self/{part}"), ("kernel", "bias"), Layout.TRANSPOSED)
    add(*bert("cls/seq_relationship"), ("output_weights", "output_bias"))
    add("cls/squad", "qa_outputs", ("output_weights", "output_bias"))

    tables = [gpt2("wte"), gpt2("wpe")]
    tables += [bert(f"bert/embeddings/{kind}_embeddings") for kind in ("word", "position", "token_type")]
    return [
        *rows,
        *((name, f"{hub_name}.weight", Layout.SAME) for name, hub_name in tables),
        ("cls/predictions/output_bias", "cls.predictions.bias", Layout.SAME),
        ("output_weights", "classifier.weight", Layout.SAME),
        ("output_bias", "classifier.bias", Layout.SAME),
    ]


_TO_HUB = {name: (hub_name, layout) for name, hub_name, layout in _table()}
_TO_TF1 = {hub_name: (name, layout) for name, hub_name, layout in _table()}
_LAYER = re.compile(r"(?<=/h)\d+|(?<=layer[_.])\d+|(?<=\bh\.)\d+")

# Constants that transformers makes for itself.
BUFFER = re.compile(r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias|(bert\.)?embeddings\.position_ids")
# Output layers that TF1's models tie to another weight.
TIED = {
    "lm_head.weight": "model/wte",
    "cls.predictions.decoder.weight": "bert/embeddings/word_embeddings",
    "cls.predictions.decoder.bias": "cls/predictions/output_bias",
}


def to_hub(name: str) -> tuple[str, Layout]:
    """A name that neither model has stays as it is."""
    return _translate(name, _TO_HUB) or (name, Layout.SAME)


def to_tf1(hub_name: str) -> tuple[str, Layout]:
    """Early uploads call a norm's weights gamma and beta, and a model without a head has no prefix."""
    modern = hub_name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    for prefix in ("", "transformer.", "bert."):
        if found := _translate(prefix + modern, _TO_TF1):
            return found
    return hub_name, Layout.SAME


def _translate(name: str, table: dict[str, tuple[str, Layout]]) -> tuple[str, Layout] | None:
    found = table.get(_LAYER.sub("{}", name)) if "{" not in name else None
    return (found[0].format(*_LAYER.findall(name)), found[1]) if found else None


def shard_names(index: Path) -> list[str]:
    with reading(index, "an index of shards", AttributeError, KeyError, TypeError, ValueError):
        return sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})


def shards(path: Path) -> list[Path]:
    return [path.parent / name for name in shard_names(path)] if path.suffix == ".json" else [path]


def read(path: Path) -> Checkpoint:
    stored = {key: tensor for shard in shards(path) for key, tensor in _stored_tensors(shard).items()}
    return in_tf1_names(path, "hf", stored)


def in_tf1_names(path: Path, format: str, stored: dict[str, LazyTensor]) -> Checkpoint:
    """`stored` has the names and layouts of transformers' PyTorch classes."""
    skipped = {key: "a constant, not a weight" for key in stored if BUFFER.fullmatch(key)}
    lazy = {}
    for key in sorted(stored.keys() - skipped.keys() - TIED.keys()):
        name, layout = to_tf1(key)
        lazy[name] = _in_tf1_layout(stored[key], layout)
    for key, name in TIED.items():
        if key in stored and name in lazy:
            lazy[name] = replace(lazy[name], read=partial(_read_tied, path, key, stored[key], lazy[name]))
            skipped[key] = f"a copy of {name}"
        elif key in stored:  # of two tied weights a writer may keep either, but other models use the name too
            family = name.partition("/")[0]
            lazy[name if any(other.startswith(f"{family}/") for other in lazy) else key] = stored[key]
    return Checkpoint(path, format, lazy, skipped)


def _stored_tensors(path: Path) -> dict[str, LazyTensor]:
    tensors = {}
    with reading(path, _WHAT, SafetensorError), safe_open(path, "numpy") as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            view = file.get_slice(key)
            if view.get_dtype() not in _DTYPES:
                raise UserError(f"{key} is stored as {view.get_dtype()}, which ferry does not read", path)
            load = partial(_read_tensor, path, key)
            tensors[key] = LazyTensor(tuple(view.get_shape()), _DTYPES[view.get_dtype()], load)
    return tensors


def _read_tensor(path: Path, key: str) -> np.ndarray:
    # Opened anew each time: the pages of a mapping that stayed open would add up to the whole file.
    with reading(path, _WHAT, SafetensorError), safe_open(path, "numpy") as file:
        return file.get_tensor(key)


def _read_tied(path: Path, key: str, copy: LazyTensor, original: LazyTensor) -> np.ndarray:
    array = original.read()
    if not np.array_equal(raw_bytes(array), raw_bytes(plain(copy.read()))):
        raise UserError(f"{key} is a weight of its own, but GPT-2 and BERT tie it to another", path)
    return array


def _in_tf1_layout(tensor: LazyTensor, layout: Layout) -> LazyTensor:
    if layout is Layout.LEADING_ONE:
        return tensor.reshaped((1, *tensor.shape))
    return tensor.transposed() if layout is Layout.TRANSPOSED else tensor


def _in_hub_layout(array: np.ndarray, layout: Layout) -> np.ndarray:
    if layout is Layout.LEADING_ONE:
        return array.squeeze(0)
    return plain(array.T) if layout is Layout.TRANSPOSED else array


def write(path: Path, tensors: Tensors) -> None:
    """Write `path` if it ends in `.safetensors`, else `model.safetensors` in that folder.

    The library's writer wants every tensor in memory. The format lets a header end in spaces, so this one
    leaves room for it, streams the tensors, and fills it in last.
    """
    keys = {name: to_hub(name) for name in sorted(tensors)}
    room = 64 + sum(len(json.dumps(key)) + _HEADER_BYTES_PER_TENSOR for key, _ in keys.values())
    room += -room % 8
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    target = path if path.suffix == ".safetensors" else path / WEIGHTS
    with files.replacing(target) as scratch, scratch.open("wb") as file:
        file.seek(8 + room)
        offset = 0
        for name, (key, layout) in keys.items():
            array = _in_hub_layout(plain(tensors[name]), layout)
            span = [offset, offset + array.nbytes]
            header[key] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
            offset += file.write(raw_bytes(array).data)
        file.seek(0)
        file.write(room.to_bytes(8, "little") + json.dumps(header).encode().ljust(room))
