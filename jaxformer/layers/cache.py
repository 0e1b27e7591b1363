"""What layers keep from one generated token to the next, in two variable collections.

Prompts are padded on the right and read in one ordinary pass. Each step then takes one token of each row, at that row's
own position. A layer with a window keeps only that many keys, in a ring.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformer.kernels.linear_attention import linear_attention
from jaxformer.layers.context import Context
from jaxformer.parallel.mesh import constrain

T = TypeVar("T")

PAST = "past"  # It changes with each token, so it follows a beam.
SOURCE = "source"  # It is the same for all the beams of a prompt.


class KVCache(NamedTuple):
    """Heads come before places, so that a step reads each head's keys in one stretch."""

    keys: Float[Array, "batch heads slots dim"]
    values: Float[Array, "batch heads slots dim"]
    positions: Int[Array, "batch slots"]  # Negative where a slot holds nothing to attend to.


def remember(module: nn.Module, context: Context, k: Array, v: Array, window: int | None, first: int = 0) -> KVCache:
    """Adds keys and values of [batch, length, heads, dim]. The `first` positions stay when the window has moved on."""
    if window is None or first + window >= context.max_cache_len:
        window, first = context.max_cache_len, 0
    slots = jnp.arange(first + window)
    now = context.positions if context.stepping else context.padding_mask.sum(1, keepdims=True) - 1  # type: ignore[union-attr]
    in_ring = now - (now - slots) % window
    positions = jnp.where(slots < first, jnp.where(slots <= now, slots, -1), jnp.where(in_ring < first, -1, in_ring))

    def stored(name: str, new: Array) -> Array:
        if context.stepping:
            slot = jnp.where(now < first, now, first + (now - first) % window)[:, 0]
            kept: Array = (
                module.get_variable(PAST, name).at[jnp.arange(len(new)), :, slot].set(new[:, 0], unique_indices=True)
            )
        else:
            kept = jnp.take_along_axis(new, positions.clip(0)[:, :, None, None], axis=1, mode="clip").swapaxes(1, 2)
        module.put_variable(PAST, name, kept := constrain(kept, "batch", "heads"))
        return kept

    return KVCache(stored("keys", k), stored("values", v), positions)


def of_source(module: nn.Module, context: Context, name: str, compute: Callable[[], T]) -> T:
    """Something that depends on an encoder's input alone, and so is computed with the prompt."""
    if context.stepping:
        return module.get_variable(SOURCE, name)
    value = compute()
    if context.max_cache_len:
        module.put_variable(SOURCE, name, value)
    return value


def summed_attention(module: nn.Module, context: Context, name: str, q: Array, k: Array, v: Array) -> Array:
    """`linear_attention`, whose whole past is one sum of k v^T."""
    if context.max_cache_len:
        keys, values = (jnp.repeat(x.astype(jnp.float32), q.shape[2] // x.shape[2], axis=2) for x in (k, v))
        total = jnp.einsum("bkhf,bkhd->bhfd", keys * context.padding_mask[..., None, None], values)  # type: ignore[index]
        module.put_variable(PAST, name, total := total + module.get_variable(PAST, name, 0))
        if context.stepping:
            return jnp.einsum("bqhf,bhfd->bqhd", q.astype(jnp.float32), total)
    return linear_attention(q, k, v, context.segment_ids, context.causal)
