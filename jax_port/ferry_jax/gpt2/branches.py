"""Score several endings of one context in a single row, so that the context is computed once.

A row is the context, whose branch is 0, and then the endings with a branch each. The shapes' legend is GPT-2's.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ferry_jax.gpt2.model import GPT2, MASKED, GPT2Config, product


def hidden(model: GPT2, tokens_BT: jax.Array, branches_BT: jax.Array) -> jax.Array:
    """What `model.hidden` gives each token in a row that holds only the context and the token's own ending."""
    is_on_path_BTS = (branches_BT[:, None] == 0) | (branches_BT[:, None] == branches_BT[..., None])
    visible_BTS = jnp.tril(is_on_path_BTS)

    def attend(q_BHTD: Any, k_BHSD: Any, v_BHSD: Any, config: GPT2Config, *no_dropout: Any) -> jax.Array:
        scaled_BHTD = q_BHTD / math.sqrt(q_BHTD.shape[3])
        scores_BHTS = product("bhtd,bhsd->bhts", scaled_BHTD, k_BHSD, config, jnp.float32)
        weights_BHTS = jax.nn.softmax(jnp.where(visible_BTS[:, None], scores_BHTS, MASKED))
        return product("bhts,bhsd->bhtd", weights_BHTS, v_BHSD, config)

    model = nnx.clone(model)
    model.set_attributes(attend=attend)
    # Only padding can be past the last position.
    positions_BT = jnp.minimum(visible_BTS.sum(axis=-1), model.config.n_ctx) - 1
    x_BTE = model.wte(tokens_BT) + model.wpe(positions_BT)
    for block in model.h:
        x_BTE = model.call_block(block, x_BTE, None, None, 0)
    return model.ln_f(x_BTE)
