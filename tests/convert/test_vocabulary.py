import json

import pytest

from ferry_convert import vocabulary

SENTENCEPIECE = b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02"
BYTE_PAIRS = vocabulary.BytePairs({"a": 0, "b": 1, "ab": 2}, ["a b"])


def combined(**parts):
    return json.dumps({"model": {"vocab": BYTE_PAIRS.ids, "merges": BYTE_PAIRS.merges}, **parts}).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sp.model", SENTENCEPIECE),
        ("wiki-ja.vocab", b"<unk>\t0\n"),
        ("vocab.txt", b"[PAD]\n"),
        ("encoder.json", b"{}"),
        ("aitextgen-vocab.json", b"{}"),
        ("meta.pkl", b"\x80"),
        ("tokenizer.json", combined(pre_tokenizer={"type": "Metaspace"})),
        ("tokenizer.json", combined(normalizer={"type": "Lowercase"})),
    ],
)
def test_a_nearer_vocabulary_of_another_kind_is_not_passed_over(tmp_path, name, content):
    run, model = tmp_path / "run", tmp_path / "model"
    BYTE_PAIRS.write(model)
    run.mkdir()
    (run / "word2vec.model").write_bytes(b"\x80\x02cgensim")
    assert vocabulary.own([run, model], "gpt2") == BYTE_PAIRS
    (run / name).write_bytes(content)
    assert vocabulary.foreign([run, model], "gpt2").paths == (run / name,)
    assert vocabulary.foreign([model, run], "gpt2") is None


def test_of_two_kinds_in_one_folder_the_unused_one_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(combined(pre_tokenizer={"type": "ByteLevel"}))
    (tmp_path / "sp.model").write_bytes(SENTENCEPIECE)
    notes = []
    assert vocabulary.own([tmp_path], "gpt2", notes.append) == BYTE_PAIRS
    assert "sp.model is not used" in notes[0].text
