"""The compiled programs of generation: prefill with the first token, the decode loop, and a sampler's own loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformer.core.errors import UserError
from jaxformer.core.settings import join_traced
from jaxformer.inference import search
from jaxformer.inference.decode import Cache, decode_step, prefill
from jaxformer.inference.samplers import Draft, Sampler
from jaxformer.inference.search import Logits, SearchParams, SearchState
from jaxformer.kernels.flops import count_flops
from jaxformer.layers.cache import PAST
from jaxformer.models.config import ModelConfig
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features, Model
from jaxformer.tokenization.tokenizer import Tokenizer


class DecodeShape(NamedTuple):
    """What the programs are compiled for."""

    sampler: Sampler  # Without its traced settings.
    beams: int
    max_cache_len: int  # Positions of the decoder.
    cached: bool  # False: there is no KV cache, and each step reads the whole row.
    group_size: int = 1  # Outputs that share one prefill.
    draft_tokens: int = 0  # In each round of speculative decoding.


class DecodeState(NamedTuple):
    search: SearchState
    cache: Cache
    prompt_lengths: Int[Array, "rows"]  # In the decoder.


def begin(
    config: ModelConfig,
    shape: DecodeShape,
    variables: Tree,
    features: Features,
    params: SearchParams,
    allowed: Bool[Array, "rows vocab"] | None,
) -> DecodeState:
    """Prefills the cache with the prompts, and picks the first new token. `allowed` is a constraint's mask."""
    logits, cache = prefill(config, variables, features, shape.max_cache_len, shape.cached, shape.draft_tokens)
    read = logits, cache, features["padding_mask"].sum(1)
    logits, cache, lengths = jax.tree.map(lambda x: x.repeat(shape.group_size * shape.beams, 0), read)
    prompts, padding_mask = (features[name].repeat(shape.group_size, 0) for name in ("inputs", "padding_mask"))
    start = search.start(params, prompts, padding_mask, shape.beams, shape.max_cache_len)
    return DecodeState(add_token(shape.sampler, start, logits, params, allowed)[0], cache, lengths)


def advance(
    config: ModelConfig,
    shape: DecodeShape,
    state: DecodeState,
    variables: Tree,
    params: SearchParams,
    allowed: Bool[Array, "rows vocab"] | None,
    halted: Bool[Array, "prompts"],
    until: Int[Array, ""],
) -> DecodeState:
    """Decodes until every prompt is done or has `until` new tokens. The host has `halted` some, as at a stop text."""

    def step(state: DecodeState) -> DecodeState:
        last = state.search.step - 1
        # Rows that are done go along with the rest, and must stay within the cache.
        positions = (state.prompt_lengths + last).clip(0, shape.max_cache_len - 1)
        tokens = state.search.tokens[:, last]
        logits, cache = decode_step(
            config, variables, state.cache, tokens, positions, shape.max_cache_len, shape.cached
        )
        after, parents = add_token(shape.sampler, state.search, logits, params, allowed)
        if parents is not None:
            cache |= {PAST: jax.tree.map(lambda x: x[parents], cache[PAST])}
        return DecodeState(after, cache, state.prompt_lengths)

    state = state._replace(search=state.search._replace(done=state.search.done | halted))
    return jax.lax.while_loop(lambda s: (s.search.step < until) & ~jnp.all(s.search.done), step, state)


def add_token(
    sampler: Sampler, state: SearchState, logits: Logits, params: SearchParams, allowed: Array | None = None
) -> tuple[SearchState, Int[Array, "rows"] | None]:
    logits, allowed = search.masked(logits, state.step, params, allowed)
    return join_traced(sampler, params.sampler_settings).step(state, logits, params, allowed)


def fill(
    config: ModelConfig, sampler: Sampler, tokenizer: Tokenizer, weights: Tree, rows: Features, params: SearchParams
) -> tuple[Int[Array, "rows length"], Float[Array, ""]]:
    """Runs `Sampler.generate` on a draft of these rows. It also returns that work as a number of forward passes."""

    def generate(weights: Tree, rows: Features, params: SearchParams) -> Array:
        draft = Draft(**rows, tokenizer=tokenizer, params=params)
        tokens = join_traced(sampler, params.sampler_settings).generate(Model.of(config, weights), draft)
        name = f"The sampler {sampler.option_name!r}"
        if jnp.shape(tokens) != draft.tokens.shape:
            raise UserError(f"{name} must return tokens of the draft's shape {draft.tokens.shape}.")
        if not draft.has_sampled and any(x is not None for x in (params.temperature, params.top_k, params.top_p)):
            raise UserError(f"{name} never calls draft.sample, so temperature, top_k and top_p would have no effect.")
        return tokens

    def forward(weights: Tree, rows: Features) -> Array:
        return Model.of(config, weights)(rows["tokens"], padding_mask=rows["padding_mask"]).logits()

    work, one_pass = _flops(generate, weights, rows, params), _flops(forward, weights, rows)
    return generate(weights, rows, params), jnp.float32(work / one_pass)


def _flops(function: Callable[..., Array], *arguments: Any) -> float:
    return sum(part.forward for part in count_flops(function, *arguments))
