"""Our reader and writer of bundles, judged by real TF 1.15."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ferry.backends import tf1_runtime
from ferry_convert import bundle, open_checkpoint, write_checkpoint
from ferry_convert.bundle import table
from ferry_convert.inventory import Kind, classify
from ferry_core.errors import UserError
from support import tensors

pytestmark = pytest.mark.tf1

OURS = {**tensors.awkward_tensors(), **tensors.in_bfloat16({"of/bfloat16": np.arange(5.0)})}
PUBLIC = ["mtf_tiny_t5", "openai_117M", "openai_355M", "t2t_two_shards", "toy_bert"]


def ask_tensorflow(out, reference, prefixes):
    script = Path(tensors.__file__).with_name("tf1_bundles.py")
    words = [tf1_runtime.ensure(), "-I", script, out, reference / "gpt2/models/tiny/model.ckpt", *prefixes]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads((out / "seen.json").read_text())


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("tensorflow")


@pytest.fixture(scope="module")
def seen(out, reference, request):
    """What TensorFlow reads, by prefix. It takes seconds to start, so it is asked once."""
    write_checkpoint(out / "ours", OURS, "tf1")
    try:
        folder = request.getfixturevalue("public_data") / "checkpoints"
    except pytest.skip.Exception:
        public = []
    else:
        public = [open_checkpoint(folder / name).path for name in PUBLIC]
    return ask_tensorflow(out, reference, [out / "ours", *public])


def as_we_see(checkpoint):
    def digest(name):
        try:
            return hashlib.sha256(checkpoint[name].tobytes()).hexdigest()
        except UserError:
            return None

    return {name: [lazy.dtype.name, list(lazy.shape), digest(name)] for name, lazy in checkpoint.lazy.items()}


@pytest.mark.parametrize("kind", ["dtypes", "sharded", "partitioned", "adam", "long"])
def test_we_read_what_tensorflow_wrote(seen, out, kind):
    checkpoint = open_checkpoint(out / kind)
    ours = as_we_see(checkpoint)
    assert ours == seen[str(checkpoint.path)]
    assert all(digest for _, _, digest in ours.values())


def test_the_samples_are_of_the_kinds_they_claim(seen, out):
    assert (out / "sharded/model-2.data-00001-of-00002").exists()
    assert (out / "long/model-2.index").stat().st_size > 2 * table.BLOCK_BYTES
    keys = table.parse((out / "partitioned/model-2.index").read_bytes())
    assert sum(key.startswith(b"\0") for key in keys) == 9


def test_tensorflow_reads_what_we_wrote(seen, out):
    assert seen[str(out / "ours")] == {
        name: [value.dtype.name, list(value.shape), hashlib.sha256(value.tobytes()).hexdigest()]
        for name, value in OURS.items()
    }


@pytest.mark.parametrize("kind", ["dtypes", "adam", "long"])
def test_our_files_equal_tensorflows_byte_for_byte(seen, out, kind, tmp_path):
    write_checkpoint(tmp_path / "model-2", open_checkpoint(out / kind), "tf1")
    for name in ("model-2.index", "model-2.data-00000-of-00001"):
        assert (tmp_path / name).read_bytes() == (out / kind / name).read_bytes()


@pytest.mark.parametrize("name", PUBLIC)
def test_other_peoples_checkpoints_read_as_tensorflow_reads_them(seen, public_data, name):
    checkpoint = open_checkpoint(public_data / "checkpoints" / name)
    assert as_we_see(checkpoint) == seen[str(checkpoint.path)]


def test_a_single_file_checkpoint_reads_as_tensorflow_reads_it(seen, out):
    checkpoint = open_checkpoint(out / "single_file")
    theirs = seen[str(checkpoint.path)]
    assert (checkpoint.format, list(checkpoint.skipped)) == ("tf1_v1", ["text"])
    # TensorFlow's own reader lacks some dtypes of this format, and cannot join its slices.
    whole = {name: each for name, each in theirs.items() if each[2] and name != "text"}
    assert len(whole) == 7 and whole.items() <= as_we_see(checkpoint).items()
    for name, value in open_checkpoint(out / "partitioned").items():
        np.testing.assert_array_equal(checkpoint[name], value)


def test_what_is_not_numbers_is_handed_on_as_it_is(seen, out, tmp_path):
    bundle.write(
        tmp_path / "model-2",
        open_checkpoint(out / "text"),
        opaque := bundle.read_opaque(out / "text/model-2"),
    )
    assert list(opaque) == [b"text"]
    for name in ("model-2.index", "model-2.data-00000-of-00001"):
        assert (tmp_path / name).read_bytes() == (out / "text" / name).read_bytes()


def test_a_text_variable_is_named_and_passed_over(seen, out):
    checkpoint = open_checkpoint(out / "text")
    assert (dict(checkpoint), list(checkpoint.skipped)) == ({"number": 1.5}, ["text"])


def test_a_checkpoint_saved_after_two_real_steps_is_fully_accounted_for(seen, out):
    inventory = classify(open_checkpoint(out / "adam"), n_head=2)
    assert [len(inventory.names(kind)) for kind in Kind] == [28, 2 * 28 + 2, 1, 0]
    assert inventory.require_config().n_layer == 2
