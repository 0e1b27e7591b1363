"""Blocks held in a warpgroup's registers, laid out as wgmma gives them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array


def zeros(*shape: int) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def per_row(rows: int, value: float) -> Array:
    return plgpu.layout_cast(jnp.full(rows, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def along(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), plgpu.Layout.WGMMA)


def indices(shape: tuple[int, ...], axis: int) -> Array:
    # The compiler simplifies the indices of a vector, but not those of a matrix.
    vector = plgpu.broadcasted_iota(jnp.int32, (shape[axis],), 0, layout=plgpu.Layout.WGMMA.reduce(1 - axis))
    return along(vector, shape, axis)


def load_along(ref: Any, shape: tuple[int, ...], axis: int) -> Array:
    return along(plgpu.layout_cast(ref[...], plgpu.Layout.WGMMA.reduce(1 - axis)), shape, axis)


def accumulate(products: Callable[..., None], *sums: Array, carried: tuple[Array, ...] = ()) -> list[Array]:
    """Calls `products` with an accumulator for each sum and a reference to each other, and waits for their values."""
    return pl.run_state(lambda refs: products(*refs))([*map(plgpu.ACC.init, sums), *carried])


def finished(accumulator: Any, still_running: int = 0) -> Array:
    """A product's result, once all but the latest `still_running` products have ended."""
    # Without the barrier the compiler may move arithmetic on the result to before the wait.
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(accumulator, wait_n=still_running))
