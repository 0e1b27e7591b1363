"""The two programs of generation: one reads the prompts, and one loops over new tokens on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxformer.config.model import ModelConfig
from jaxformer.decoding import search
from jaxformer.decoding.search import Given, Progress
from jaxformer.decoding.steps import Memory, read_prompts, read_token
from jaxformer.layers.cache import PAST
from jaxformer.models.weights import Tree
from jaxformer.objectives.objective import Features


class Layout(NamedTuple):
    beams: int
    capacity: int  # Positions of the decoder.
    cached: bool


class State(NamedTuple):
    progress: Progress
    memory: Memory
    prompt_lengths: Int[Array, "rows"]  # In the decoder.


def begin(
    config: ModelConfig, layout: Layout, variables: Tree, features: Features, given: Given, allowed: Array | None
) -> State:
    """The state after the first new token."""
    read = *read_prompts(config, variables, features, layout.capacity, layout.cached), features["real"].sum(1)
    logits, memory, lengths = jax.tree.map(lambda x: x.repeat(layout.beams, 0), read)
    progress = search.start(given, features["inputs"], features["real"], layout.beams, layout.capacity)
    return State(search.choose(progress, logits, given, allowed)[0], memory, lengths)


def advance(
    config: ModelConfig,
    layout: Layout,
    state: State,
    variables: Tree,
    given: Given,
    allowed: Array | None,
    halted: Bool[Array, "prompts"],
    until: Int[Array, ""],
) -> State:
    """Goes on until every prompt is done, or has so many new tokens. The host has `halted` some for its own reasons."""

    def step(state: State) -> State:
        progress = state.progress
        # Rows that are done go along with the rest, and must stay within the cache.
        positions = (state.prompt_lengths + progress.step - 1).clip(0, layout.capacity - 1)
        tokens = progress.tokens[:, progress.step - 1]
        logits, memory = read_token(config, variables, state.memory, tokens, positions, layout.capacity, layout.cached)
        progress, parents = search.choose(progress, logits, given, allowed)
        if parents is not None:
            memory |= {PAST: jax.tree.map(lambda x: x[parents], memory[PAST])}
        return State(progress, memory, state.prompt_lengths)

    state = state._replace(progress=state.progress._replace(done=state.progress.done | halted))
    return jax.lax.while_loop(lambda s: (s.progress.step < until) & ~jnp.all(s.progress.done), step, state)
