import functools

import pytest


@pytest.fixture(scope="session")
def small_run(filled_by):
    return functools.partial(filled_by, "tf1_ejected_runs")
