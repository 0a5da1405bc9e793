import functools

import pytest


@pytest.fixture(scope="session")
def small_run(tf1, tmp_path_factory):
    """The folder that a program of `support/tf1_ejected_runs.py` has filled. Never write there."""

    @functools.cache
    def build(program, *arguments):
        folder = tmp_path_factory.mktemp(program)
        tf1.call("tf1_ejected_runs.build", program, str(folder), *arguments)
        return folder

    return build
