"""Attention's keys and values in generation. A layer with a window keeps only that many, in a ring."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformer.layers.context import Context
from jaxformer.parallel.mesh import constrain


class KVCache(NamedTuple):
    """Heads come before places, so that a step reads each head's keys in one stretch."""

    keys: Float[Array, "batch heads slots dim"]
    values: Float[Array, "batch heads slots dim"]
    positions: Int[Array, "batch slots"]  # Negative where a slot holds nothing to attend to.


def updated_cache(
    state: dict[str, Array], context: Context, k: Array, v: Array, window: int | None, first: int = 0
) -> KVCache:
    """Adds keys and values of [batch, length, heads, dim] to `state`. The `first` positions outlast the window."""
    if window is None or first + window >= context.max_cache_len:
        window, first = context.max_cache_len, 0
    slots = jnp.arange(first + window)
    now = context.positions if context.decoding else context.last_positions()[:, None]
    in_ring = now - (now - slots) % window
    positions = jnp.where(slots < first, jnp.where(slots <= now, slots, -1), jnp.where(in_ring < first, -1, in_ring))

    for name, new in (("keys", k), ("values", v)):
        if context.decoding:
            slot = jnp.where(now < first, now, first + (now - first) % window)[:, 0]
            kept = state[name].at[jnp.arange(len(new)), :, slot].set(new[:, 0], unique_indices=True)
        else:
            kept = jnp.take_along_axis(new, positions.clip(0)[:, :, None, None], axis=1, mode="clip").swapaxes(1, 2)
        state[name] = constrain(kept, "batch", "heads")
    return KVCache(state["keys"], state["values"], positions)
