"""The list of tiles that a kernel walks. A tile that the mask hides is not on it, so it costs no step and no copy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxformer.kernels.block_table import block_table
from jaxformer.kernels.call import AttentionCall

LANES = 128
DEFAULT_BLOCKS = (512, 512)
# The list lies in scalar memory, which holds 1 MiB. One row's always fits, because long rows get larger blocks.
MAX_STEPS = 2**17
INDEX_BITS = 8
MAX_LENGTH = 1024 << INDEX_BITS


class GridStep(NamedTuple):
    """One tile. Steps that add to the same block of the result follow each other, from a `first` to a `last`."""

    query_block: Array
    key_block: Array
    whole: Array  # It needs no mask.
    partial: Array  # If it is neither whole nor partial, there is nothing to compute.
    first: Array
    last: Array

    def pack(self) -> Array:
        packed = self.query_block | self.key_block << INDEX_BITS
        for place, flag in enumerate(self[2:], 2 * INDEX_BITS):
            packed |= flag.astype(jnp.int32) << place
        return packed

    @classmethod
    def unpack(cls, packed: Array) -> "GridStep":
        blocks = ((packed >> place) & (2**INDEX_BITS - 1) for place in (0, INDEX_BITS))
        return cls(*blocks, *(packed & (1 << (2 * INDEX_BITS + place)) != 0 for place in range(4)))


def block_sizes(call: AttentionCall) -> tuple[int, int]:
    """The sizes that the call asks for, evened out so that the last block is not mostly padding."""

    def fit(length: int, size: int) -> int:
        count = min(-(-length // size), 2**INDEX_BITS)
        return -(-length // (count * LANES)) * LANES

    queries, keys = call.blocks or DEFAULT_BLOCKS
    return fit(call.q.shape[1], queries), fit(call.k.shape[1], keys)


def most_steps(call: AttentionCall) -> int:
    """A bound on one row's steps that holds whatever the segments and the prefix are."""
    (query_block, key_block), queries, keys = block_sizes(call), call.q.shape[1], call.k.shape[1]
    spans = (call.mask.key_span(range(i, i + query_block), keys, call.shift) for i in range(0, queries, query_block))
    return sum(span[-1] // key_block - span[0] // key_block + 1 for span in spans) + -(-keys // key_block)


def schedule(call: AttentionCall, by_keys: bool) -> tuple[Int[Array, "#batch steps"], Int[Array, ""]]:
    """Each row's packed steps, a block of queries (or of keys) after another, and how many the busiest row has."""
    needed, whole = jnp.broadcast_arrays(*block_table(call, *block_sizes(call)))
    if by_keys:
        needed, whole = needed.swapaxes(1, 2), whole.swapaxes(1, 2)
    outer, inner = (jax.lax.broadcasted_iota(jnp.int32, needed.shape, axis) for axis in (1, 2))
    # A block that meets no other still gets one step, which writes its zeros.
    visited = needed | (~needed.any(-1, keepdims=True) & (inner == 0))
    rank = visited.cumsum(-1)
    blocks = (inner, outer) if by_keys else (outer, inner)
    steps = GridStep(*blocks, needed & whole, needed & ~whole, rank == 1, rank == rank[..., -1:]).pack()
    size = most_steps(call)

    def compact(steps: Array, visited: Array) -> Array:
        listed, count = steps.ravel()[jnp.flatnonzero(visited, size=size)], visited.sum()
        # A row that has finished stays on its last tile with no flag set, so nothing is copied or computed.
        return jnp.where(jnp.arange(size) < count, listed, listed[count - 1] & (4**INDEX_BITS - 1))

    return jax.vmap(compact)(steps, visited), visited.sum((1, 2), jnp.int32).max()
