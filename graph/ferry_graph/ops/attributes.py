"""The attributes that an op may have without naming them. Any other is refused, since it could change the result."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from ferry_graph.values import Unsupported

# TensorFlow's own marks, and the types and the number of the inputs.
_IMPLIED = re.compile(r"_.*|T.*|[NRSU]|SrcT|Index|dtype|(index_|shape_d)type")

# Each says what the inputs already show, or only how to compute. After it come the ops that may have it.
_IGNORED = {
    **dict.fromkeys(("use_locking", "seed", "seed2"), ".*"),
    **dict.fromkeys(("a_is_sparse", "b_is_sparse", "grad_a", "grad_b", "grad_x", "grad_y"), ".*MatMul.*"),
    **dict.fromkeys(("ksize", "strides", "padding"), "MaxPoolGradWithArgmax"),
    **dict.fromkeys(("num_params", "num_params_weights", "num_params_biases"), "CudnnRNN.*"),
    **dict.fromkeys(("range_max", "shard", "unique"), ".*CandidateSampler"),
    "data_format": "(Max|Avg)Pool.*",
    "init": "Empty",
    "message": "PreventGradient",
    "num": "Unpack",
    "num_split": "SplitV",
    "num_true": ".*CandidateSampler|ComputeAccidentalHits",
    "shape": "AccumulateNV2|ParallelConcat",
    "sorted": "TopK.*",
    "use_cudnn_on_gpu": "Conv.*",
    "validate_indices": "Gather.*|.*SetOperation",
}

# These change nothing while they have this value. Most came with TensorFlow 2.
_NEUTRAL = {
    "explicit_paddings": (),
    "multiply_linear_by_lr": False,
    "bad_indices_policy": "",
    "method": "bilinear",
}


def refuse_unknown(op: str, attrs: Mapping[str, Any], known: Collection[str]) -> None:
    for name in attrs:
        is_ignored = name in known or _IMPLIED.fullmatch(name) or re.fullmatch(_IGNORED.get(name, ""), op)
        if not is_ignored and not (name in _NEUTRAL and attrs[name] == _NEUTRAL[name]):
            raise Unsupported(f"ferry does not know its attribute {name}, which is {attrs[name]!r}")
