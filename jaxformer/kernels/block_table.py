"""Which blocks of the matrix of logits a kernel may skip, and which need no mask, from each block's extremes alone."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxformer.kernels.call import AttentionCall

BlockTable = Bool[Array, "#batch query_blocks key_blocks"]


def block_table(call: AttentionCall, query_block: int, key_block: int) -> tuple[BlockTable, BlockTable]:
    """(needed, whole). No query sees a key in a block that is not needed, and all see all in one that is whole.

    A block that reaches past the end of the keys is never whole.
    """
    mask, queries, keys = call.mask, call.q.shape[1], call.k.shape[1]
    first_query, first_key = jnp.arange(0, queries, query_block)[None, :, None], jnp.arange(0, keys, key_block)
    least = first_query + call.shift - (jnp.minimum(first_key + key_block, keys) - 1)
    most = jnp.minimum(first_query + query_block, queries) - 1 + call.shift - first_key
    needed, whole = jnp.ones(least.shape, bool), jnp.broadcast_to(first_key + key_block <= keys, least.shape)
    shared = first_key < mask.shared
    if mask.causal:
        prefix = jnp.zeros((1, 1, 1), bool) if mask.prefix is None else _blocked(mask.prefix, key_block)
        needed &= (most >= 0) | prefix.any(-1)[:, None]
        whole &= (least >= 0) | prefix.all(-1)[:, None]
    if mask.window is not None:
        near = (least < mask.window) & (most > -mask.window) | shared
        if mask.global_queries is not None and mask.global_keys is not None:
            near |= _blocked(mask.global_queries, query_block).any(-1)[:, :, None]
            near |= _blocked(mask.global_keys, key_block).any(-1)[:, None]
        needed &= near
        whole &= (most < mask.window) & (least > -mask.window)
    if mask.query_segments is not None and mask.key_segments is not None:
        query_low, query_high, one_query = (x[:, :, None] for x in _extremes(mask.query_segments, query_block))
        key_low, key_high, one_key = (x[:, None] for x in _extremes(mask.key_segments, key_block))
        needed &= (query_low <= key_high) & (key_low <= query_high) | shared
        whole &= one_query & one_key & (query_low == key_low)
    return needed, whole


def _blocked(x: Array, size: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)], "edge").reshape(len(x), -1, size)


def _extremes(segments: Array, size: int) -> tuple[Array, Array, Array]:
    """Each block's lowest and highest segment, padding aside, and whether it is all one segment."""
    blocks, limits = _blocked(segments.astype(jnp.int32), size), jnp.iinfo(jnp.int32)
    low = blocks.min(-1, where=blocks != 0, initial=limits.max)
    high = blocks.max(-1, where=blocks != 0, initial=limits.min)
    return low, high, (low == high) & (blocks != 0).all(-1)
