"""What `--model_name` means: a folder under `models/`, any folder, or a model to download."""

from __future__ import annotations

import difflib
import hashlib
import os
from pathlib import Path

from filelock import FileLock

from ferry.backends.cache import cache_folder
from ferry_convert import Checkpoint, bundle, configs, families, hub, open_model, progress, vocabulary
from ferry_convert.heads import POOLER
from ferry_convert.inventory import Inventory, Kind, classify
from ferry_core import events, files, textfiles
from ferry_core.errors import UserError, as_given, some
from ferry_core.gpt2.hparams import Hparams
from ferry_core.swag.config import BertConfig

MODELS = Path("models")
PREFIX = {"gpt2": "model.ckpt", "bert": "bert_model.ckpt"}

Name = str | os.PathLike[str]


def gpt2_folder(model_name: Name, emit: events.Emit = events.ignore) -> Path:
    return local_folder(model_name) or _download(os.fspath(model_name), MODELS, emit, wanted="gpt2")


def bert_folder(model_name: Name, emit: events.Emit = events.ignore) -> Path:
    return local_folder(model_name) or _download(os.fspath(model_name), MODELS, emit, wanted="bert")


def any_folder(model_name: Name, emit: events.Emit = events.ignore) -> Path:
    return local_folder(model_name) or _download(os.fspath(model_name), MODELS, emit, wanted=None)


def open_weights(name: Name, emit: events.Emit = events.ignore) -> Checkpoint:
    """A checkpoint's path, or else a model's name."""
    is_path = any(Path(f"{os.fspath(name)}{end}").expanduser().exists() for end in ("", ".index", ".orbax"))
    return open_model(name if is_path else any_folder(name, emit), emit)


def download(model_name: str, models_dir: Name = MODELS, *, on_event: events.Emit = events.ignore) -> Path:
    """Make `models_dir/model_name` in OpenAI's or Google's layout from the Hub's weights, and return it.

    A model that is already there is left as it is.
    """
    return _download(model_name, Path(models_dir), on_event, wanted=None)


def gpt2_vocabulary(model_name: Name, emit: events.Emit = events.ignore) -> Path:
    """A folder with `encoder.json` and `vocab.bpe`. No weights are fetched."""
    folder = local_folder(model_name)
    absent = [name for name in vocabulary.OPENAI_FILES if not (folder and (folder / name).is_file())]
    if folder and not absent:
        return folder
    found = find_vocabulary(model_name, "gpt2", emit)
    if found is None:
        # Half of OpenAI's pair is not another kind of vocabulary.
        if folder and len(absent) == 2 and (foreign := vocabulary.foreign([folder], "gpt2")):
            raise foreign.refusal()
        raise UserError(f"has no {' or '.join(absent)}", folder, hint="name a GPT-2 model's folder")
    cached = cache_folder("vocabularies") / hashlib.sha256(repr(found).encode()).hexdigest()[:16]
    if not all((cached / name).is_file() for name in vocabulary.OPENAI_FILES):
        found.write(cached)
    return cached


def read_hparams(folder: Path) -> Hparams:
    """From `hparams.json`, or else from the Hub's `config.json`."""
    return configs.read_gpt2(_config_file(Path(folder), "gpt2"))


def read_bert_config(folder: Path) -> BertConfig:
    """From `bert_config.json`, or else from the Hub's `config.json`."""
    return configs.read_bert(_config_file(Path(folder), "bert"))


def stated_config(model_name: Name, family: str, emit: events.Emit = events.ignore) -> configs.Stated:
    """A model's sizes. No weights are fetched, and for a stock model nothing is."""
    name, stock = os.fspath(model_name), families.BY_NAME[family].stock
    folder = local_folder(name)
    if folder is None and name in stock:
        return configs.Stated(stock[name], f"the stock {name}")
    path = _config_file(folder, family) if folder else hub.fetch_config(_repository(name, MODELS), emit)
    return configs.Stated(configs.read(path, family), as_given(path) if folder else f"the Hub's {name}")


def take_inventory(
    checkpoint: Checkpoint, model_name: str | None, n_head: int | None, emit: events.Emit
) -> Inventory:
    """Classify a checkpoint, with the help of the model that it was trained from."""
    family = families.recognise(checkpoint.shapes)
    model = stated_config(model_name, family.name, emit) if model_name and family else None
    inventory = classify(checkpoint, n_head, model)
    for warning in inventory.warnings:
        emit(events.Note(warning, warning=True))
    has_pooler = any(name in checkpoint or name in inventory.missing for name in POOLER)
    if family is families.BERT and not has_pooler:
        emit(
            events.Note(
                f"{as_given(checkpoint.path)} has no pooler, which only heads on whole sequences need"
            )
        )
    return inventory


def find_vocabulary(
    model_name: Name, family: str, emit: events.Emit = events.ignore
) -> vocabulary.Vocabulary | None:
    """A model's vocabulary, unless its folder has none. No weights are fetched."""
    if folder := local_folder(model_name):
        return vocabulary.find(folder, family)
    repo = _repository(os.fspath(model_name), MODELS)
    if repo.startswith(hub.REPOSITORIES["117M"]):  # OpenAI's four sizes share one
        repo = hub.REPOSITORIES["117M"]
    return hub.fetch_vocabulary(repo, family, emit)


def local_folder(model_name: Name) -> Path | None:
    """The folder that `model_name` names on this machine, if there is one."""
    name = os.fspath(model_name)
    if not name:
        raise UserError("the model's name is empty")
    if _is_filled(MODELS / name):
        return MODELS / name
    folder = Path(name).expanduser()
    return folder if _is_filled(folder) else None


def _is_filled(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def _config_file(folder: Path, family: str) -> Path:
    path = configs.find(folder, family)
    if path is None:
        raise UserError(
            "there is no such file",
            folder / configs.OWN_FILE[family],
            hint="copy it from the model that this one was trained from",
        )
    return path


def _repository(name: str, models_dir: Path) -> str:
    """A mistyped path is refused here, and never sent to the Hub."""
    if Path(name).is_file():
        files.check_not_a_pointer(name)
        raise UserError("is a file, and a model is a folder", name)
    repo = hub.repository(name)
    owner = name.partition("/")[0]
    if repo and not (owner != name and (owner == MODELS.name or Path(owner).is_dir())):
        return repo
    known = [*hub.REPOSITORIES, *(path.name for path in models_dir.glob("[!.]*/"))]
    near = difflib.get_close_matches(name, known, n=1)
    raise UserError(
        f"there is no model {name}: no such folder holds one, here or under {models_dir}/",
        hint=f"did you mean {near[0]}?"
        if near
        else "try 117M, uncased_L-12_H-768_A-12 or a Hub id, OWNER/NAME",
    )


def _download(name: str, models_dir: Path, emit: events.Emit, wanted: str | None) -> Path:
    repo, folder = _repository(name, models_dir), models_dir / name
    if not _is_filled(folder):
        config_file = hub.fetch_config(repo, emit)
        family = _family(config_file, repo, wanted)
        stated = configs.Stated(configs.read(config_file, family), repo)  # refuses before the long download
        tokens = hub.fetch_vocabulary(repo, family, emit)
        weights = open_model(hub.fetch_weights(repo, emit))
        with FileLock(_lock_file(folder)):
            if not _is_filled(folder):  # unless another process made it meanwhile
                emit(events.Note(f"making {folder} from the Hub's {repo}"))
                _write_model(folder, weights, stated, tokens, configs.stated_gelu(config_file), emit)
                return folder
    _check_existing(folder, emit)
    return folder


def _check_existing(folder: Path, emit: events.Emit) -> None:
    """OpenAI's script downloads in place, so when interrupted it leaves a folder that only looks whole."""
    try:
        checkpoint = open_model(folder)
        inventory = classify(checkpoint)
        inventory.require_config()
        if vocabulary.find(folder, inventory.family) is None:
            raise UserError("has no vocabulary", folder)
        for _ in progress.reporting(checkpoint, f"checking {folder}", emit).values():
            pass
    except UserError as error:
        raise UserError(
            error.cause, error.path, error.line, f"delete {folder} to download it again"
        ) from None
    emit(events.Note(f"{folder} is already there, and whole"))


def _family(config_file: Path, repo: str, wanted: str | None) -> str:
    family = textfiles.read_json(config_file).get("model_type")
    allowed = (wanted,) if wanted else tuple(PREFIX)
    if family not in allowed:
        raise UserError(f"the Hub's {repo} is a {family or 'nameless'} model, not {' or '.join(allowed)}")
    return family


def _lock_file(folder: Path) -> Path:
    locks = cache_folder("locks")
    locks.mkdir(parents=True, exist_ok=True)
    return locks / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]


def _write_model(
    folder: Path,
    source: Checkpoint,
    stated: configs.Stated,
    tokens: vocabulary.Vocabulary,
    gelu: str | None,
    emit: events.Emit,
) -> None:
    inventory = classify(source, model=stated)
    config = inventory.require_config()
    if unknown := inventory.names(Kind.UNKNOWN):
        emit(events.Note(f"left out, since TF1's model lacks them: {some(unknown)}", warning=True))
    lazy = {name: source.lazy[name].as_float32() for name in inventory.names(Kind.WEIGHT)}
    weights = progress.reporting(source.holding(lazy), f"writing {folder}", emit)
    for killed in folder.parent.glob(f".{folder.name}.*.tmp"):
        files.remove(killed)
    with files.replacing(folder) as scratch:
        write_folder(scratch, weights, inventory.family, config, tokens, gelu)


def write_folder(
    folder: Path,
    weights: Checkpoint,
    family: str,
    config: configs.Config,
    tokens: vocabulary.Vocabulary | vocabulary.Foreign | None,
    gelu: str | None = None,
) -> None:
    """A model in OpenAI's or Google's layout."""
    bundle.write(folder / PREFIX[family], weights)
    bundle.write_state_file(folder / PREFIX[family])
    configs.write(folder, config, gelu)
    if tokens:
        tokens.write(folder)
