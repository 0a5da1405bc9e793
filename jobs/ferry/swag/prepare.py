"""From checked flags to everything that a back end needs. Nothing is written, except a downloaded model."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ferry.data import hub
from ferry.runs import buckets, folders, resuming
from ferry.weights import edits, models
from ferry_convert import Checkpoint, configs, open_model, vocabulary
from ferry_convert.heads import POOLER
from ferry_convert.inventory import classify
from ferry_core import checkpoints, events, files, options
from ferry_core.errors import UserError, as_given, some
from ferry_core.swag.config import ADAM_MEAN, ADAM_SQUARE, GLOBAL_STEP, HEAD, HEAD_WEIGHTS, BertConfig
from ferry_core.swag.features import Features
from ferry_core.swag.job import BASE, LARGE, Data, SwagJob
from ferry_core.swag.plan import Plan, Start, fresh_weights
from ferry_tokenize.swag_features import make_features
from ferry_tokenize.swag_rows import Question
from ferry_tokenize.swag_splits import read_splits
from ferry_tokenize.wordpiece import WordPiece

VOCABULARY_FILE = vocabulary.WORDPIECE_FILE


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    splits: Mapping[str, Features]  # of train, val and test, those that the job uses
    start: Start
    config: BertConfig  # as the model states it; the plan's has --dropout applied
    tokenizer: WordPiece
    test_ids: tuple[str, ...]  # the data set's own for the test questions, or else their positions
    digests: Mapping[str, str]  # of the questions that training reads

    def write_model_files(self, folder: Path) -> None:
        """With these, a run's folder is in Google's layout and needs no other model."""
        has_begun = bool(checkpoints.stored(folder))  # then the files that are there stay, whoever wrote them
        if not (has_begun and (folder / configs.OWN_FILE["bert"]).exists()):
            configs.write(folder, self.config)
        if not (has_begun and (folder / VOCABULARY_FILE).exists()):
            files.write_text(
                folder / VOCABULARY_FILE, "".join(f"{piece}\n" for piece in self.tokenizer.pieces)
            )


def prepare(job: SwagJob, run_folder: Path | None = None, emit: events.Emit = events.ignore) -> Prepared:
    """Read and check the inputs of what `job.actions` asks for. A checkpoint in `run_folder` is resumed."""
    questions = _read_questions(job, emit)
    given, trains = job.model.init_checkpoint, job.actions.do_train
    resumed = (
        resuming.resume_point(run_folder, "--init_checkpoint", given, trains, emit) if run_folder else None
    )
    own = run_folder if run_folder and _has_own_model(run_folder, bool(resumed)) else None
    named = job.model.model_name or (LARGE if job.model.bert_large else None)
    named = buckets.local_model(named, emit, weights=not (resumed or given))
    is_random = given is not None and given.casefold() == "false"
    source = (
        resumed.path
        if resumed
        else buckets.local_checkpoint(given, emit)
        if given and not is_random
        else None
    )
    weights = open_model(source, events.ignore if resumed else emit) if source else None
    folder = models.bert_folder(named, emit) if named else own or _model_of(weights, emit)
    if weights is None and not is_random:
        weights = open_model(folder, emit)
    if weights is not None and not resumed:
        _check_vocabulary(weights, folder, bool(named), emit)
    config, tokenizer = _read_model(folder, job.data)
    if own and own != folder:
        its_config, its_tokenizer = _read_model(own, job.data)
        if (its_config, its_tokenizer.pieces) != (config, tokenizer.pieces):
            cause = f"holds a run whose configuration or vocabulary is not that of {as_given(folder)}"
            raise UserError(cause, own, hint="drop --model_name to resume it, or choose another --output_dir")
    if tokenizer.has_capitals == job.data.do_lower_case:
        kind = "cased" if tokenizer.has_capitals else "uncased"
        advice = (
            f"the vocabulary is {kind}, so you probably want --do_lower_case={not job.data.do_lower_case}"
        )
        emit(events.Note(advice, warning=True))

    gelu = job.model.gelu
    if weights is not None and not (run_folder and folders.resumed_job(run_folder, "swag") and gelu):
        gelu = _gelu_of(weights, config, gelu, emit)
    job = options.override(job, do_lower_case=tokenizer.lower_case, gelu=gelu or job.gelu)

    plan = Plan.make(job, config, len(questions.get("train", ())))
    if weights is None:
        first = Start(None, fresh_weights(plan.weight_shapes(), plan))
    else:
        first = _resumed_start(weights, plan) if resumed else _first_start(weights, plan, emit)
    splits = {split: make_features(rows, tokenizer, job.data, emit) for split, rows in questions.items()}
    digests = {
        f"the {split} set": hashlib.sha256(
            ascii([(q.ctx, q.ctx_a, q.ctx_b, q.endings, q.label) for q in rows]).encode()
        ).hexdigest()[:32]
        for split, rows in questions.items()
        if trains and split != "test"
    }
    return Prepared(plan, splits, first, config, tokenizer, _ids(questions.get("test", []), emit), digests)


def _ids(questions: list[Question], emit: events.Emit) -> tuple[str, ...]:
    ids = tuple(question.id for question in questions)
    if any(ids) and not all(ids):
        text = f"{ids.count('')} of the test questions have no id, so the predictions leave those ids empty"
        emit(events.Note(text, warning=True))
    return ids if any(ids) else tuple(map(str, range(len(ids))))


def _has_own_model(run_folder: Path, resumed: bool) -> bool:
    """Whether a run's model files are there. Refuses a folder where they are someone else's."""
    there = [name for name in (VOCABULARY_FILE, configs.OWN_FILE["bert"]) if (run_folder / name).exists()]
    if there and not resumed and not (run_folder / folders.JOB_FILE).exists():
        cause = f"is not a run, and its {there[0]} would be overwritten"
        raise UserError(cause, run_folder, hint="choose another --output_dir")
    return resumed and len(there) == 2


def _read_questions(job: SwagJob, emit: events.Emit) -> dict[str, list[Question]]:
    actions = job.actions
    if not job.data.input_data:
        raise UserError("--input_data is required")
    asked = {"train": actions.do_train, "val": actions.predict_val, "test": actions.predict_test}
    needed = [split for split in asked if asked[split]]
    optional = ["val"] if actions.do_train and not actions.predict_val else []
    local = dataclasses.replace(job.data, input_data=_local_data(job.data.input_data, emit))
    questions = read_splits(local, needed, optional, emit)
    if actions.do_train and job.data.num_train >= 0:
        del questions["train"][job.data.num_train :]
    emit(
        events.Note("questions: " + ", ".join(f"{len(rows):,} {split}" for split, rows in questions.items()))
    )
    return questions


def _local_data(name: str, emit: events.Emit) -> str:
    return str(hub.folder(name, emit)) if hub.is_url(name) else buckets.local_dataset(name, emit)


def _read_model(folder: Path, data: Data) -> tuple[BertConfig, WordPiece]:
    config, path = models.read_bert_config(folder), folder / VOCABULARY_FILE
    found = vocabulary.find(folder, "bert")
    if not isinstance(found, vocabulary.WordPieces):
        if foreign := vocabulary.foreign([folder], "bert"):
            raise UserError(
                f"has its own vocabulary ({foreign}), and SWAG needs a WordPiece vocab.txt", folder
            )
        raise UserError("there is no such file", path, hint="copy it from the model that this one came from")
    tokenizer = WordPiece.from_lines(found.pieces, path, data.do_lower_case)
    if len(tokenizer.pieces) > config.vocab_size:
        raise UserError(
            f"has {len(tokenizer.pieces):,} pieces, and the model only {config.vocab_size:,}", path
        )
    if data.max_seq_length > config.max_position_embeddings:
        cause = (
            f"--max_seq_length={data.max_seq_length} is past its {config.max_position_embeddings} positions"
        )
        raise UserError(cause, folder, hint="lower it")
    if config.type_vocab_size < 2:
        raise UserError("has a single segment type, and a context and its ending need two", folder)
    return config, tokenizer


def _resumed_start(checkpoint: Checkpoint, plan: Plan) -> Start:
    """From a checkpoint of the run itself."""
    shapes = plan.weight_shapes()
    slots = (ADAM_MEAN, ADAM_SQUARE) if plan.job.actions.do_train else ()
    state = {f"{name}/{slot}": shape for slot in slots for name, shape in shapes.items()}
    hint = "give the --model_name that this run was trained with, or another --output_dir"
    _require(checkpoint, {**shapes, **state, GLOBAL_STEP: ()}, plan, hint)
    return Start(checkpoint.path, {}, int(checkpoint[GLOBAL_STEP]))


def _first_start(checkpoint: Checkpoint, plan: Plan, emit: events.Emit) -> Start:
    """From `--init_checkpoint` or the model's own weights, at step 0 whatever the checkpoint's was."""
    shapes = plan.weight_shapes()
    # A checkpoint from pre-training has no head, and one saved as a masked language model no pooler either.
    new = [name for name in POOLER if name not in checkpoint]
    if any(checkpoint.shapes.get(name) != shapes[name] for name in HEAD):
        new += HEAD
        if HEAD_WEIGHTS in checkpoint:
            shape = list(checkpoint.shapes[HEAD_WEIGHTS])
            emit(
                events.Note(
                    f"{as_given(checkpoint.path)}: its head {shape} is for another task; not used",
                    warning=True,
                )
            )
    kept = {name: shape for name, shape in shapes.items() if name not in new}
    _require(checkpoint, kept, plan, hint="give the --model_name that these weights belong to")
    return Start(checkpoint.path, fresh_weights(new, plan))


def _model_of(weights: Checkpoint | None, emit: events.Emit) -> Path:
    """The folder that has the configuration and vocabulary of these weights, or else the default model's."""
    for folder in () if weights is None else weights.folders:
        if configs.find(folder, "bert") and vocabulary.own([folder], "bert") is not None:
            return folder
    return models.bert_folder(BASE, emit)


def _check_vocabulary(weights: Checkpoint, model_folder: Path, is_named: bool, emit: events.Emit) -> None:
    """Only --model_name may put another vocabulary in the place of the weights' own."""
    own = vocabulary.own(weights.folders, "bert")
    if own is None or own == vocabulary.find(model_folder, "bert"):
        return
    if not is_named:
        hint = "put its bert_config.json beside it, or give --model_name"
        raise UserError(f"has another vocabulary than {as_given(model_folder)}", weights.path, hint=hint)
    way = f" ({own})" if isinstance(own, vocabulary.Foreign) else "; leave out --model_name to use it"
    text = (
        f"the vocabulary of {as_given(model_folder)} is used, but {as_given(weights.path)} has its own{way}"
    )
    emit(events.Note(text, warning=True))


def _gelu_of(weights: Checkpoint, config: BertConfig, asked: str | None, emit: events.Emit) -> str | None:
    inventory = classify(weights, model=configs.Stated(config, "the model"))
    recorded = edits.require_stock(weights, inventory, emit) if inventory.family == "bert" else None
    if recorded and recorded != (asked or "erf"):
        instead = f", and --gelu={asked} overrides that" if asked else ""
        text = f"{as_given(weights.path)} was trained with the {recorded} GELU{instead}"
        emit(events.Note(text, warning=bool(asked)))
    return asked or recorded


def _require(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], plan: Plan, hint: str) -> None:
    for name, shape in shapes.items():
        if checkpoint.shapes.get(name, shape) != shape:
            cause = f"{name} has shape {list(checkpoint.shapes[name])}, and the model's has {list(shape)}"
            raise UserError(cause, checkpoint.path, hint=hint)
    if missing := [name for name in shapes if name not in checkpoint]:
        raise UserError(f"lacks {some(missing)}", checkpoint.path, hint=hint)
    layers = plan.config.num_hidden_layers
    if any(name.startswith(f"bert/encoder/layer_{layers}/") for name in checkpoint):
        raise UserError(f"has more than the model's {layers} layers", checkpoint.path, hint=hint)
