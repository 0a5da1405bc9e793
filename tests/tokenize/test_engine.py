import functools
import sys
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gigatoken
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferry_core.textfiles import to_utf8
from ferry_tokenize import engine
from ferry_tokenize.bpe import WORD
from ferry_tokenize.encoding import encode
from ferry_tokenize.options import Mode
from support.encoders import gpt2, tiny

TRICKY = [*" \n\t\r\f\x1c\x85\xa0\u3000'|1²aZé你!\0\udbc0", "'s", "'ll", "'RE", "<|endoftext|>", " the"]
TEXT = st.lists(st.sampled_from(TRICKY) | st.characters(exclude_categories=["Cn"]), max_size=40).map("".join)


@functools.cache
def _engine():
    return engine.Engine(gpt2())


def fast(text):
    ids = _engine().encode(to_utf8(text)).tolist()
    assert _engine().failure is None
    return ids


@given(TEXT)
def test_the_engine_agrees_with_the_plain_encoder(text):
    assert fast(text) == gpt2().encode(text)
    with mock.patch.object(engine, "_LONG_BYTES", 0):  # long texts take another route
        assert fast(text) == gpt2().encode(text)


def test_they_split_words_alike_around_every_assigned_character():
    characters = (chr(code) for code in range(0x20000))
    text = "".join(f"a{c}1{c}!{c}" for c in characters if unicodedata.category(c) not in ("Cn", "Cs", "Co"))
    assert list(gigatoken.pretokenizer(text.encode())) == [word.encode() for word in WORD.findall(text)]


def test_they_agree_on_32_languages(public_data):
    text = "".join(path.read_text("utf-8")[:2000] for path in sorted((public_data / "text/udhr").iterdir()))
    assert fast(text) == gpt2().encode(text)
    assert gpt2().decode(fast(text)) == text


@pytest.mark.parametrize("character", "a^ \n")
def test_a_very_long_run_is_encoded_exactly(character):
    """A quadratic merge would take hours here."""
    assert fast(character * 50_001 + "x") == gpt2().encode(character * 50_001 + "x")
    assert gpt2().decode(fast(character * 10**6 + "x")) == character * 10**6 + "x"


@pytest.mark.parametrize(("growth", "builds"), [(1 << 40, 1), (-(1 << 40), 3)])
def test_the_word_cache_is_dropped_only_when_the_process_has_grown(monkeypatch, growth, builds):
    built, build = [], gigatoken.Tokenizer.from_json
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", lambda data: built.append(1) or build(data))
    monkeypatch.setattr(engine, "MAX_GROWTH_BYTES", growth)
    monkeypatch.setattr(engine, "MIN_BYTES_PER_BUILD", 20)
    bounded = engine.Engine(tiny())
    for _ in range(6):
        assert bounded.encode(b"ten bytes.").tolist() == tiny().encode("ten bytes.")
        bounded.bound_memory()
    assert len(built) == builds


def test_threads_lose_their_caches_in_turn(monkeypatch):
    builders, build = [], gigatoken.Tokenizer.from_json
    monkeypatch.setattr(
        gigatoken.Tokenizer, "from_json", lambda data: builders.append(threading.get_ident()) or build(data)
    )
    monkeypatch.setattr(engine, "MAX_GROWTH_BYTES", -(1 << 40))
    monkeypatch.setattr(engine, "MIN_BYTES_PER_BUILD", 20)
    bounded = engine.Engine(tiny())
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread in (first, second) * 3:
            thread.submit(bounded.encode, b"ten bytes.").result()
            bounded.bound_memory()
    assert builders == builders[:2] * 2


@pytest.mark.parametrize("fault", ["missing", "panic"])
def test_the_plain_encoder_takes_over_and_says_so(monkeypatch, fault):
    class PanicException(BaseException):
        pass

    def panic(self, data):
        raise PanicException("index out of bounds")

    if fault == "missing":
        monkeypatch.setitem(sys.modules, "gigatoken", None)
    else:
        monkeypatch.setattr(gigatoken.Tokenizer, "encode", panic)
    notes = []
    (ids,) = encode([b"some", b" words"], tiny(), Mode(), notes.append)
    assert ids.tolist() == tiny().encode("some words")
    assert [note.warning and "slow encoder" in note.text for note in notes] == [True]
