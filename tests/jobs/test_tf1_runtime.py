"""The TF1 child is real TF 1.15, sees nothing modern, and a wrong interpreter is named as such."""

import json
import sys

import numpy as np
import pytest

from ferry import backends
from ferry.backends import tf1_runtime
from ferry_core.errors import JobFailed, UserError
from ferry_core.wire import Named


@pytest.mark.tf1
def test_the_child_ignores_pythonpath_and_sees_only_its_two_packages(monkeypatch, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('the stray one')")
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), *sys.path]))
    with backends.start("tf1") as child:
        importable = Named("importlib.util:find_spec")
        assert [child.call(importable, name) for name in ("jax", "ferry", "ferry_convert")] == [None] * 3
        # With NumPy 1.20 or later, this fails to convert a symbolic tensor.
        probe = (
            "(lambda tf: (tf.__version__, tf.ones([tf.shape(tf.placeholder('float32'))[0], 4]).shape.rank))"
        )
        version, rank = child.call(Named("builtins:eval"), probe + "(__import__('tensorflow'))")
        assert (version[:5], rank) == ("1.15.", 2)
        np.testing.assert_array_equal(
            child.call(Named("numpy:transpose"), np.eye(2, 3, dtype=np.int16)), np.eye(3, 2)
        )
        with pytest.raises(JobFailed, match="the TF1 process ended with status 3"):
            child.call(Named("os:_exit"), 3)


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        ({"protobuf": "4.21.0"}, "has protobuf 4.21.0, and the TF1 back end needs protobuf below 3.21"),
        ({"numpy": "1.21.6"}, "has numpy 1.21.6"),
        ({"tensorflow": "2.11.0"}, "has tensorflow 2.11.0"),
    ],
)
def test_an_unfit_interpreter_is_diagnosed(monkeypatch, tmp_path, found, cause):
    versions = {"python": "3.7.12", "tensorflow": "1.15.5", "numpy": "1.18.5", "protobuf": "3.20.3"} | found
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho '{json.dumps(versions)}'\n")
    python.chmod(0o755)
    monkeypatch.setenv("FERRY_TF1_PYTHON", str(python))
    with pytest.raises(UserError, match=cause):
        tf1_runtime.ensure()


def test_a_half_built_runtime_is_not_used_and_arm_is_told_why(monkeypatch, tmp_path):
    monkeypatch.delenv("FERRY_TF1_PYTHON", raising=False)
    monkeypatch.setenv("FERRY_CACHE", str(tmp_path))
    (tf1_runtime.home() / "bin").mkdir(parents=True)
    (tf1_runtime.home() / "bin" / "python").touch()
    assert tf1_runtime.existing() is None
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(UserError, match=r"no build for .* aarch64; use --backend=jax"):
        tf1_runtime.ensure()


def test_doctor_names_what_is_broken_and_its_mend(cli, monkeypatch):
    monkeypatch.setenv("FERRY_TF1_PYTHON", sys.executable)
    findings = {each["subject"]: each for each in json.loads(cli("doctor", "--json", status=1).stdout)}
    assert findings["JAX"]["state"] == "ok"
    assert findings["TensorFlow 1.15"]["state"] == "broken"
    assert "unset FERRY_TF1_PYTHON" in findings["TensorFlow 1.15"]["hint"]
