"""What XLA makes of GPT-2's step on a CPU."""

import dataclasses
import re

from ferry.gpt2.presets import build_job
from ferry_jax.gpt2.member import Member
from support import gpt2


def instructions(layers):
    member = Member(build_job({"optimizer": "adam"}), dataclasses.replace(gpt2.HPARAMS, n_layer=layers))
    return member.lower().compile().as_text().split("\nENTRY")[1]


def widest_fusion(text):
    return max(operands.count("%") for operands in re.findall(r" fusion\((.*?)\), kind", text))


def test_no_weight_is_copied_and_no_fusion_grows_with_depth():
    shallow, deep = instructions(2), instructions(6)
    assert re.findall(r"f32\[\d\S+ copy\(\S+", deep) == []
    assert widest_fusion(deep) == widest_fusion(shallow)
