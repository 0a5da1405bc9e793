"""A tokenizer's files, carried between OpenAI's or Google's layout and the Hub's."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ferry_core import events, files, textfiles
from ferry_core.errors import UserError, as_given
from ferry_core.tokens import END_TOKENS

OPENAI_FILES, HUB_FILES = ("encoder.json", "vocab.bpe"), ("vocab.json", "merges.txt")
WORDPIECE_FILE, COMBINED_FILE, SETTINGS_FILE = "vocab.txt", "tokenizer.json", "tokenizer_config.json"

# What SentencePiece, tokenizers, tiktoken, subword-nmt, Tensor2Tensor and nanoGPT call their files.
ANY_FILE = re.compile(
    r"[^.].*\.(model|spm|vocab|bpe|tiktoken|subwords)|(.+[-_.])?(vocab(ulary)?([-_].+)?\.(json|txt)|merges\.txt"
    r"|encoder\.json|tokenizer\.(json|pkl|pickle))|bpe\.codes|meta\.pkl",
    re.IGNORECASE,
)
_SENTENCEPIECE = re.compile(rb"\n.\n|version https://git-lfs", re.DOTALL)  # its first piece, or a pointer


@dataclass(frozen=True)
class BytePairs:
    """GPT-2's vocabulary."""

    ids: dict[str, int]
    merges: list[str]

    def __len__(self) -> int:
        return max(self.ids.values()) + 1

    @property
    def end_of_text(self) -> str | None:
        return next((token for token in END_TOKENS if token in self.ids), None)

    def write(self, folder: Path, names: tuple[str, str] = OPENAI_FILES) -> None:
        files.write_text(folder / names[0], json.dumps(self.ids))
        # OpenAI's encoder drops the first and the last line unread.
        files.write_text(folder / names[1], "\n".join(["#version: 0.2", *self.merges, ""]))

    def write_for_hub(self, folder: Path, max_length: int) -> None:
        self.write(folder, HUB_FILES)
        settings = {"tokenizer_class": "GPT2Tokenizer", "clean_up_tokenization_spaces": False}
        if self.end_of_text != END_TOKENS[0]:  # or transformers would add that token, past the model's last
            settings |= dict.fromkeys(("bos_token", "eos_token", "unk_token"), self.end_of_text)
        files.write_json(folder / SETTINGS_FILE, {**settings, "model_max_length": max_length})


@dataclass(frozen=True)
class WordPieces:
    """BERT's vocabulary."""

    pieces: list[str]

    def __len__(self) -> int:
        return len(self.pieces)

    def write(self, folder: Path) -> None:
        files.write_text(folder / WORDPIECE_FILE, "\n".join([*self.pieces, ""]))

    def write_for_hub(self, folder: Path, max_length: int) -> None:
        self.write(folder)
        # Google's layout does not record casing, but only a cased vocabulary has capitals outside `[CLS]`.
        cased = any(piece.isascii() and piece.isalpha() and not piece.islower() for piece in self.pieces)
        settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": not cased}
        files.write_json(folder / SETTINGS_FILE, {**settings, "model_max_length": max_length})


Vocabulary = BytePairs | WordPieces


@dataclass(frozen=True)
class Foreign:
    """A vocabulary that ferry cannot use, such as SentencePiece's. No other may take its place."""

    paths: tuple[Path, ...]

    def __str__(self) -> str:
        return ", ".join([as_given(self.paths[0]), *(path.name for path in self.paths[1:])])

    def refusal(self) -> UserError:
        hint = "work on token ids that its own tokenizer made; if the file is not this model's, move it away"
        return UserError(
            "is the model's own vocabulary, of a kind that ferry cannot use", self.paths[0], hint=hint
        )

    def write(self, folder: Path) -> None:
        for path in self.paths:
            if not (folder / path.name).exists():
                with files.replacing(folder / path.name) as scratch:
                    shutil.copyfile(path, scratch)


def own(
    folders: Iterable[Path], family: str, emit: events.Emit = events.ignore
) -> Vocabulary | Foreign | None:
    """The vocabulary in the first of `folders` that has one of any kind. Only None lets another stand in."""
    for folder in folders:
        found, paths = find(folder, family), _vocabulary_files(folder)
        if found is None and paths:
            return Foreign(paths)
        if found is None:
            continue
        if others := [path for path in paths if path.suffix in (".model", ".spm")]:
            text = f"{Foreign(tuple(others))} is not used, since its folder also has a {family} vocabulary"
            emit(events.Note(text, warning=True))
        return found
    return None


def foreign(folders: Iterable[Path], family: str) -> Foreign | None:
    """The model's own vocabulary, if ferry cannot use it."""
    found = own(folders, family)
    return found if isinstance(found, Foreign) else None


def _vocabulary_files(folder: Path) -> tuple[Path, ...]:
    named = (path for path in folder.glob("[!.]*") if ANY_FILE.fullmatch(path.name) and path.is_file())
    return tuple(sorted(path for path in named if path.suffix != ".model" or _is_sentencepiece(path)))


def _is_sentencepiece(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_SENTENCEPIECE.match(file.read(32)))


def find(folder: Path, family: str) -> Vocabulary | None:
    return find_byte_pairs(folder) if family == "gpt2" else _find_word_pieces(folder)


def find_byte_pairs(folder: Path) -> BytePairs | None:
    for ids, merges in (OPENAI_FILES, HUB_FILES):
        if (folder / ids).is_file() and (folder / merges).is_file():
            lines = textfiles.read_text(folder / merges).split("\n")
            pairs = [line for line in lines[lines[0].startswith("#version") :] if line.strip()]
            return BytePairs(_ids(textfiles.read_json(folder / ids), folder / ids), pairs)
    model = _combined_model(folder, "merges")
    if model is None or not _splits_as_gpt2(textfiles.read_json(folder / COMBINED_FILE)):
        return None
    pairs = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    return BytePairs(_ids(model.get("vocab"), folder / COMBINED_FILE), pairs)


def _splits_as_gpt2(tokenizer: dict) -> bool:
    """The same merges give other ids if the text is first normalized, or cut into other words."""
    words = tokenizer.get("pre_tokenizer", {"type": "ByteLevel"})
    if tokenizer.get("normalizer") or not isinstance(words, dict):
        return False
    return (
        words.get("type") == "ByteLevel"
        and not words.get("add_prefix_space")
        and words.get("use_regex", True)
    )


def _find_word_pieces(folder: Path) -> WordPieces | None:
    if (folder / WORDPIECE_FILE).is_file():
        return WordPieces(textfiles.read_text(folder / WORDPIECE_FILE).removesuffix("\n").split("\n"))
    model = _combined_model(folder, "max_input_chars_per_word")
    if model is None:
        return None
    ids = _ids(model.get("vocab"), folder / COMBINED_FILE)
    return WordPieces(sorted(ids, key=ids.__getitem__))


def _combined_model(folder: Path, telling_key: str) -> dict | None:
    """The model in `tokenizer.json`, which is all that recent transformers saves, if it is of this kind."""
    path = folder / COMBINED_FILE
    model = textfiles.read_json(path).get("model") if path.is_file() else None
    return model if isinstance(model, dict) and telling_key in model else None


def _ids(value: object, path: Path) -> dict[str, int]:
    if not isinstance(value, dict) or not value or any(type(id) is not int for id in value.values()):
        raise UserError("does not map each token to a whole number", path)
    return value
