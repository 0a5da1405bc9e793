import pytest

from ferry_core import options
from ferry_core.errors import UserError
from ferry_core.gpt2.swarm_options import Swarm

CLOUD = {"tpu_zone": "europe-west4-a", "gcp_project": "mine"}


@pytest.fixture(autouse=True)
def no_tpu_in_the_environment(monkeypatch):
    for variable in ("TPU_NAME", "COLAB_TPU_ADDR"):
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize(
    "text, names",
    [
        ("grpc://10.49.0.2:8470, 10.49.0.3:8470,", ["grpc://10.49.0.2:8470", "grpc://10.49.0.3:8470"]),
        ("grpc://Host/", ["grpc://host:8470"]),
        ("grpc://a:1::0,a:1::4", ["grpc://a:1::0", "grpc://a:1::4"]),
        ("[::1]:8470::2", ["grpc://[::1]:8470::2"]),
        ("auto", ["auto"]),
        ("tpeu0::4", ["tpeu0::4"]),
        ("", []),
    ],
)
def test_targets_get_one_spelling(text, names):
    swarm = options.build(Swarm, {"targets": text, **CLOUD})
    assert swarm.target_names() == names
    assert [str(swarm.target(name)) for name in names] == names


def test_auto_is_the_environments_tpu(monkeypatch):
    monkeypatch.setenv("TPU_NAME", "grpc://10.49.0.2:8470")
    assert options.build(Swarm, {"targets": "auto"}).target_names() == ["grpc://10.49.0.2:8470"]


@pytest.mark.parametrize(
    "flags, words",
    [
        ({"targets": "tpeu0"}, "--tpu_zone and --gcp_project"),
        ({"targets": "http://a:1"}, "is not a target"),
        ({"targets": "grpc://a:1 grpc://b:1"}, "commas"),
        ({"targets": "grpc://a:port"}, "is not a target"),
        ({"targets": "grpc://a:1::x"}, "is not a target"),
        ({"targets": "grpc://"}, "is not a target"),
        ({"targets": "a:70000"}, "no valid port"),
        ({"targets": "a:1,grpc://a:1"}, "twice"),
        ({"ray_address": "ray://a:1"}, "HOST:PORT"),
        ({"ray_address": "a:1", "workers": 2}, "only one"),
        ({"no_averaging": True, "outer_momentum": 0.9}, "nothing"),
        ({"workers": 10**6}, "at most"),
    ],
)
def test_bad_flags_are_refused_in_one_line(flags, words):
    with pytest.raises(UserError, match=words):
        options.build(Swarm, flags)
