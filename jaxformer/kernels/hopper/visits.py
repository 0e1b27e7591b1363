"""The blocks that each tile of a kernel visits: those that need a mask first, and then those that need none."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxformer.kernels.block_table import BlockTable


class Visits(NamedTuple):
    """A span of `blocks` from `first`, inside which a run of `whole` blocks from `first_whole` needs no mask."""

    first: Array
    blocks: Array
    first_whole: Array
    whole: Array

    def block(self, visit: Array) -> Array:
        edges, block = self.blocks - self.whole, self.first + visit
        edge = jnp.where(block < self.first_whole, block, block + self.whole)
        return jnp.where(visit < edges, edge, self.first_whole + visit - edges)


def plan_visits(needed: BlockTable, whole: BlockTable) -> Int[Array, "#batch tiles 4"]:
    """The fields of `Visits` for each row of the tables. Every tile has a first visit, and that one is masked.

    Four numbers keep tables out of the inner loop. Only segment ids that are out of order leave gaps in a span,
    and the mask then hides the blocks in them.
    """
    blocks = jnp.arange(needed.shape[-1], dtype=jnp.int32)
    first = needed.argmax(-1)
    count = jnp.where(needed, blocks, 0).max(-1) + 1 - first
    first_whole = whole.argmax(-1)
    stop_whole = jnp.where(~whole & (blocks >= first_whole[..., None]), blocks, len(blocks)).min(-1)
    return jnp.stack([first, count, first_whole, jnp.minimum(stop_whole - first_whole, count - 1)], -1, dtype=jnp.int32)
