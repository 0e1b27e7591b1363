"""A recurrence over tokens that is right on packed rows, on padded prompts and in a decode step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.layers.context import Context


def scan_tokens(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, inputs: Any, context: Context) -> Any:
    """Runs `step(state, token) -> (state, output)` along arrays of [batch, length, ...]. Gives (outputs, state).

    Each packed document starts from the `state` that is given, and the last state is the one before the padding.
    """
    shape = jax.tree.leaves(inputs)[0].shape[:2]
    segments = jnp.ones(shape, jnp.int32) if context.segment_ids is None else context.segment_ids
    starts = segments != jnp.roll(segments, 1, axis=1)

    def by_row(condition: Array, chosen: Any, otherwise: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(condition.reshape(-1, *[1] * (b.ndim - 1)), a, b), chosen, otherwise)

    def advance(before: Any, item: tuple[Any, Array, Array | None]) -> tuple[Any, Any]:
        token, is_start, is_token = item
        after, output = step(by_row(is_start, state, before), token)
        return after if is_token is None else by_row(is_token, after, before), output

    by_position = jax.tree.map(lambda x: x.swapaxes(0, 1), (inputs, starts, context.cache and context.padding_mask))
    last, outputs = jax.lax.scan(advance, state, by_position)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), outputs), last
