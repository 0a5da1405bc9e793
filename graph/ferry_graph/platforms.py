"""The kind of device that is being traced for. Some ops choose their form by it."""

from __future__ import annotations

import jax

targeting = jax.make_user_context(None)  # `with targeting("tpu")`, to lower for devices that are not here


def current() -> str:
    return str(targeting.value or jax.default_backend())
