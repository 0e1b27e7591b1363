"""The two programs of generation: one reads the prompts, and one loops over new tokens on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxformer.inference import search
from jaxformer.inference.decode import Cache, decode_step, prefill
from jaxformer.inference.search import Given, Progress
from jaxformer.layers.cache import PAST
from jaxformer.models.config import ModelConfig
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features


class DecodeShape(NamedTuple):
    beams: int
    max_cache_len: int  # Positions of the decoder.
    cached: bool


class DecodeState(NamedTuple):
    progress: Progress
    cache: Cache
    prompt_lengths: Int[Array, "rows"]  # In the decoder.


def begin(
    config: ModelConfig, layout: DecodeShape, variables: Tree, features: Features, given: Given, allowed: Array | None
) -> DecodeState:
    """The state after the first new token."""
    read = *prefill(config, variables, features, layout.max_cache_len, layout.cached), features["padding_mask"].sum(1)
    logits, cache, lengths = jax.tree.map(lambda x: x.repeat(layout.beams, 0), read)
    progress = search.start(given, features["inputs"], features["padding_mask"], layout.beams, layout.max_cache_len)
    return DecodeState(search.choose(progress, logits, given, allowed)[0], cache, lengths)


def advance(
    config: ModelConfig,
    layout: DecodeShape,
    state: DecodeState,
    variables: Tree,
    given: Given,
    allowed: Array | None,
    halted: Bool[Array, "prompts"],
    until: Int[Array, ""],
) -> DecodeState:
    """Goes on until every prompt is done, or has so many new tokens. The host has `halted` some for its own reasons."""

    def step(state: DecodeState) -> DecodeState:
        progress = state.progress
        # Rows that are done go along with the rest, and must stay within the cache.
        positions = (state.prompt_lengths + progress.step - 1).clip(0, layout.max_cache_len - 1)
        tokens = progress.tokens[:, progress.step - 1]
        logits, cache = decode_step(
            config, variables, state.cache, tokens, positions, layout.max_cache_len, layout.cached
        )
        progress, parents = search.choose(progress, logits, given, allowed)
        if parents is not None:
            cache |= {PAST: jax.tree.map(lambda x: x[parents], cache[PAST])}
        return DecodeState(progress, cache, state.prompt_lengths)

    state = state._replace(progress=state.progress._replace(done=state.progress.done | halted))
    return jax.lax.while_loop(lambda s: (s.progress.step < until) & ~jnp.all(s.progress.done), step, state)
