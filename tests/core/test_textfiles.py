import bz2
import codecs
import gzip
import io
import lzma
import sys

import pytest

from ferry_core import textfiles
from ferry_core.errors import UserError

TEXT = "čšž 你 😀\n\nform\ffeed\u2028and more\n" * 40

SAVED_AS = {
    "plain": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode("utf-8-sig")),
    "two gzips": gzip.compress(TEXT[:9].encode()) + gzip.compress(TEXT[9:].encode()),
}


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "a file").write_bytes(data)
        return tmp_path / "a file"

    return save


@pytest.mark.parametrize("block", [1, 7, 1 << 18])
@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_same_text_wherever_blocks_end(saved, monkeypatch, form, block):
    monkeypatch.setattr(textfiles, "BLOCK_BYTES", block)
    path = saved(SAVED_AS[form])
    assert textfiles.read_text(path) == TEXT
    assert "".join(piece.decode() for piece in textfiles.utf8_blocks(path)) == TEXT
    assert list(textfiles.lines(path)) == list(enumerate(TEXT.split("\n")[:-1], 1))


def test_a_last_line_needs_no_newline_and_an_empty_file_has_no_lines(saved):
    assert list(textfiles.lines(saved(b"a\nb"))) == [(1, "a"), (2, "b")]
    assert list(textfiles.lines(saved(b""))) == list(textfiles.lines(saved(codecs.BOM_UTF8))) == []


def test_a_mark_outranks_the_named_encoding(saved):
    assert textfiles.read_text(saved("é".encode("latin-1")), "latin-1") == "é"
    assert textfiles.read_text(saved("é".encode("utf-8-sig")), "latin-1") == "é"


@pytest.mark.parametrize("block", [1, 3, 1 << 18])
@pytest.mark.parametrize("bad", [b"\xff and more", b"\xe4\xbd and more", b"\xe4\xbd"])
def test_a_bad_byte_is_refused_with_its_offset_in_the_file(saved, monkeypatch, block, bad):
    monkeypatch.setattr(textfiles, "BLOCK_BYTES", block)
    start = SAVED_AS["bom"]
    with pytest.raises(
        UserError, match=f"a file: .*0x{bad[0]:X} at offset {len(start)};.*--encoding=latin-1"
    ):
        textfiles.read_text(saved(start + bad))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_its_mark_is_never_taken_for_utf8(saved, encoding):
    path = saved("plain words".encode(encoding))
    with pytest.raises(UserError, match=r"UTF-16 without its mark.*--encoding=utf-16"):
        textfiles.read_text(path)
    assert textfiles.read_text(path, encoding) == "plain words"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SAVED_AS["bzip2"][:-9], "damaged bzip2"),
        (SAVED_AS["xz"][:40] + bytes(99), "damaged xz"),
        (SAVED_AS["gzip"][:-20], "damaged gzip"),
        (SAVED_AS["gzip"][:-8] + bytes(8), "damaged gzip"),
        (b"PK\x03\x04\x14\x00...", "zero byte"),
        (b"\x28\xb5\x2f\xfd\x00...", "zero byte"),
    ],
    ids=["bzip2", "xz", "cut short", "wrong checksum", "zip", "zstd"],
)
def test_other_kinds_of_file_are_refused(saved, data, cause):
    with pytest.raises(UserError, match=cause):
        textfiles.read_text(saved(data))


def test_a_missing_file_a_folder_and_an_unknown_encoding_are_named(saved, tmp_path):
    with pytest.raises(UserError, match="absent: there is no such file"):
        textfiles.read_text(tmp_path / "absent")
    with pytest.raises(UserError, match="is a folder"):
        textfiles.read_text(tmp_path)
    for name in ("utf-9", "base64"):
        with pytest.raises(UserError, match="not a text encoding"):
            textfiles.read_text(saved(b"a"), name)


def test_an_endless_line_is_refused_before_its_end(monkeypatch):
    class Endless(io.BytesIO):
        def read(self, size):
            return b"a" * size

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Endless()))
    with pytest.raises(UserError, match="line 1: is longer than the limit"):
        list(textfiles.lines("-"))
    with pytest.raises(UserError, match="is longer than the limit"):
        textfiles.read_text("-")


def test_json_lines_skips_blank_lines_and_the_marks_of_joined_files(saved):
    path = saved('\ufeff{"a": 1}\r\n \r\n\ufeff{"a": "\u2028"}'.encode())
    assert list(textfiles.json_lines(path)) == [(1, {"a": 1}), (3, {"a": "\u2028"})]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("{oops", "is not JSON"), ("[1]", "holds a list"), ("[" * 100_000, "is JSON nested")],
    ids=["broken", "list", "deep"],
)
def test_bad_json_is_refused_with_its_line(saved, line, cause):
    with pytest.raises(UserError, match=f"line 2: {cause}"):
        list(textfiles.json_lines(saved(f"{{}}\n{line}\n".encode())))
    with pytest.raises(UserError, match=cause):
        textfiles.read_json(saved(line.encode()))


def test_progress_counts_the_stored_bytes(saved):
    sizes = []
    assert "".join(textfiles.blocks(saved(SAVED_AS["gzip"]), on_read=sizes.append)) == TEXT
    assert sum(sizes) == len(SAVED_AS["gzip"])


def test_a_compressed_file_is_of_the_kind_that_its_name_says():
    assert [textfiles.suffix(name) for name in ("a.JSONL.xz", "a.csv.bz2", "b.d/a.gz")] == [
        ".jsonl",
        ".csv",
        "",
    ]
