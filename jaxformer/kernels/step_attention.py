"""Attention for one new token of each row, or a few, over the keys that a cache holds."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxformer.kernels.call import MASKED


def step_attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch kv_heads slots dim"],
    v: Float[Array, "batch kv_heads slots dim"],
    visible: Bool[Array, "batch #queries slots"],
    bias: Float[Array, "batch #heads queries slots"] | None,
    scale: float,
    softcap: float | None,
    sinks: Float[Array, "heads"] | None = None,
) -> Float[Array, "batch queries heads dim"]:
    batch, queries, heads, dim = q.shape
    grouped = q.swapaxes(1, 2).reshape(*k.shape[:2], -1, dim)  # All the queries that read one head of keys.

    def by_group(x: Array) -> Array:
        return jnp.broadcast_to(x, (batch, heads, queries, x.shape[-1])).reshape(*grouped.shape[:3], -1)

    logits = scale * jnp.einsum("bhgd,bhsd->bhgs", grouped, k, preferred_element_type=jnp.float32)
    if softcap is not None:
        logits = softcap * jnp.tanh(logits / softcap)
    if bias is not None:
        logits += by_group(bias)
    logits = jnp.where(by_group(visible[:, None]), logits, MASKED)
    weights = jax.nn.softmax(logits)
    if sinks is not None:
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(logits, -1, keepdims=True) - by_group(sinks[:, None, None]))
    mixed = jnp.einsum("bhgs,bhsd->bhgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return mixed.astype(v.dtype).reshape(batch, heads, queries, -1).swapaxes(1, 2)
