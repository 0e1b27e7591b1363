"""Ways to look at earlier tokens that are right on packed rows, on padded prompts and in a decode step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.layers.cache import with_state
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


def recent_tokens(module: Any, x: Array, context: Context, count: int, fill: float = 0) -> Array:
    """From [batch, length, ...] to [batch, length, count, ...]: each token, then those before it, the nearest first.

    What would lie before a document's start is `fill`.
    """
    return jnp.stack(shifted_tokens(module, x, context, count, fill), axis=2)


def shifted_tokens(module: Any, x: Array, context: Context, count: int, fill: float = 0) -> list[Array]:
    """`recent_tokens` as a list: x, then x shifted by one token, and so on."""

    def earlier(values: Array, by: int, fill: float) -> Array:
        padding = [(0, 0), (by, 0)] + [(0, 0)] * (values.ndim - 2)
        return jnp.pad(values, padding, constant_values=fill)[:, : values.shape[1]]

    def in_document(by: int) -> Array:
        if context.segment_ids is None:
            return earlier(x, by, fill)
        segments = jnp.expand_dims(context.segment_ids.astype(jnp.int32), tuple(range(2, x.ndim)))
        return jnp.where(earlier(segments, by, -1) == segments, earlier(x, by, fill), fill)

    def shifted(kept: Array | None) -> tuple[list[Array], Array | None]:
        copies = [
            jnp.asarray(x),
            *(in_document(by) if kept is None else kept[:, by - 1 : by] for by in range(1, count)),
        ]
        if not context.cache:
            return copies, None
        last = jnp.arange(len(x)), context.last_positions()
        return copies, jnp.stack([copy[last] for copy in copies], axis=1)[:, :-1]

    return with_state(module, context, shifted)
