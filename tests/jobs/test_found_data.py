"""Data as people have it: their own vocabulary, a one-column CSV, other token files, Parquet, the Hub."""

import csv
import gzip
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow
import pytest
from huggingface_hub import constants
from pyarrow import parquet
from tensorboard.summary.writer.record_writer import RecordWriter

from ferry.data import datasets, hub
from ferry_convert.bundle.encoding import varint
from ferry_convert.vocabulary import BytePairs
from ferry_core import events, tokens
from ferry_core.errors import UserError
from ferry_core.swag.job import Data
from ferry_tokenize.bpe import Bpe
from ferry_tokenize.swag_splits import read_splits
from support import gpt2

BPE = Bpe.load(gpt2.MODEL)


@pytest.fixture
def ids(cli):
    def tokenize(*words, model=gpt2.MODEL):
        return list(
            map(int, cli("tokenize", words[0], "-", "--model_name", model, *words[1:]).stdout.split())
        )

    return tokenize


def prepared(dataset, model=gpt2.MODEL):
    paths = datasets.prepare(dataset, Path(model), n_vocab=512, emit=events.ignore)
    return [chunk.tolist() for path in paths for chunk in tokens.open_chunks(path)]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ('line\n"Hi, ""you"""\n\n"two\nlines"\n', ()),
        ('\ufeff\r\nline\r\nHi, "you"\r\n"two\r\nlines"', ()),
        ('sep=,\n# Source: me\nMy report\n\nline\nHi, "you"\n"two\nlines"\n', ()),
        ('line,id\n"Hi, ""you""",1\n"two\nlines",2\n', ()),
        ('```csv\nTop,\nid, text\n1, "Hi, ""you"""\n2, "two\nlines"\n```\n', ()),
        (',line\n0,"Hi, ""you"""\n1,"two\nlines"\n', ()),
        ('id;Tweet\n7;Hi, "you"\n8;"two\nlines"\n9;\n', ("--field=tweet",)),
    ],
)
def test_a_csv_gives_gpt2_simples_text(cli, ids, content, flags):
    Path("a.csv").write_bytes(content.encode())
    marked = "".join(f"<|startoftext|>{row}<|endoftext|>\n" for row in ('Hi, "you"', "two\nlines"))
    assert ids("a.csv", "--format=csv", *flags) == BPE.encode(marked)
    assert "--format=csv" in cli("tokenize", "a.csv", "--model_name", gpt2.MODEL).stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,a\n2,b,c\n", "line 3: has 3 fields"),
        ('text\na\n"b\nc\n', "line 3: is not CSV"),
    ],
)
def test_a_csv_is_not_guessed_at(cli, content, message):
    Path("a.csv").write_text(content)
    assert message in cli("tokenize", "a.csv", "--format=csv", "--model_name", gpt2.MODEL, status=2).stderr


def write_records(path, *examples, packed=True):
    def field(number, content):
        return varint(number << 3 | 2) + varint(len(content)) + content

    def feature(values):
        if isinstance(values, bytes):
            return field(1, field(1, values))
        numbers = [varint(value % 2**64) for value in values]
        return field(
            3, field(1, b"".join(numbers)) if packed else b"".join(b"\x08" + each for each in numbers)
        )

    with (gzip.open if path.endswith(".gz") else open)(path, "wb") as file:
        for example in examples:
            entries = (
                field(1, field(1, name.encode()) + field(2, feature(values)))
                for name, values in example.items()
            )
            RecordWriter(file).write(field(1, b"".join(entries)))


@pytest.mark.parametrize(
    ("name", "packed"),
    [("a.tfrecords", True), ("a.tfrecord-00000-of-00001", False), ("a.tfrecords.gz", True)],
)
def test_tfrecords_are_one_chunk_of_ids(cli, ids, name, packed):
    long = np.random.default_rng(0).integers(512, size=200_000 if name == "a.tfrecords" else 50).tolist()
    write_records(name, {"hash": b"x", "ids": [0, 127, 128, 511]}, {"ids": []}, {"ids": long}, packed=packed)
    assert prepared(name) == [ids(name)] == [[0, 127, 128, 511, *long]]


def test_tfrecords_that_are_not_plain_ids_are_refused(cli, ids):
    def refusal():
        return cli("tokenize", "a.tfrecords", "--model_name", gpt2.MODEL, status=2).stderr

    write_records("a.tfrecords", {"input_ids": [5, 6], "input_mask": [1, 1]})
    assert "--field=NAME" in refusal() and ids("a.tfrecords", "--field=input_ids") == [5, 6]
    for values, message in (([3, -1], "holds id -1"), (b"words", "holds no token ids")):
        write_records("a.tfrecords", {"text": values})
        assert message in refusal()
    write_records("a.tfrecords", {"text": [1, 300]})
    whole = Path("a.tfrecords").read_bytes()
    for at in range(1, len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            Path("a.tfrecords").write_bytes(damaged)
            with pytest.raises(UserError, match="damaged, cut short"):
                prepared("a.tfrecords")


def test_a_tok16_file_is_bare_ids(cli):
    np.array(BPE.encode("Once upon a time"), "<u2").tofile("a.tok16")
    assert prepared("a.tok16") == [BPE.encode("Once upon a time")]
    assert cli("decode", "a.tok16", "--model_name", gpt2.MODEL).stdout == "Once upon a time"


def test_a_trained_vocabulary_needs_neither_every_byte_nor_openais_end_of_text(cli, ids):
    pieces = ["<s>", "</s>", "a", "b", "Ġ", "ab", "Ġab"]
    BytePairs({piece: number for number, piece in enumerate(pieces)}, ["a b", "Ġ ab"]).write(Path("own"))
    Path("a.jsonl").write_text('{"text": "ab ab b"}\n{"text": "a"}\n')
    said = cli("tokenize", "a.jsonl", "-", "--model_name=own")
    assert said.stdout == "5 6 4 3 1 2\n" and "'</s>', id 1" in said.stderr and "gigatoken" not in said.stderr
    Path("a.txt").write_text("abé")
    assert "holds 'é'" in cli("tokenize", "a.txt", "--model_name=own", status=2).stderr
    Path("own/vocab.bpe").write_text("a b\n")
    assert "cut short" in cli("tokenize", "a.jsonl", "--model_name=own", status=2).stderr


def test_swag_is_read_from_the_hubs_parquet_shards(workdir):
    endings = {f"ending{number}": f"ends {number}" for number in range(4)}
    rows = [{"sent1": f"Row {number}.", "sent2": "It", **endings, "label": number % 4} for number in range(5)]
    with open("val.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    Path("swag/regular").mkdir(parents=True)
    for number, part in enumerate([rows[:2], rows[2:]]):
        parquet.write_table(
            pyarrow.Table.from_pylist(part), f"swag/regular/validation-0000{number}-of-00002.parquet"
        )
    assert read_splits(Data(input_data="swag"), ["val"]) == read_splits(Data(input_data="val.csv"), ["val"])
    Path("swag/regular/validation-00001-of-00002.parquet").unlink()
    with pytest.raises(UserError, match="only 1 of the 2 files"):
        read_splits(Data(input_data="swag"), ["val"])


@pytest.fixture
def served(workdir, monkeypatch):
    """The real client, and a Hub on loopback. Holds the files of `some/data` for each revision."""
    revisions = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            parts = [unquote(part) for part in self.path.partition("?")[0].split("/")]
            is_listing = parts[1] == "api"
            revision = parts[6 if is_listing else 5]
            stored = revisions.get(revision) if "some/data/" in self.path else None
            listing = {"id": "some/data", "siblings": [{"rfilename": name} for name in stored or ()]}
            body = (json.dumps(listing) if is_listing else stored["/".join(parts[6:])]).encode()
            self.send_response(200 if stored else 404)
            self.send_header("X-Repo-Commit", f"{len(revision):040x}")
            self.send_header("ETag", f'"{abs(hash(body))}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *details):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(workdir / "hub"))
        yield revisions
        server.shutdown()


@pytest.mark.servers
def test_a_hub_data_set_is_prepared_as_its_local_copy_is(cli, served, monkeypatch):
    Path("input.txt").write_text("Once upon a time. " * 20)
    served["main"] = {"README.md": "About", "LICENSE.txt": "Free", "input.txt": Path("input.txt").read_text()}
    for name, source in {
        "local": "input.txt",
        "online": "hf://datasets/some/data",
        "offline": "hf://datasets/some/data",
    }.items():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", name == "offline")
        cli("tokenize", source, f"{name}/", "--val_fraction=0.1", "--model_name", gpt2.MODEL)
        assert all(
            Path(name, file).read_bytes() == Path("local", file).read_bytes()
            for file in ("train.bin", "val.bin")
        )
    assert prepared("hf://datasets/some/data") == prepared("input.txt")
    assert hub.folder("hf://datasets/some/data", events.ignore).joinpath("input.txt").is_file()


@pytest.mark.servers
def test_which_files_of_a_hub_data_set_are_read(cli, ids, served, monkeypatch):
    def refusal(path):
        return cli("tokenize", f"hf://datasets/{path}", "--model_name", gpt2.MODEL, status=2).stderr

    names = ["a/train-00000-of-00002", "a/train-00001-of-00002", "a/test", "b/train"]
    served["main"] = {"data.py": "raise SystemExit"}
    served["refs/convert/parquet"] = {f"{name}.jsonl": json.dumps({"text": name}) for name in names}
    assert "several subsets: a, b" in refusal("some/data")
    assert ids("hf://datasets/some/data/a") == [*BPE.encode(names[0]), BPE.end_of_text, *BPE.encode(names[1])]
    assert ids("hf://datasets/some/data/*/test.*") == BPE.encode("a/test")
    assert "names no file" in refusal("some/data/c") and "the Hub lacks it" in refusal("some/other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    next(Path("hub").rglob("train-00001*")).unlink()
    assert "only 1 of the 2 files" in refusal("some/data/a")


# The cases made after public bug reports.


def test_case_csv_read_as_plain_text(cli, case):
    case("csv-read-as-plain-text")
    words = ("tokenize", "lines.csv", "lines.npz", "--model_name=micro")
    assert "--format=csv" in cli(*words).stderr
    cli(*words, "--format=csv")
    assert np.load("lines.npz")["arr_0"].tolist() == json.loads(Path("expected-ids.json").read_text())
    assert cli("decode", "lines.npz", "--model_name=micro").stdout.startswith(
        '<|startoftext|>The baker said, "mind'
    )


def test_case_own_bpe_refused(cli, case):
    case("own-bpe-refused")
    cli("tokenize", "text.txt", "text.npz", "--model_name=model")
    assert np.load("text.npz")["arr_0"].tolist() == json.loads(Path("expected-ids.json").read_text())
    cli("gpt2", "train", "--model_name=model", "--dataset=text.txt", "--steps=1")
    assert "'</s>', id 2" in cli("gpt2", "sample", "--model_name=model", "--length=8", "--nsamples=1").stderr


def test_case_token_files_called_utf16(cli, ids, case):
    case("token-files-called-utf16")
    expected = ids("text.txt", model="model")
    assert len(expected) == 3055
    for name in ("text.tok16", "text.tfrecords"):
        cli("tokenize", name, "new.npz", "--model_name=model", "--encoding=utf-16-le")
        assert prepared("new.npz") == prepared(name) == [expected]
    cli("gpt2", "train", "--model_name=model", "--dataset=text.tok16,text.tfrecords", "--steps=0")


def test_case_swag_parquet(cli, case):
    case("swag-parquet")
    shutil.copy("regular/validation-00000-of-00001.parquet", "one.parquet")
    for data in ("csv", "regular", "one.parquet"):
        cli(
            "swag",
            "run",
            "--model_name=bert",
            "--input_data",
            data,
            f"--output_dir=run-{data}",
            "--predict_val",
            "--max_seq_length=32",
        )
        np.testing.assert_array_equal(np.load(f"run-{data}/val-probs.npy"), np.load("run-csv/val-probs.npy"))
