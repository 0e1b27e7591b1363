"""Attention in plain XLA, a block of queries at a time, over only the keys that the block can see."""

import dataclasses
from collections.abc import Iterator
from functools import reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxformer.kernels.backend import Backend
from jaxformer.kernels.call import MASKED, AttentionCall, distances
from jaxformer.kernels.flash import Flash, Output, PerQuery

MIN_BLOCK = 128
MAX_BLOCKS = 16  # Blocks are unrolled, so their number bounds compile time.


def reference_attention(call: AttentionCall) -> Output:
    """The whole matrix of logits at once."""
    return _attend(call, range(call.q.shape[1]), range(call.k.shape[1]))[0]


def forward(call: AttentionCall) -> tuple[Output, PerQuery]:
    outputs, log_sums = zip(*(_attend(call, queries, keys) for queries, keys in _blocks(call)), strict=True)
    return jnp.concatenate(outputs, axis=1), jnp.concatenate(log_sums, axis=2)


def backward(call: AttentionCall, d_out: Output, log_sum: PerQuery, delta: PerQuery) -> tuple[Array, Array, Array]:
    def surrogate(q: Array, k: Array, v: Array) -> Array:
        """sum(p (d_out . v - delta)) with the softmax's denominator held fixed, which has attention's gradients."""
        total = jnp.zeros(())
        for queries, keys in _blocks(call):
            rows = slice(queries.start, queries.stop)
            logits, visible = _logits(dataclasses.replace(call, q=q, k=k), queries, keys)
            weights = jnp.exp(logits - log_sum[:, :, rows, None]) * visible
            total += (
                weights * (_products(d_out[:, rows], v[:, keys.start : keys.stop]) - delta[:, :, rows, None])
            ).sum()
        return total

    return jax.grad(surrogate, (0, 1, 2))(call.q, call.k, call.v)


def largest_logit(call: AttentionCall) -> Float[Array, ""]:
    """The largest logit that the mask lets through, the usual first sign of an unstable run."""
    call = jax.lax.stop_gradient(call)
    return reduce(jnp.maximum, [_logits(call, queries, keys)[0].max() for queries, keys in _blocks(call)])


def _blocks(call: AttentionCall) -> Iterator[tuple[range, range]]:
    length = call.q.shape[1]
    size = max(MIN_BLOCK, -(-length // MAX_BLOCKS))
    for start in range(0, length, size):
        queries = range(start, min(start + size, length))
        yield queries, call.mask.key_span(queries, call.k.shape[1], call.shift)


def _products(
    q: Float[Array, "batch queries heads dim"], k: Float[Array, "batch keys kv_heads dim"]
) -> Float[Array, "batch heads queries keys"]:
    batch, queries, heads, dim = q.shape
    # The query heads that share a key head are laid end to end, so keys are never copied.
    grouped = q.swapaxes(1, 2).reshape(batch, k.shape[2], -1, dim)
    products = jnp.einsum("bhqd,bhkd->bhqk", grouped, k.swapaxes(1, 2), preferred_element_type=jnp.float32)
    return products.reshape(batch, heads, queries, -1)


def _logits(
    call: AttentionCall, queries: range, keys: range
) -> tuple[Float[Array, "batch heads queries keys"], Bool[Array, "#batch 1 queries keys"]]:
    rows, columns = slice(queries.start, queries.stop), slice(keys.start, keys.stop)
    logits = call.scale * _products(call.q[:, rows], call.k[:, columns])
    if call.softcap is not None:
        logits = call.softcap * jnp.tanh(logits / call.softcap)
    if call.bias is not None:
        logits += call.bias[:, :, rows, columns]
    if call.slopes is not None:
        apart = abs(distances(queries, keys, call.shift)) * (jnp.arange(keys.start, keys.stop) >= call.mask.shared)
        logits -= jax.lax.stop_gradient(call.slopes)[:, None, None] * apart
    visible = call.mask.block(queries, keys, call.shift)[:, None]
    return jnp.where(visible, logits, MASKED), visible


def _attend(call: AttentionCall, queries: range, keys: range) -> tuple[Output, PerQuery]:
    logits, visible = _logits(call, queries, keys)
    # The softmax's division waits until after the values are mixed. Forward and backward, that is work on
    # [queries, dim] instead of on [queries, keys].
    peak = jax.lax.stop_gradient(logits).max(-1, keepdims=True)
    weights = jnp.exp(logits - peak)
    total = weights.sum(-1, keepdims=True)
    share = visible.any(-1, keepdims=True) / total
    if call.drops:
        keep = 1 - call.dropout_rate

        def kept(key: jax.Array) -> jax.Array:
            return jax.random.bernoulli(jax.random.fold_in(key, queries.start), keep, weights.shape[1:])

        weights = jnp.where(jax.vmap(kept)(call.dropout_keys), weights / keep, 0)  # type: ignore[arg-type]
    v = call.v[:, keys.start : keys.stop].swapaxes(1, 2)
    batch, heads = weights.shape[:2]
    grouped = weights.astype(v.dtype).reshape(batch, v.shape[1], -1, len(keys))
    out = jnp.einsum("bhqk,bhkd->bhqd", grouped, v, preferred_element_type=jnp.float32)
    out = (out.reshape(batch, heads, len(queries), -1) * share).astype(v.dtype).swapaxes(1, 2)
    return out, (peak + jnp.log(total))[..., 0]


BACKEND = Backend(lambda call: forward(call)[0], flash=Flash(forward, backward))
REFERENCE = Backend(reference_attention)
