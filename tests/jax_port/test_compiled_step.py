"""What XLA makes of GPT-2's step on a CPU."""

import dataclasses
import re

from ferry.gpt2.presets import build_job
from ferry_jax.gpt2.member import Member
from support import gpt2


def widest_fusion(layers):
    member = Member(build_job({"optimizer": "adam"}), dataclasses.replace(gpt2.HPARAMS, n_layer=layers))
    text = member.lower().compile().as_text()
    return max(operands.count("%") for operands in re.findall(r" fusion\((.*?)\), kind", text))


def test_no_fusion_grows_with_depth():
    assert widest_fusion(6) == widest_fusion(2)
