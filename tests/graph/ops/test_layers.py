import pytest

from support import programs

pytestmark = pytest.mark.tf1


@pytest.mark.parametrize("name", programs.names("layers"))
def test_layers(tf1, tmp_path, name):
    programs.assert_matches(tf1, tmp_path, "layers", name)
