"""Trained vectors that a model reads before each row."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformer.layers.context import Context

OWN_SEGMENT = -1


def behind_prompt(
    prompt: Float[Array, "tokens width"], x: Float[Array, "batch length width"], context: Context
) -> tuple[Float[Array, "batch tokens+length width"], Context]:
    """Each of a row's documents follows the prompt as if it were alone. In generation the cache holds it."""
    count, positions = len(prompt), context.positions + len(prompt)
    context = dataclasses.replace(
        context, positions=positions, max_cache_len=context.max_cache_len and context.max_cache_len + count
    )
    if context.decoding:
        return x, context

    def before(first: Array, rest: Array) -> Array:
        return jnp.concatenate([jnp.broadcast_to(first, (len(rest), *first.shape)).astype(rest.dtype), rest], axis=1)

    def marked(rest: Array | None, mark: int) -> Array | None:
        return None if rest is None else before(jnp.full(count, mark), rest)

    return before(prompt, x), dataclasses.replace(
        context,
        positions=before(jnp.arange(count), positions),
        segment_ids=marked(context.segment_ids, OWN_SEGMENT),
        shared=count * (context.segment_ids is not None),
        padding_mask=marked(context.padding_mask, True),
        prefix=marked(context.prefix, True),
        output_positions=None if context.output_positions is None else context.output_positions + count,
    )
