"""Dropout with a traced rate and one key for each row, so masks do not depend on devices or micro-batches."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int


@struct.dataclass
class Dropout:
    """The randomness of one forward pass. `Dropout()` is none at all, as in evaluation."""

    keys: jax.Array | None = None  # One for each row.
    rate: Float[Array, ""] | float | None = None  # None, unlike 0.0, draws no mask.

    def fork(self, index: Int[Array, ""] | int) -> "Dropout":
        """Independent randomness for a layer, or for a place within one."""
        if self.keys is None:
            return self
        return Dropout(jax.vmap(jax.random.fold_in, (0, None))(self.keys, index), self.rate)

    def __call__(self, x: Float[Array, "batch ..."]) -> Float[Array, "batch ..."]:
        """A row may come as several entries that follow each other, as the tiles of its image do."""
        if self.keys is None or self.rate is None:
            return x
        keep, of_row = 1 - self.rate, (len(x) // len(self.keys), *x.shape[1:])
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, keep, of_row))(self.keys).reshape(x.shape)
        return jnp.where(kept, x.astype(jnp.float32) / keep, 0).astype(x.dtype)
