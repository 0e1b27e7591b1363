"""Trained vectors for the last few tokens together, which spare the blocks from learning common sequences."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt

from jaxformer.layers.cache import with_state
from jaxformer.layers.context import Context
from jaxformer.layers.linear import weight
from jaxformer.models.config import ModelConfig
from jaxformer.parallel.mesh import constrain

# Stored tables are only right under these, and under the hash that uses them.
MULTIPLIER, SHIFT = 0x9E3779B1, 15
NO_TOKEN = -1  # What lies before a document's start.


class Ngrams(nn.Module):
    """The sum over n of table[n, hash(the n tokens that end here)], for n from 2 to model.ngram_length."""

    config: ModelConfig

    @nn.compact
    def __call__(self, tokens: Int[Array, "batch length"], context: Context) -> Float[Array, "batch length width"]:
        config, orders = self.config, self.config.ngram_length - 1
        # Zero, so that an n-gram which training never met adds nothing.
        table = weight(self, "table", (orders, config.ngram_buckets, config.width), (None, "vocab", "width"))
        rows = hashes(with_state(self, context, partial(self._recent, tokens, context)))[..., 1:] % config.ngram_buckets
        return constrain(table, None, "vocab", None)[jnp.arange(orders), rows].sum(2)

    @nn.nowrap
    def _recent(self, tokens: Array, context: Context, earlier: Array | None) -> tuple[Array, Array | None]:
        """Each token, then those before it in its document, the nearest first. And those that the next step needs."""
        if earlier is not None:
            recent = jnp.concatenate([tokens, earlier], axis=1)[:, None]
        else:
            segments = jnp.ones_like(tokens) if context.segment_ids is None else context.segment_ids
            shifts = range(self.config.ngram_length)
            shifted = [jnp.where(_earlier(segments, by) == segments, _earlier(tokens, by), NO_TOKEN) for by in shifts]
            recent = jnp.stack(shifted, axis=-1)
        return recent, recent[jnp.arange(len(tokens)), context.last_positions(), :-1] if context.cache else None


def hashes(recent: Int[Array, "... n"]) -> UInt[Array, "... n"]:
    """Hashes of the first token, the first two, and so on. The shift lets the high bits decide the bucket too."""
    found = [jnp.zeros(recent.shape[:-1], jnp.uint32)]
    for token in jnp.unstack((recent - NO_TOKEN).astype(jnp.uint32), axis=-1):
        mixed = (found[-1] + token) * jnp.uint32(MULTIPLIER)
        found.append(mixed ^ (mixed >> SHIFT))
    return jnp.stack(found[1:], axis=-1)


def _earlier(x: Int[Array, "batch length"], by: int) -> Int[Array, "batch length"]:
    return jnp.pad(x.astype(jnp.int32), ((0, 0), (by, 0)), constant_values=NO_TOKEN)[:, : x.shape[1]]
