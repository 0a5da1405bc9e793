"""Two processes with sharded state train the SWAG run that was recorded on one."""

import json
from pathlib import Path

import numpy as np
import pytest

from ferry_core import options
from support import gpt2, pods, swag

pytestmark = pytest.mark.servers


@pytest.mark.slow
def test_two_hosts_give_the_recorded_losses_and_one_set_of_results(spawn):
    flags = options.to_words({**swag.TRAINING, "output_dir": "out", "predict_val": True, "fsdp": True})
    for host in pods.start(spawn, "swag", "run", *flags):
        said = host.communicate()[1]
        assert host.returncode == 0 and "4 x cpu on 2 hosts" in said, said
    recorded = json.loads((swag.RECORDED / "train.json").read_text())["onehot"]["loss"]
    np.testing.assert_allclose(gpt2.losses("out"), recorded, rtol=0, atol=swag.LOSS_TOLERANCE)
    assert np.load("out/val-probs.npy").shape == (11, 4)
    assert len(Path("out/valaccs.csv").read_text().splitlines()) == 3
