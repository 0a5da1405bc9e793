"""The small TF 1.15 programs of `tf1_programs_*`, recorded and then run by the engine."""

import re
from pathlib import Path

import numpy as np

from ferry_graph import read_graph
from ferry_graph.engine import Session, initial_state


def names(kind):
    return re.findall(
        r"^def ([a-z]\w*)", Path(__file__).with_name(f"tf1_programs_{kind}.py").read_text(), re.MULTILINE
    )


def batch(tf1, number=0):
    return tf1.call("tf1_recording.batch", number)


def save(tf1, folder, kind, name, v2=False):
    """The program's graph, with its starting checkpoint. Nothing is run."""
    folder.mkdir(parents=True, exist_ok=True)
    tf1.call("tf1_recording.record", f"tf1_programs_{kind}", name, v2, str(folder), 0)
    return read_graph(folder)


def assert_matches(tf1, folder, kind, name, v2=False, tolerance=2e-5, devices=None):
    """Three steps give TensorFlow's results and leave TensorFlow's variables."""
    fetches, train, batches, results, after = tf1.call(
        "tf1_recording.record", f"tf1_programs_{kind}", name, v2, str(folder)
    )
    graph = read_graph(folder)
    session = Session(graph, initial_state(graph), devices=devices)
    for number, (batch, expected) in enumerate(zip(batches, results, strict=True)):
        result = session.run(fetches, batch, [train])
        for fetch, value in zip(fetches, expected, strict=True):
            assert_close(result[fetch], value, tolerance, f"{fetch} in step {number}")
    for variable, value in after.items():
        assert_close(session.variables[variable], value, tolerance, variable)
    return session


def assert_close(actual, expected, tolerance, what):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, what)
    else:
        np.testing.assert_allclose(
            actual.astype(float), expected.astype(float), tolerance, tolerance, err_msg=what
        )
