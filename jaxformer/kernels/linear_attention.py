"""sum_j (q_i . k_j) v_j over the keys of a query's own document, in time and memory linear in the length."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformer.kernels.chunks import from_chunks, to_chunks
from jaxformer.kernels.flops import is_counting


def linear_attention(
    q: Float[Array, "batch length heads features"],
    k: Float[Array, "batch length #heads features"],
    v: Float[Array, "batch length #heads dim"],
    segment_ids: Int[Array, "batch length"] | None,
    causal: bool,
) -> Float[Array, "batch length heads dim"]:
    """In float32. A document's tokens are next to each other, and segment 0 is padding. Heads may be grouped."""
    segments = jnp.ones(q.shape[:2], jnp.int32) if segment_ids is None else jnp.asarray(segment_ids, jnp.int32)
    q, k, v = (jnp.repeat(x.astype(jnp.float32), q.shape[2] // x.shape[2], axis=2) for x in (q, k, v))
    if is_counting():  # Each token adds to the sum of k v^T and reads it, whatever the chunks.
        return jnp.einsum("bqhf,bhfd->bqhd", q, jnp.einsum("bkhf,bkhd->bhfd", k, v))
    out = _over_earlier(q, k, v, segments, diagonal=0)
    if causal:
        return out
    q, k, v, segments = (x[:, ::-1] for x in (q, k, v, segments))
    return out + _over_earlier(q, k, v, segments, diagonal=-1)[:, ::-1]


def _over_earlier(q: Array, k: Array, v: Array, segments: Array, diagonal: int) -> Array:
    """Within a chunk by a masked product, and across chunks by a running sum of k v^T for the open document."""
    batch, length, heads, features = q.shape

    def step(carried: tuple[Array, Array], chunk: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (state, document), (q, k, v, ids) = carried, chunk
        visible = (ids[:, :, None] == ids[:, None]) & jnp.tri(ids.shape[1], k=diagonal, dtype=bool)
        out = jnp.einsum("bhqk,bkhd->bqhd", jnp.einsum("bqhf,bkhf->bhqk", q, k) * visible[:, None], v)
        out += jnp.einsum("bqhf,bhfd->bqhd", q, state) * (ids == document)[..., None, None]
        last = ids[:, -1:]
        added = jnp.einsum("bkhf,bkhd->bhfd", k * (ids == last)[..., None, None], v)
        return (state * (last == document)[..., None, None] + added, last), out * (ids != 0)[..., None, None]

    start = jnp.zeros((batch, heads, features, v.shape[-1])), jnp.zeros((batch, 1), jnp.int32)
    return from_chunks(jax.lax.scan(step, start, tuple(map(to_chunks, (q, k, v, segments))))[1], length)
