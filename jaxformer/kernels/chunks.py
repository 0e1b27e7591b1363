"""A row as chunks for a loop to run over, and back."""

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from jaxformer.parallel.mesh import constrain, shards

CHUNK = 64


def to_chunks(x: Shaped[Array, "batch length ..."]) -> Shaped[Array, "chunks batch size ..."]:
    """Zeros fill up the last chunk. The axis after the length is that of the heads."""
    batch, length = x.shape[:2]
    size = min(CHUNK, length)
    x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
    return _placed(x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1))


def from_chunks(chunks: Shaped[Array, "chunks batch size ..."], length: int) -> Shaped[Array, "batch length ..."]:
    return _placed(chunks).swapaxes(0, 1).reshape(chunks.shape[1], -1, *chunks.shape[3:])[:, :length]


def _placed(chunks: Array) -> Array:
    """A split row is gathered once, and so are heads that do not divide evenly. A loop would do it for every chunk."""
    if chunks.ndim > 3 and chunks.shape[3] % shards("heads") == 0:
        return constrain(chunks, None, "batch", None, "heads")
    return constrain(chunks, None, "batch", None)
