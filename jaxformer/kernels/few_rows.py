"""A product of a large matrix with a few rows, as in a step of generation."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FEW_ROWS = 128
# With AVX2, XLA multiplies 16 columns at a time. If over 5 are left, they are faster as 8 or 16: 12 take twice as long.
TILE, SHORT_TAIL = 16, 5


def times_few_rows(
    matrix: Float[Array, "outputs inputs"], x: Float[Array, "... inputs"], dtype: DTypeLike
) -> Float[Array, "... outputs"]:
    """x @ matrix.T. A CPU repacks a product's right side every time, so this keeps the matrix on the left."""
    rows = x.reshape(-1, x.shape[-1])
    spare = -len(rows) % (TILE // 2) if len(rows) % TILE > SHORT_TAIL else 0
    # Without the barriers XLA folds the transposes away, and swaps the sides back.
    columns = jax.lax.optimization_barrier(jnp.pad(rows, ((0, spare), (0, 0))).T)
    product = jax.lax.optimization_barrier(jnp.dot(matrix.astype(x.dtype), columns, preferred_element_type=dtype))
    return product.T[: len(rows)].reshape(*x.shape[:-1], -1)
