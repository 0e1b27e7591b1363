"""Attention for one new token of each row, over the keys that a cache holds."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxformer.kernels.call import MASKED


def step_attention(
    q: Float[Array, "batch 1 heads dim"],
    k: Float[Array, "batch kv_heads slots dim"],
    v: Float[Array, "batch kv_heads slots dim"],
    visible: Bool[Array, "batch slots"],
    bias: Float[Array, "batch #heads slots"] | None,
    scale: float,
    softcap: float | None,
    sinks: Float[Array, "heads"] | None = None,
) -> Float[Array, "batch 1 heads dim"]:
    grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
    logits = scale * jnp.einsum("bhgd,bhsd->bhgs", grouped, k, preferred_element_type=jnp.float32)
    if softcap is not None:
        logits = softcap * jnp.tanh(logits / softcap)
    if bias is not None:
        logits += jnp.broadcast_to(bias, (len(q), q.shape[2], k.shape[2])).reshape(logits.shape)
    logits = jnp.where(visible[:, None, None], logits, MASKED)
    weights = jax.nn.softmax(logits)
    if sinks is not None:
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(logits, -1) - sinks.reshape(k.shape[1], -1))[..., None]
    mixed = jnp.einsum("bhgs,bhsd->bhgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return mixed.astype(v.dtype).reshape(*q.shape[:3], -1)
