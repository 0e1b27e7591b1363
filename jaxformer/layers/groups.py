"""Rows that hold one prompt and then a group of completions, each of which sees the prompt and not the others.

Work on single tokens then reads the prompt once. Only attention takes the row apart, so every backend serves it.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

COMPLETIONS = "jaxformer/completions"  # The feature that marks such rows.
Completions = Int[Array, "batch group tokens"]  # Only their shape is read.


def apart(x: Shaped[Array, "batch length ..."], completions: Completions) -> Shaped[Array, "rows shorter ..."]:
    """A row for each completion, behind a copy of its prompt."""
    batch, size, tokens = completions.shape
    prompt, rest = jnp.split(x, [x.shape[1] - size * tokens], axis=1)
    return jnp.concatenate([prompt.repeat(size, 0), rest.reshape(batch * size, tokens, *x.shape[2:])], axis=1)


def together(x: Shaped[Array, "rows shorter ..."], completions: Completions) -> Shaped[Array, "batch length ..."]:
    """The inverse of `apart`."""
    batch, size, tokens = completions.shape
    prompts, rest = jnp.split(x.reshape(batch, size, *x.shape[1:]), [x.shape[1] - tokens], axis=2)
    return jnp.concatenate([prompts[:, 0], rest.reshape(batch, size * tokens, *x.shape[2:])], axis=1)
