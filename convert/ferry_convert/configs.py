"""The file beside a checkpoint that states a model's sizes: OpenAI's, Google's, the Hub's or nanoGPT's."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from ferry_convert.heads import Head
from ferry_convert.vocabulary import BytePairs, Vocabulary
from ferry_core import files, textfiles
from ferry_core.errors import UserError, as_given
from ferry_core.gpt2.hparams import LIMITS, Hparams
from ferry_core.swag.config import TANH_GELUS, BertConfig

Config = Hparams | BertConfig

HUB_FILE = "config.json"
OWN_FILE = {"gpt2": "hparams.json", "bert": "bert_config.json"}
GELUS = {"erf": "gelu", "tanh": TANH_GELUS[0]}  # each form's name in transformers

# jax-nanoGPT cuts query, key and value along the head axis, so it computes a third of the heads it is told.
NANO_HEADS_PER_HEAD = 3
NANO_READING = ", of whose heads jax-nanoGPT computes a third"

_GPT2_KEYS = {"n_vocab": ("n_vocab", "vocab_size"), "n_ctx": ("n_positions", "n_ctx", "block_size")}
# Settings of the Hub's classes that change the arithmetic, with the values that TF1's models have.
_FIXED: dict[str, dict[str, tuple[Any, ...]]] = {
    "gpt2": {
        "model_type": ("gpt2",),
        "activation_function": TANH_GELUS,
        "layer_norm_epsilon": (1e-5,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "bert": {
        "model_type": ("bert",),
        "layer_norm_eps": (1e-12,),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
    },
}


@dataclasses.dataclass(frozen=True)
class Stated:
    """A configuration, and who says so."""

    config: Config
    source: str


def find(folder: Path, family: str) -> Path | None:
    return next((path for name in (OWN_FILE[family], HUB_FILE) if (path := folder / name).is_file()), None)


def stated_in(folder: Path, family: str) -> Stated | None:
    path = find(folder, family)
    if path is None:
        return None
    if path.name == HUB_FILE and {"n_head", "num_attention_heads"}.isdisjoint(textfiles.read_json(path)):
        return None  # many programs call their settings config.json
    return Stated(read(path, family), as_given(path) + NANO_READING * _is_nanos(path))


def read(path: Path, family: str) -> Config:
    return read_gpt2(path) if family == "gpt2" else read_bert(path)


def read_gpt2(path: Path) -> Hparams:
    """No size has a default: a guessed head count loads cleanly and computes something else."""
    given = _checked(path, "gpt2")
    sizes = {}
    for field in LIMITS:
        value = next((given[key] for key in _GPT2_KEYS.get(field, (field,)) if key in given), None)
        if value is None:
            raise UserError(f"is not a GPT-2 configuration: it lacks {field}", path)
        sizes[field] = int(value) if isinstance(value, float) and value.is_integer() else value
    try:
        hparams = Hparams(**sizes)
        return _as_nano_computes(hparams) if _is_nanos(path) else hparams
    except UserError as error:
        raise UserError(error.cause, path) from None


def read_bert(path: Path) -> BertConfig:
    _checked(path, "bert")
    return BertConfig.read(path)


def stated_gelu(path: Path) -> str | None:
    """The form of GELU that a configuration names. In Google's own files, `gelu` stands for either."""
    given = textfiles.read_json(path)
    name = given.get("hidden_act", given.get("activation_function"))
    if name in TANH_GELUS:
        return "tanh"
    if given.get("gelu") in tuple(GELUS):
        return given["gelu"]
    return "erf" if name == "gelu" and "model_type" in given else None


def _is_nanos(path: Path) -> bool:
    return any(path.parent.glob("*.msgpack")) and "block_size" in textfiles.read_json(path)


def _as_nano_computes(hparams: Hparams) -> Hparams:
    if hparams.n_head % NANO_HEADS_PER_HEAD:
        raise UserError(
            f"jax-nanoGPT cannot have trained with n_head {hparams.n_head}, which 3 does not divide"
        )
    return dataclasses.replace(hparams, n_head=hparams.n_head // NANO_HEADS_PER_HEAD)


def _checked(path: Path, family: str) -> dict[str, Any]:
    given = textfiles.read_json(path)
    for key, allowed in _FIXED[family].items():
        if given.get(key) not in (None, *allowed):
            raise UserError(f"has {key} {given[key]!r}, and ferry's {family} model has {allowed[0]!r}", path)
    return given


def write(folder: Path, config: Config, gelu: str | None = None) -> None:
    """OpenAI's `hparams.json`, or Google's `bert_config.json`, whose reader lets the key `gelu` be."""
    family = "gpt2" if isinstance(config, Hparams) else "bert"
    form = {"gelu": gelu} if gelu and family == "bert" else {}
    files.write_json(folder / OWN_FILE[family], dataclasses.asdict(config) | form)


def write_for_hub(
    folder: Path,
    config: Config,
    head: Head,
    tokens: Vocabulary | None,
    activation: str,
    epsilon: float | None,
) -> None:
    """The `config.json` with which transformers computes what TF1 does, and the tokenizer's files."""
    family = "gpt2" if isinstance(config, Hparams) else "bert"
    fixed = {key: allowed[0] for key, allowed in _FIXED[family].items()}
    if isinstance(config, Hparams):
        end_of_text = tokens.ids.get(tokens.end_of_text or "") if isinstance(tokens, BytePairs) else None
        own = _hub_gpt2(config, end_of_text) | {"activation_function": activation}
    else:
        own = dataclasses.asdict(config) | {"hidden_act": activation}
    own["architectures"] = [head.architecture]
    if head.labels:
        own["num_labels"] = head.labels
    if not head.is_tied:
        own["tie_word_embeddings"] = False
    if epsilon:
        own["layer_norm_epsilon" if family == "gpt2" else "layer_norm_eps"] = epsilon
    files.write_json(folder / HUB_FILE, fixed | own)
    if tokens:
        tokens.write_for_hub(
            folder, config.n_ctx if isinstance(config, Hparams) else config.max_position_embeddings
        )


def _hub_gpt2(hparams: Hparams, end_of_text: int | None) -> dict[str, Any]:
    sizes = dataclasses.asdict(hparams)
    return {
        "vocab_size": sizes.pop("n_vocab"),
        "n_positions": hparams.n_ctx,
        **sizes,
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_text,
    }
