import functools

import pytest

from ferry.backends import tf1_runtime
from support import op_cases, tf1_child


@pytest.fixture(scope="session")
def tf1():
    """TF 1.15, started once."""
    if not tf1_runtime.is_supported():
        pytest.skip("TensorFlow 1.15 has no build for this machine")
    child = tf1_child.Child(tf1_runtime.ensure())
    yield child
    child.close()


@pytest.fixture
def check_ops(tf1):
    return functools.partial(op_cases.check, tf1)
