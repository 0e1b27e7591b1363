"""The decode loop of speculative decoding. Everything here is compiled.

A round drafts some tokens for each row, reads them all in one step of the model, and keeps them up to the first that
it rejects. That one is replaced, or if there is none a token is added. So rows advance at their own pace, and
`SearchState.step` has an entry for each.

A random key belongs to a place in an output, as in plain decoding. A place beyond a rejected token uses its key again
in a later round, which is sound because the first draw decided nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxformer.core.settings import join_traced
from jaxformer.inference import search
from jaxformer.inference.decode import Cache, decode_step, prefill
from jaxformer.inference.loop import DecodeShape
from jaxformer.inference.samplers import Sampler
from jaxformer.inference.search import Logits, SearchParams, SearchState
from jaxformer.models.config import ModelConfig
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features

NO_DRAFT = -1
UNLIKELY = -1e9  # A draft model's logit for a token that it lacks. Not -inf, since a mask may leave only such tokens.
DRAFT_KEY, ACCEPT_KEY, RESAMPLE_KEY = range(3)

Drafts = Int[Array, "rows places"]  # The last place is for the token after them, and holds NO_DRAFT.
Probabilities = Float[Array, "places rows vocab"]


class Counts(NamedTuple):
    rounds: Int[Array, "rows"]
    drafted: Int[Array, "rows"]  # Within the row's budget.
    accepted: Int[Array, "rows"]


class SpeculativeState(NamedTuple):
    search: SearchState
    cache: Cache
    prompt_lengths: Int[Array, "rows"]
    draft_cache: Cache | None
    scores: Float[Array, "rows max_cache_len"]  # After each token, since a stop text may cut a round short.
    counts: Counts


def prefill_draft(config: ModelConfig, shape: DecodeShape, variables: Tree, features: Features) -> Cache:
    cache = prefill(config, variables, features, shape.max_cache_len, True, shape.draft_tokens)[1]
    return jax.tree.map(lambda x: x.repeat(shape.group_size, 0), cache)


def start(config: ModelConfig, state: SearchState, prompt_lengths: Int[Array, "rows"]) -> SpeculativeState:
    """After the first token, which plain decoding picks. The caller adds the caches, which would be copied here."""
    zeros = jnp.zeros_like(prompt_lengths)
    scores, counts = jnp.broadcast_to(state.scores, state.tokens.shape), Counts(zeros, zeros, zeros)
    state = state._replace(step=zeros + state.step)
    return SpeculativeState(state, {}, prompt_lengths, None, scores, counts)


def advance(
    config: ModelConfig,
    shape: DecodeShape,
    drafter: ModelConfig | int,
    state: SpeculativeState,
    variables: Tree,
    source: Any,
    params: SearchParams,
    halted: Bool[Array, "rows"],
    rounds: Int[Array, ""],
) -> SpeculativeState:
    """Runs so many rounds, or until every row is done.

    `drafter` and `source` are a draft model's config and its variables, or `look_up`'s n-gram length and its prompts.
    """
    sampler, places = join_traced(shape.sampler, params.sampler_settings), jnp.arange(shape.draft_tokens + 1)

    def run_round(carry: tuple[Array, SpeculativeState]) -> tuple[Array, SpeculativeState]:
        number, state = carry
        if isinstance(drafter, int):
            drafts, probabilities = look_up(source, state.search, drafter, shape.draft_tokens), None
        else:
            drafts, probabilities, draft_cache = _draft(drafter, shape, sampler, source, state, params)
            state = state._replace(draft_cache=draft_cache)
        tokens = jnp.concatenate([_last(state.search)[:, None], drafts[:, :-1].clip(0)], axis=1)
        positions = _position(state, shape)[:, None] + places
        logits, cache = decode_step(config, variables, state.cache, tokens, positions, shape.max_cache_len, True)
        return number + 1, _verify(sampler, state._replace(cache=cache), logits, drafts, probabilities, params)

    state = state._replace(search=state.search._replace(done=state.search.done | halted))
    return jax.lax.while_loop(lambda c: (c[0] < rounds) & ~c[1].search.done.all(), run_round, (jnp.int32(0), state))[1]


def look_up(prompts: Int[Array, "rows length"], state: SearchState, ngram: int, count: int) -> Drafts:
    """What followed the row's last tokens before, in its prompt or its output. `prompts` has -1 on the left.

    The longest match of up to `ngram` tokens wins, and of those the latest.
    """

    def of_row(row: Array, size: Array) -> Array:
        places, back = jnp.arange(len(row)), jnp.arange(1, ngram + 1)
        row_at = partial(jnp.take, jnp.pad(row, (ngram, 0), constant_values=-1), mode="clip")
        before, last = row_at(ngram + places[:, None] - back), row_at(ngram + size - back)
        matched = ((before == last) & (last >= 0)).cumprod(1).sum(1) * (places < size)
        first = (matched * len(row) + places).argmax()
        # A match near the end goes on into the tokens that are being drafted.
        following = row[first + jnp.arange(count) % (size - first).clip(1)]
        return jnp.append(jnp.where(matched[first] > 0, following, NO_DRAFT), NO_DRAFT)

    return jax.vmap(of_row)(jnp.concatenate([prompts, state.tokens], axis=1), prompts.shape[1] + state.step)


def accept_or_resample(
    draft: Int[Array, ""], q: Float[Array, "vocab"], logits: Float[Array, "vocab"], key: PRNGKeyArray, previous: Array
) -> Int[Array, ""]:
    """A token from p = softmax(logits): the draft from q with chance p / q, or else one from max(p - q, 0)."""
    p = jax.nn.softmax(logits)
    accepts = (draft != NO_DRAFT) & (jax.random.uniform(jax.random.fold_in(key, ACCEPT_KEY)) * q[draft] < p[draft])
    excess = jnp.maximum(p - q, 0)
    remainder = jnp.where(excess.any(), jnp.log(excess), logits)  # Rounding can reject where p and q are equal.
    return jnp.where(accepts, draft, jax.random.categorical(jax.random.fold_in(key, RESAMPLE_KEY), remainder))


def _draft(
    config: ModelConfig,
    shape: DecodeShape,
    sampler: Sampler,
    variables: Tree,
    state: SpeculativeState,
    params: SearchParams,
) -> tuple[Drafts, Probabilities | None, Cache]:
    """The draft model's tokens under the same settings. For plain sampling, also what they were drawn from."""
    rows, vocab, first = len(state.scores), len(params.ends), _position(state, shape)
    samples = type(sampler).pick is Sampler.pick

    def propose(row: SearchState, logits: Logits, params: SearchParams) -> tuple[SearchState, Array]:
        logits, key = search.warped(search.candidates_of(logits, row, params), params)[0], params.keys_at(row.step)[0]
        # A sampler of the user's gets the key that the model's own pick will get, so that the two tend to agree.
        token = sampler.pick(logits, jax.random.fold_in(key, DRAFT_KEY) if samples else key, row.previous[0])
        return search.extended(row, token.clip(0, vocab - 1)[None], row.totals), jax.nn.softmax(logits)

    def read(cache: Any, tokens: Array, positions: Array) -> tuple[Array, Cache]:
        tokens = tokens.clip(0, (config.vocab_size or 0) - 1)
        return decode_step(config, variables, cache, tokens, positions, shape.max_cache_len, True)

    def add(place: Any, drafted: SearchState, probabilities: Any, logits: Logits, cache: Cache) -> tuple[Any, ...]:
        logits = jnp.where(jnp.isfinite(logits), logits, UNLIKELY)[:, :vocab]
        logits = jnp.pad(logits, ((0, 0), (0, vocab - logits.shape[1])), constant_values=UNLIKELY)
        drafted, drawn_from = _each_row(propose, drafted, logits, params)
        return drafted, probabilities.at[place].set(drawn_from) if samples else None, cache

    def step(place: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        drafted, probabilities, cache = carry
        return add(place, drafted, probabilities, *read(cache, _last(drafted), first + place))

    # After a round that accepted all, the draft model has not read the last token but one. So it starts with two.
    # In the first round it has read the prompt, and the second is a stand-in that the next step overwrites.
    back = (state.search.step > 1).astype(jnp.int32)
    pair = jnp.stack([_last(state.search, 1 + back), _last(state.search)], axis=1)
    logits, cache = read(state.draft_cache, pair, (first - back)[:, None] + jnp.arange(2))
    empty = jnp.zeros((shape.draft_tokens + 1, rows, vocab), jnp.float32)
    carry = add(0, state.search, empty, logits[jnp.arange(rows), back], cache)
    drafted, probabilities, cache = jax.lax.fori_loop(jnp.int32(1), jnp.int32(shape.draft_tokens), step, carry)
    places = state.search.step[:, None] + jnp.arange(shape.draft_tokens)
    drafts = jnp.take_along_axis(drafted.tokens, places, axis=1, mode="clip")
    return jnp.pad(drafts, ((0, 0), (0, 1)), constant_values=NO_DRAFT), probabilities, cache


def _verify(
    sampler: Sampler,
    state: SpeculativeState,
    logits: Float[Array, "rows places vocab"],
    drafts: Drafts,
    probabilities: Probabilities | None,
    params: SearchParams,
) -> SpeculativeState:
    """Adds tokens to each row for as long as they are the drafted ones.

    Without `probabilities` the sampler picks as in plain decoding, so the output is the same. For a draft that was
    certain of its token, as a look-up is, that is `accept_or_resample` too.
    """
    rows, places = jnp.arange(len(drafts)), jnp.arange(drafts.shape[1])

    def add_token(row: SearchState, logits: Logits, params: SearchParams, *draft: Array) -> tuple[SearchState, None]:
        pick = partial(accept_or_resample, *draft) if draft else sampler.pick
        return search.pick_step(pick, row, logits, params, None), None

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        place, live, before, scores, accepted = carry
        draft = () if probabilities is None else (drafts[:, place], probabilities[place])
        after = _where(live, _each_row(add_token, before, logits[:, place], params, *draft)[0], before)
        agrees = live & (_last(after) == drafts[:, place]) & (drafts[:, place] != NO_DRAFT)
        scores = scores.at[rows, after.step - 1].set(after.scores[:, 0])
        return place + 1, agrees & ~after.done, after, scores, accepted + agrees

    live, room = ~state.search.done, params.budgets - state.search.step
    carry = jnp.int32(0), live, state.search, state.scores, jnp.zeros_like(room)
    _, _, after, scores, accepted = jax.lax.while_loop(lambda carry: carry[1].any(), step, carry)
    drafted = live * ((drafts != NO_DRAFT) & (places < room[:, None])).sum(1)
    counts = jax.tree.map(jnp.add, state.counts, Counts(live, drafted, accepted))
    return state._replace(search=after, scores=scores, counts=counts)


def _each_row(
    function: Callable[..., tuple[SearchState, Any]],
    state: SearchState,
    logits: Logits,
    params: SearchParams,
    *more: Array,
) -> tuple[SearchState, Any]:
    """Calls the function on each row as a batch of one, which has one step as in plain decoding."""

    def of_row(row: SearchState, logits: Array, budget: Array, key: Array, *more: Array) -> tuple[SearchState, Any]:
        alone = jax.tree.map(lambda x: x[None], row)._replace(step=row.step)
        of_one = params._replace(budgets=budget[None], keys=key[None])
        after, result = function(alone, search.masked(logits[None], row.step, of_one, None)[0], of_one, *more)
        return jax.tree.map(lambda x: x[0], after._replace(step=after.step[None])), result

    return jax.vmap(of_row)(state, logits, params.budgets, params.keys, *more)


def _where(rows: Bool[Array, "rows"], chosen: SearchState, otherwise: SearchState) -> SearchState:
    return jax.tree.map(lambda a, b: jnp.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, otherwise)


def _last(state: SearchState, back: int | Array = 1) -> Int[Array, "rows"]:
    return state.tokens[jnp.arange(len(state.tokens)), state.step - back]


def _position(state: SpeculativeState, shape: DecodeShape) -> Int[Array, "rows"]:
    """Of each row's last token. Rows that are done go along with the rest, and must stay within the cache."""
    return (state.prompt_lengths + state.search.step - 1).clip(0, shape.max_cache_len - 1)
