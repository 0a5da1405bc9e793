import functools

import pytest

from support import op_cases


@pytest.fixture
def check_ops(tf1):
    return functools.partial(op_cases.check, tf1)
