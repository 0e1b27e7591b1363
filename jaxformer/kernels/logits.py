"""One block of attention's logits in plain XLA, and the products that go with it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxformer.kernels.call import AttentionCall, Bias, DistanceBias, Span, distances

LogitBlock = Float[Array, "batch heads queries keys"]


def products(q: Float[Array, "batch queries heads dim"], k: Float[Array, "batch keys kv_heads dim"]) -> LogitBlock:
    batch, queries, heads, dim = q.shape
    # The query heads that share a key head are laid end to end, so keys are never copied.
    grouped = q.swapaxes(1, 2).reshape(batch, k.shape[2], -1, dim)
    result = jnp.einsum("bhqd,bhkd->bhqk", grouped, k.swapaxes(1, 2), preferred_element_type=jnp.float32)
    return result.reshape(batch, heads, queries, -1)


def sum_over_keys(
    weights: LogitBlock, v: Float[Array, "batch keys kv_heads dim"]
) -> Float[Array, "batch heads queries dim"]:
    grouped = weights.astype(v.dtype).reshape(len(v), v.shape[2], -1, v.shape[1])
    result = jnp.einsum("bhqk,bhkd->bhqd", grouped, v.swapaxes(1, 2), preferred_element_type=jnp.float32)
    return result.reshape(*weights.shape[:3], -1)


def sum_over_queries(
    weights: LogitBlock, q: Float[Array, "batch queries heads dim"], kv_heads: int
) -> Float[Array, "batch kv_heads keys dim"]:
    grouped = weights.astype(q.dtype).reshape(len(q), kv_heads, -1, weights.shape[3])
    q = q.swapaxes(1, 2).reshape(*grouped.shape[:3], -1)
    return jnp.einsum("bhqk,bhqd->bhkd", grouped, q, preferred_element_type=jnp.float32)


def bias_spans(call: AttentionCall, rows: Span, queries: Span, keys: Span) -> dict[int, Span]:
    """Where a block's part of the call's bias lies, by axis."""
    if isinstance(call.bias, DistanceBias):
        first = queries.start - (keys.start + keys.size - 1) + call.k.shape[1] - 1
        return {1: Span(first, queries.size + keys.size - 1)}
    return {2: queries, 3: keys} | ({0: rows} if call.bias is not None and len(call.bias) > 1 else {})


def part(x: Array, spans: dict[int, Span]) -> Array:
    for axis, span in spans.items():
        x = span.of(x, axis)
    return x


def logits_of(call: AttentionCall, block: LogitBlock, bias: Bias | None, queries: Span, keys: Span) -> LogitBlock:
    """The logits before masking, from a block of q k^T and its part of the bias."""
    logits = call.scale * block
    if call.softcap is not None:
        logits = call.softcap * jnp.tanh(logits / call.softcap)
    if isinstance(bias, DistanceBias):
        logits += jnp.where(keys.places < bias.unbiased, 0, _toeplitz(bias.values, queries.size, keys.size))
    elif bias is not None:
        logits += bias
    if call.slopes is not None:
        apart = abs(distances(queries, keys, call.shift)) * (keys.places >= call.mask.shared)
        logits -= jax.lax.stop_gradient(call.slopes)[:, None, None] * apart
    return logits


def logits(call: AttentionCall, rows: Span, queries: Span, keys: Span) -> LogitBlock:
    """A block's logits before masking."""
    block = products(part(call.q, {0: rows, 1: queries}), part(call.k, {0: rows, 1: keys}))
    bias = jax.tree.map(lambda x: part(x, bias_spans(call, rows, queries, keys)), call.bias)
    return logits_of(call, block, bias, queries, keys)


def visible(call: AttentionCall, rows: Span, queries: Span, keys: Span) -> Bool[Array, "#batch 1 queries keys"]:
    return jax.tree.map(lambda x: rows.of(x, 0), call.mask).block(queries, keys, call.shift)[:, None]


def _toeplitz(diagonals: Float[Array, "heads count"], queries: int, keys: int) -> Float[Array, "heads queries keys"]:
    """A Toeplitz matrix with no gather: rows that are read one shorter than they were written each shift by one.

    Indexing would be shorter, but its gradient is a scatter, which a GPU adds up in no fixed order.
    """
    heads, count = diagonals.shape
    written = jnp.tile(jnp.pad(diagonals[:, ::-1], ((0, 0), (0, 1))), (1, queries))
    return written[:, : queries * count].reshape(heads, queries, count)[:, :, queries - 1 : queries - 1 + keys]
