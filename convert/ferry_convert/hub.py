"""Models from the Hugging Face Hub, by the names that OpenAI and Google gave them.

A file in the Hub's local cache is used without asking the network.
"""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ferry_convert import configs, families, vocabulary
from ferry_core import events, faults
from ferry_core.errors import JobFailed, UserError

_GPT2 = {"gpt2": ("117M", "124M"), "gpt2-medium": ("345M", "355M"), "gpt2-large": ("774M", "762M")}
_GPT2 |= {"gpt2-xl": ("1558M", "1542M")}
_BERT = {
    "bert-base-uncased": "uncased_L-12_H-768_A-12",
    "bert-base-cased": "cased_L-12_H-768_A-12",
    "bert-large-uncased": "uncased_L-24_H-1024_A-16",
    "bert-large-cased": "cased_L-24_H-1024_A-16",
    "bert-large-uncased-whole-word-masking": "wwm_uncased_L-24_H-1024_A-16",
    "bert-large-cased-whole-word-masking": "wwm_cased_L-24_H-1024_A-16",
    "bert-base-multilingual-cased": "multi_cased_L-12_H-768_A-12",
    "bert-base-multilingual-uncased": "multilingual_L-12_H-768_A-12",
    "bert-base-chinese": "chinese_L-12_H-768_A-12",
}
REPOSITORIES = {
    **{name: f"openai-community/{repo}" for repo, sizes in _GPT2.items() for name in (*sizes, repo)},
    "distilgpt2": "distilbert/distilgpt2",
    **{name: f"google/bert_{name}" for name in families.BERT.stock},  # the miniatures; the rest follow
    **{name: f"google-bert/{repo}" for repo, googles in _BERT.items() for name in (googles, repo)},
}

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*", re.ASCII)
_VOCABULARY_FILES = {
    "gpt2": (vocabulary.HUB_FILES, (vocabulary.COMBINED_FILE,)),
    "bert": ((vocabulary.WORDPIECE_FILE,), (vocabulary.COMBINED_FILE,)),
}


def repository(name: str) -> str | None:
    """The Hub id that `name` stands for, if it can stand for one."""
    return REPOSITORIES.get(name) or (name if _HUB_ID.fullmatch(name) else None)


def fetch_config(repo: str, emit: events.Emit) -> Path:
    return _fetch_one_of(repo, [(configs.HUB_FILE,)], emit)


def fetch_vocabulary(repo: str, family: str, emit: events.Emit) -> vocabulary.Vocabulary:
    path = _fetch_one_of(repo, _VOCABULARY_FILES[family], emit)
    found = vocabulary.find(path.parent, family)
    if found is None:
        raise UserError(f"is not a {family} vocabulary", path)
    return found


def fetch_weights(repo: str, emit: events.Emit) -> Path:
    """Safetensors, or else Flax's: the Hub's other weight files are pickles, or need another framework."""
    from ferry_convert import hf

    path = _fetch_one_of(repo, [(hf.WEIGHTS,), (hf.SHARD_INDEX,), ("flax_model.msgpack",)], emit)
    if path.name == hf.SHARD_INDEX:
        _fetch_one_of(repo, [hf.shard_names(path)], emit)
    return path


def _fetch_one_of(repo: str, choices: Sequence[Sequence[str]], emit: events.Emit) -> Path:
    """Fetch the first set of files that the repository has, and return the first file of that set."""
    from huggingface_hub import errors, try_to_load_from_cache

    for names in choices:
        cached = [try_to_load_from_cache(repo, name) for name in names]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0]))
    for names in choices:
        try:
            first, *_ = [download(repo, name, emit) for name in names]
        except errors.RemoteEntryNotFoundError:
            continue
        return first
    raise UserError(f"the Hub's {repo} has no {' or '.join(names[0] for names in choices)}")


def download(repo: str, name: str, emit: events.Emit, **place: Any) -> Path:
    from huggingface_hub import errors, hf_hub_download

    def warn(error: Exception) -> None:
        emit(events.Note(f"the Hub does not answer ({_reason(error)}); trying again", warning=True))

    bar = _progress_bar(f"{repo}/{name}", emit)
    try:
        return Path(faults.retrying(lambda: hf_hub_download(repo, name, tqdm_class=bar, **place), warn=warn))
    except errors.RemoteEntryNotFoundError:
        raise
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"there is no folder {repo}, and no such model on the Hub",
            hint="check the name or, for a private model, set HF_TOKEN",
        ) from None
    except Exception as error:  # the transport's own types, which change between the library's versions
        failure = f"could not download {name} of {repo}: {_reason(error)}"
        if faults.is_transient(error):
            raise faults.TransientError(
                f"{failure}; check the network, or give the model's folder"
            ) from error
        if isinstance(error, errors.LocalEntryNotFoundError) or faults.http_status(error) in (401, 403):
            raise UserError(
                f"{name} of {repo} is not in the Hub's cache, and the Hub is out of reach or refuses it",
                hint="check the name, HF_TOKEN and HF_HUB_OFFLINE, or give the model's folder",
            ) from None
        raise JobFailed(failure) from error


def _reason(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]


def _progress_bar(label: str, emit: events.Emit) -> Any:
    """A tqdm class that emits where tqdm would draw."""
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            emit(events.Progress(label, int(self.n), self.total, "bytes"))

    return Bar
