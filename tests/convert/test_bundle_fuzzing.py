"""A damaged bundle gives a UserError or the right tensors, and never much memory to what it claims."""

import tracemalloc
from dataclasses import replace

import cramjam
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ferry_convert import open_checkpoint, write_checkpoint
from ferry_convert.bundle import entries, messages, table
from ferry_convert.bundle.encoding import fixed32, masked_crc, varint
from ferry_convert.bundle.entries import Entry
from ferry_core.errors import UserError
from support.tensors import fingerprint

TENSORS = {"a/w": np.arange(6, dtype="f4").reshape(2, 3), "a/w/Adam": np.ones(2, "f2"), "step": np.array(9)}
DATA = np.arange(8, dtype="f4")
HEADER = (b"", entries.encode_header(1))
MEMORY_LIMIT = 1 << 20
many = settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def prefix(tmp_path):
    write_checkpoint(tmp_path / "model", TENSORS, "tf1")
    return tmp_path / "model"


@pytest.fixture
def forge(prefix):
    """Write an index with sound checksums over any rows, beside a data file that holds DATA."""
    entries.data_file(prefix, 0, 1).write_bytes(DATA.tobytes())

    def write(rows):
        entries.index_file(prefix).write_bytes(table.build(sorted(rows)))
        return prefix

    return write


def outcome(prefix):
    """The tensors, or the UserError. Any other exception, or a large allocation, fails the test."""
    tracemalloc.start()
    try:
        return fingerprint(open_checkpoint(prefix))
    except UserError as error:
        assert str(prefix) in str(error) and "\n" not in str(error)
        return error
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MEMORY_LIMIT


def with_checksum(block, compression=table.PLAIN):
    block += bytes([compression])
    return block + fixed32(masked_crc(block))


def table_around(block, compression=table.PLAIN):
    """A table whose one data block is `block`, whatever it holds."""
    handle = varint(0) + varint(len(block))
    index = bytes([0, 1, len(handle)]) + b"z" + handle + fixed32(0) + fixed32(1)
    footer = b"\0\0" + varint(len(block) + table.TRAILER_BYTES) + varint(len(index))
    return with_checksum(block, compression) + with_checksum(index) + footer.ljust(40, b"\0") + table.MAGIC


def first_block(prefix):
    builder = table._BlockBuilder(table.RESTART_INTERVAL)
    for row in table.parse(entries.index_file(prefix).read_bytes()).items():
        builder.add(*row)
    return builder.finish()


def run_of(start, stop):
    part = DATA[start:stop]
    return Entry(1, part.shape, 0, 4 * start, part.nbytes, masked_crc(part.tobytes()))


def partitioned(size, parts):
    """The rows of a vector `v`. Each part is its start in `v`, and the entry of its bytes."""
    slices = [((start, entry.shape[0]),) for start, entry in parts]
    whole = Entry(1, (size,), 0, 0, 0, 0, tuple(slices)).encode()
    rows = {
        entries.slice_key(b"v", part): entry.encode() for part, (_, entry) in zip(slices, parts, strict=True)
    }
    return [HEADER, (b"v", whole), *rows.items()]


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_no_flipped_bit_gives_wrong_weights(prefix, suffix):
    file = prefix.with_suffix(f".{suffix}")
    sound, harmless = file.read_bytes(), 0
    for bit in range(8 * len(sound)):
        damaged = bytearray(sound)
        damaged[bit // 8] ^= 1 << bit % 8
        file.write_bytes(damaged)
        result = outcome(prefix)
        assert isinstance(result, UserError) or result == fingerprint(TENSORS)
        harmless += not isinstance(result, UserError)
    # Only the footer's padding and the empty meta block go unread.
    assert harmless <= (8 * (40 + 13) if suffix == "index" else 0)


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_a_file_cut_at_any_length_is_refused_by_name(prefix, suffix):
    file = prefix.with_suffix(f".{suffix}")
    sound = file.read_bytes()
    for length in range(len(sound)):
        file.write_bytes(sound[:length])
        assert outcome(prefix).path == str(file)


@pytest.mark.parametrize("snappy", [False, True])
def test_damage_behind_a_sound_checksum_yields_only_stored_bytes(prefix, snappy):
    """Without this, the checksum would keep every mutation from the parser."""
    block, stored = first_block(prefix), {value.tobytes() for value in TENSORS.values()}
    block = bytes(cramjam.snappy.compress_raw(block)) if snappy else block
    entries.index_file(prefix).write_bytes(table_around(block, snappy))
    assert outcome(prefix) == fingerprint(TENSORS)

    @many
    @given(
        st.lists(st.tuples(st.integers(0, len(block)), st.integers(0, 3), st.binary(max_size=10)), max_size=3)
    )
    def survives(edits):
        damaged = bytearray(block)
        for at, removed, inserted in edits:
            damaged[at : at + removed] = inserted
        entries.index_file(prefix).write_bytes(table_around(bytes(damaged), snappy))
        result = outcome(prefix)
        assert isinstance(result, UserError) or {data for _, _, data in result.values()} <= stored

    survives()


numbers = st.sampled_from([0, 1, 2, 4, 8, 32, 2**31, 2**40, 2**63, 2**64 - 1])


@many
@given(st.sampled_from([0, 1, 7, 9, 14]), st.lists(numbers, max_size=3), numbers, numbers, numbers)
def test_no_entry_is_believed_beyond_the_size_of_its_file(forge, dtype, shape, shard, offset, size):
    entry = Entry(
        dtype, tuple(shape), shard, offset, size, masked_crc(DATA.tobytes()[offset : offset + size])
    )
    result = outcome(forge([HEADER, (b"v", entry.encode())]))
    assert isinstance(result, UserError) or all(len(data) == size for _, _, data in result.values())


@many
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(1, 8)), min_size=1, max_size=3))
def test_slices_give_a_tensor_only_if_they_tile_it(forge, parts):
    parts = [(start, run_of(start, start + length)) for start, length in parts if start + length <= 8]
    covered = sorted(at for start, entry in parts for at in range(start, start + entry.shape[0]))
    result = outcome(forge(partitioned(8, parts)))
    assert result == fingerprint({"v": DATA}) if covered == list(range(8)) else isinstance(result, UserError)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([(b"v", run_of(0, 8).encode())], "header is missing"),
        ([(b"", messages.Header(shards=1, endianness=1).SerializeToString())], "big-endian"),
        (
            [(b"", messages.Header(shards=1, version={"min_consumer": 2}).SerializeToString())],
            "bundle version after 1",
        ),
        ([HEADER, (b"v", replace(run_of(0, 8), shape=(2**38,), size=2**40).encode())], "cut short"),
        ([HEADER, (b"v", replace(run_of(0, 8), shape=(1,) * 70).encode())], "impossible shape"),
        ([HEADER, (b"v" * 2000, b"")], "impossible length"),
        ([HEADER, (b"\xff", run_of(0, 8).encode())], "decode"),
        (partitioned(8, [(0, run_of(0, 4)), (2, run_of(4, 8))]), "overlap"),
        (partitioned(800, [(at, run_of(0, 8)) for at in range(0, 800, 8)]), "cut short"),
    ],
)
def test_a_lying_index_is_told_apart(forge, rows, cause):
    assert cause in str(outcome(forge(rows)))


@pytest.mark.parametrize("claimed", [2**32 - 1, table.MAX_BYTES])
def test_a_compressed_block_cannot_claim_more_than_it_can_hold(prefix, claimed):
    entries.index_file(prefix).write_bytes(table_around(varint(claimed) + b"\0a", table.SNAPPY))
    assert "impossible size" in str(outcome(prefix))


def test_a_data_file_from_another_save_is_refused(prefix, tmp_path):
    write_checkpoint(tmp_path / "other", {name: value + 1 for name, value in TENSORS.items()}, "tf1")
    entries.data_file(tmp_path / "other", 0, 1).replace(entries.data_file(prefix, 0, 1))
    assert "a/w fails its checksum" in str(outcome(prefix))
