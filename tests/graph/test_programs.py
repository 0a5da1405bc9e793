"""Small programs of each kind, with their gradients, against real TF 1.15."""

import pytest

from support import programs

pytestmark = pytest.mark.tf1

SLOW = {
    "crf",
    "gradient_of_a_growing_loop",
    "batch_norm_in_a_cond",
    "label_error_rate",
    "optimizer_in_nested_conds",
}


def marked(kind):
    return [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else []) for name in programs.names(kind)
    ]


@pytest.mark.parametrize("v2", [False, True], ids=["v1", "v2"])
@pytest.mark.parametrize("name", marked("control"))
def test_control_flow(tf1, tmp_path, name, v2):
    programs.assert_matches(tf1, tmp_path, "control", name, v2)


@pytest.mark.parametrize("name", marked("sizes"))
def test_sizes_that_depend_on_the_data(tf1, tmp_path, name):
    programs.assert_matches(tf1, tmp_path, "sizes", name, tolerance=2e-4)


@pytest.mark.parametrize("resources", [False, True], ids=["refs", "resources"])
@pytest.mark.parametrize("name", programs.names("variables"))
def test_variables(tf1, tmp_path, name, resources):
    programs.assert_matches(tf1, tmp_path, "variables", name, resources, 1e-2 if "half" in name else 2e-5)
