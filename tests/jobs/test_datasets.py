import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ferry.data import datasets
from ferry_core import events, tokens
from ferry_core.errors import UserError
from ferry_tokenize import token_reader
from support.encoders import RECORDED, RECORDED_IDS, TEXTS, TINY, gpt2_folder, tiny


@pytest.fixture(autouse=True)
def own_cache(workdir, monkeypatch):
    monkeypatch.setenv("FERRY_CACHE", str(workdir / ".cache"))


def chunks(dataset, vocabulary=TINY, n_vocab=512, emit=events.ignore, **flags):
    paths = datasets.prepare(str(dataset), vocabulary, n_vocab=n_vocab, emit=emit, **flags)
    return [chunk.tolist() for path in paths for chunk in tokens.open_chunks(path)]


@pytest.mark.parametrize("combine", [100, 50000])
@pytest.mark.parametrize("dataset", [TEXTS, TEXTS / "*.txt", f"{TEXTS}/a.txt, {TEXTS}/b.txt"])
def test_a_folder_glob_or_list_gives_the_original_chunks(dataset, combine):
    assert chunks(dataset, combine=combine) == RECORDED_IDS[f"load_dataset_a_b_combine_{combine}"]


def test_one_file_gets_no_separator_and_matches_its_own_npz(cli):
    cli("tokenize", TEXTS / "a.txt", "a.npz", "--model_name", TINY)
    assert chunks(TEXTS / "a.txt") == chunks("a.npz") == [RECORDED_IDS["python_encoder_a"]]


def test_token_files_go_ahead_of_text_that_waits_for_its_chunk_to_fill():
    Path("data/.git").mkdir(parents=True)
    for name, text in {
        "1.txt": "a" * 30,
        "3.txt": "b",
        "5.txt": "c" * 6,
        "6.txt": "d",
        ".git/x": "e",
    }.items():
        Path("data", name).write_text(text)
    np.savez("data/2.npz", [1, 2], [3])
    np.array([4], np.uint16).tofile("data/4.bin")
    texts = [tiny().encode(text) for text in ("a" * 30, "b<|endoftext|>cccccc", "d<|endoftext|>")]
    notes = []
    assert chunks("data", combine=20, emit=notes.append) == [texts[0], [1, 2], [3], [4], *texts[1:]]
    assert "mixes kinds of file (4 text, 2 token)" in notes[0].text


def test_a_dataset_that_may_not_be_what_was_meant_gets_a_warning():
    Path("a.json").write_text('[{"text": "a"}]')
    notes = []
    chunks("a.json", emit=notes.append)
    assert notes[0].warning and "a.json is read as plain text" in notes[0].text


@pytest.mark.parametrize("names", [("train.bin", "val.bin"), ("x.bin", "x.val.bin")])
def test_the_val_file_is_trained_on_only_if_it_is_named(names):
    for name in names:
        np.array([4], np.uint16).tofile(name)
    with pytest.raises(UserError, match="both the train and the val file"):
        chunks("*.bin")
    assert chunks(",".join(names)) == [[4], [4]]


def test_a_name_with_commas_and_brackets_is_taken_as_it_is():
    Path("é [1], b.txt").write_text("hello")
    assert chunks("é [1], b.txt") == [tiny().encode("hello")]


def test_an_old_compressed_npz_keeps_its_chunks_and_needs_no_vocabulary():
    expected = [chunk.tolist() for chunk in np.load(RECORDED / "dataset.npz").values()]
    assert chunks(RECORDED / "dataset.npz", None) == expected
    with pytest.raises(UserError, match=r"a\.txt: is text, and the model has no vocabulary"):
        chunks(TEXTS / "a.txt", None)


def test_a_latin1_text_gives_the_ids_that_the_old_script_gave(public_data):
    text, real = public_data / "npz/stories.txt", {"vocabulary": gpt2_folder(), "n_vocab": 50257}
    with pytest.raises(UserError, match=r"offset 408.*--encoding=latin-1"):
        chunks(text, **real)
    assert chunks(text, encoding="latin-1", **real) == chunks(text.with_suffix(".npz"), **real)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.bin", "stored.npz", "compressed.npz"])
def test_a_file_is_read_once_and_again_only_when_it_changes(name):
    def save(letter):
        ids = np.array(tiny().encode(letter), np.uint16)
        if name.endswith(".npz"):
            (np.savez if name == "stored.npz" else np.savez_compressed)(name, ids)
        else:
            forms = {".txt": letter.encode(), ".jsonl": json.dumps({"text": letter}).encode(), ".bin": ids}
            Path(name).write_bytes(forms[Path(name).suffix])
        os.utime(name, (0, 0))  # as a copy that keeps times does

    def reads(letter):
        progress = []
        assert chunks(name, emit=progress.append) == [tiny().encode(letter)]
        return bool(progress)

    save("a")
    assert (reads("a"), reads("a")) == (True, False)
    changed = os.stat(name).st_ctime_ns
    while os.stat(name).st_ctime_ns == changed:  # the file system's clock is coarse
        save("b")
    assert (reads("b"), reads("b")) == (True, False)


def test_another_vocabulary_does_not_get_the_cached_ids():
    shutil.copytree(TINY, "model")
    Path("a.txt").write_text("a")
    assert chunks("a.txt", Path("model")) == [[64]]
    Path("model/encoder.json").unlink()
    Path("model/encoder.json").write_text(json.dumps({**tiny().vocabulary.ids, "a": 65, "b": 64}))
    assert chunks("a.txt", Path("model")) == [[65]]


@pytest.mark.parametrize("name", ["a.txt", "a.bin", "stored.npz", "compressed.npz", "ours.npz"])
def test_an_id_outside_the_model_names_its_file_even_after_a_larger_model_accepted_it(cli, name):
    Path("a.txt").write_text(" the")
    np.array([262], np.uint16).tofile("a.bin")
    np.savez("stored.npz", [262])
    np.savez_compressed("compressed.npz", [262])
    cli("tokenize", "a.txt", "ours.npz", "--model_name", TINY)
    for _ in range(2):
        with pytest.raises(UserError, match=f"^{name}: holds id 262, outside the vocabulary of 262 tokens"):
            chunks(name, n_vocab=262)
        assert chunks(name, n_vocab=263) == [[262]]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ([], "holds no tokens"),
        ([np.zeros((2, 2), int)], r"not a 1-D array of whole numbers.*\(2, 2\)"),
        ([np.zeros(2)], "not a 1-D array of whole numbers.*f8"),
        ([np.array([[1], [2, 3]], object)], r"not a 1-D array of whole numbers.*\|O"),
        ([[1], [-1]], "holds id -1"),
        ([[65536 + 7]], "holds id 65543"),
    ],
)
def test_a_bad_npz_is_refused_with_the_reason(save, arrays, cause):
    save("a.npz", *arrays)
    with pytest.raises(UserError, match=f"^a.npz: .*{cause}"):
        chunks("a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_or_read_rightly_whichever_byte_is_hit(save):
    file = io.BytesIO()
    save(file, np.arange(5, dtype=np.uint16))
    whole = file.getvalue()
    flipped = [whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :] for at in range(len(whole))]
    refused = 0
    for number, data in enumerate([b"", whole[:100], whole[:-1], *flipped]):
        Path(f"{number}.npz").write_bytes(data)
        try:
            assert chunks(f"{number}.npz") == [[0, 1, 2, 3, 4]]
        except UserError as error:
            refused += error.path == f"{number}.npz"
    assert refused > len(whole) / 2


def test_an_npz_that_inflates_absurdly_is_refused_before_it_is_inflated(monkeypatch):
    monkeypatch.setattr(token_reader, "ALWAYS_INFLATED_BYTES", 1000)
    np.savez_compressed("zeros.npz", np.zeros(10**6, np.uint16))
    with pytest.raises(UserError, match="would inflate to 2,000,128 bytes"):
        chunks("zeros.npz", emit=pytest.fail)


def test_an_array_that_claims_more_than_it_holds_is_refused():
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<i8", "fortran_order": False, "shape": (10**15,)})
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("arr_0.npy", file.getvalue())
    with pytest.raises(UserError, match="claims 1,000,000,000,000,000 tokens"):
        chunks("a.npz")


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        ("absent.txt", "absent.txt: there is no such file or folder"),
        ("empty.txt,absent.txt", "absent.txt: there is no such file or folder"),
        ("*.npz", "no file matches"),
        ("folder", "folder: holds no files"),
        ("empty.txt", "empty.txt: is empty"),
        ("hollow", "hollow: is empty"),
        ("gs://bucket/a.npz", "is not on this machine"),
        ("-", "is not a regular file"),
    ],
)
def test_a_dataset_without_data_is_named(dataset, cause):
    Path("folder").mkdir()
    Path("hollow").mkdir()
    Path("empty.txt").touch()
    Path("hollow/empty.txt").touch()
    with pytest.raises(UserError, match=cause):
        chunks(dataset)
