"""Trained vectors for the last few tokens together, which spare the blocks from learning common sequences."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt

from jaxformer.layers.context import Context
from jaxformer.layers.linear import weight
from jaxformer.layers.recurrence import recent_tokens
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
        recent = recent_tokens(self, tokens.astype(jnp.int32), context, config.ngram_length, NO_TOKEN)
        rows = hashes(recent)[..., 1:] % config.ngram_buckets
        return constrain(table, None, "vocab", None)[jnp.arange(orders), rows].sum(2)


def hashes(recent: Int[Array, "... n"]) -> UInt[Array, "... n"]:
    """Hashes of the first token, the first two, and so on. The shift lets the high bits decide the bucket too."""
    found = [jnp.zeros(recent.shape[:-1], jnp.uint32)]
    for token in jnp.unstack((recent - NO_TOKEN).astype(jnp.uint32), axis=-1):
        mixed = (found[-1] + token) * jnp.uint32(MULTIPLIER)
        found.append(mixed ^ (mixed >> SHIFT))
    return jnp.stack(found[1:], axis=-1)
