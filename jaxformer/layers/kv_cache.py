"""Attention's keys and values in generation. A layer with a window keeps only that many, in a ring."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformer.layers.context import Context
from jaxformer.parallel.mesh import constrain


class KVCache(NamedTuple):
    """Heads come before places, so that a step reads each head's keys in one stretch."""

    keys: Float[Array, "batch heads slots dim"]
    values: Float[Array, "batch heads slots dim"]
    positions: Int[Array, "batch #queries slots"]  # Negative where a slot holds nothing for that query to attend to.


def updated_cache(
    state: dict[str, Array], context: Context, k: Array, v: Array, window: int | None, first: int = 0
) -> KVCache:
    """Adds keys and values of [batch, length, heads, dim] to `state`. The `first` positions outlast the window."""
    assert context.cache
    if window is None or first + window >= context.max_cache_len:
        window, first = context.max_cache_len, 0
    # Drafted tokens may be taken back, so they must not overwrite a key that an earlier token sees.
    ring = state["keys"].shape[2] - first if context.decoding else window + context.cache.lookahead
    slots = jnp.arange(first + ring)
    now = (context.positions if context.decoding else context.last_positions()[:, None])[..., None]
    in_ring = now - (now - slots) % ring
    if ring > window:  # The slot of a later token then seems to hold one from before the window.
        in_ring = jnp.where(now - in_ring < window, in_ring, -1)
    positions = jnp.where(slots < first, jnp.where(slots <= now, slots, -1), jnp.where(in_ring < first, -1, in_ring))

    for name, new in (("keys", k), ("values", v)):
        if context.decoding:
            slot = jnp.where(now < first, now, first + (now - first) % ring)[..., 0]
            kept = state[name].at[jnp.arange(len(new))[:, None], :, slot].set(new, unique_indices=True)
            # For a single row, XLA would repeat the write inside the attention, and copy the whole cache to do so.
            kept = jax.lax.optimization_barrier(kept)
        else:
            kept = jnp.take_along_axis(new, positions.clip(0)[:, 0, :, None, None], axis=1, mode="clip").swapaxes(1, 2)
        state[name] = constrain(kept, "batch", "heads")
    return KVCache(state["keys"], state["values"], positions)
