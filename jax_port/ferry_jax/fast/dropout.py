"""Randomness as a function of a key and a site's name, so that a resumed run draws the same."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx


def site_key(key: jax.Array, site: str) -> jax.Array:
    return jax.random.fold_in(key, zlib.crc32(site.encode()))


def random_bits(key: jax.Array, site: str, shape: tuple[int, ...]) -> jax.Array:
    """A keyed hash of each element's index, so it does not depend on how the array is sharded.

    Threefry takes twenty rounds and, on a CPU, as many passes over memory. This fuses with its neighbours.
    """
    first, second = jax.random.key_data(key)
    salt = _mix(first ^ jnp.uint32(zlib.crc32(site.encode())))
    index = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    return _mix(_mix(index + salt) ^ _mix(second + salt))


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: each bit of the input flips each bit of the output half the time."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def drop(x: jax.Array, key: jax.Array, rate: float, site: str) -> jax.Array:
    keep = random_bits(key, site, x.shape) >= jnp.uint32(rate * 2**32)
    return jnp.where(keep, x / (1 - rate), 0)


class HashedDropout(nnx.Module):
    """Stands in for `nnx.Dropout`. It reads the `dropout` stream's key, and does not advance the stream."""

    def __init__(self, rate: float, site: str) -> None:
        self.rate, self.site = rate, site

    def __call__(self, x: jax.Array, rngs: nnx.Rngs) -> jax.Array:
        return drop(x, rngs.dropout.key[...], self.rate, self.site) if self.rate else x

    def bound(self, rngs: nnx.Rngs | None) -> Site | None:
        return Site(rngs.dropout.key[...], self.rate, self.site) if rngs is not None and self.rate else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Site:
    """One place's dropout, as an argument for a function whose own gradient must draw the masks again."""

    key: jax.Array
    rate: float = field(metadata={"static": True})
    name: str = field(metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        """Arrays of one shape get the same mask, and other shapes get masks of their own."""
        return drop(x, self.key, self.rate, f"{self.name}/{x.shape}")
