"""A product of a large matrix with a few rows, as in a step of generation."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FEW_ROWS = 128


def times_few_rows(
    matrix: Float[Array, "outputs inputs"], x: Float[Array, "... inputs"], dtype: DTypeLike
) -> Float[Array, "... outputs"]:
    """x @ matrix.T. A CPU repacks a product's right side every time, so this keeps the matrix on the left."""
    # Without the barriers XLA folds the transposes away, and swaps the sides back.
    columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    product = jax.lax.optimization_barrier(jnp.dot(matrix.astype(x.dtype), columns, preferred_element_type=dtype))
    return product.T.reshape(*x.shape[:-1], -1)
