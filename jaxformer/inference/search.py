"""The state of a batch that is being generated, and the steps that add a token to it. Everything here is compiled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt

Logits = Float[Array, "rows vocab"]
ROUNDING = 1e-6  # Of a sum of probabilities.
INVALID = -1  # In place of a token that could not be picked. The host raises the error.


class SearchParams(NamedTuple):
    """What stays the same through a batch. Numbers are traced, and None leaves their work out of the program."""

    budgets: Int[Array, "prompts"]  # Most new tokens. 0 for a row that only fills the batch.
    ends: Bool[Array, "vocab"]  # The tokens that end an output.
    keys: UInt[Array, "prompts 2"]
    length_penalty: Any = 1.0
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    repetition_penalty: Any = None
    # The tokens that each step may take, such as Whisper's. The last mask holds from then on. The steps before the
    # last two are a forced prefix, which is chosen greedily, and counts for neither the score nor the length.
    step_masks: Any = None  # [steps, vocab]
    sampler_settings: dict[str, Any] = {}  # The traced ones.
    counted_prefix: Any = None  # Tokens of the forced prefix that do count for the length, as BART's one does.
    early_stopping: Any = None
    min_new_tokens: Any = None
    forced_end: Any = None  # The token that an output takes at the last step of its budget.
    ngram_offsets: Any = None  # arange(n), if no n-gram may come twice. A shape is static, as n must be.
    keeps_log_probs: Any = None

    @property
    def forced_tokens(self) -> int:
        return 0 if self.step_masks is None else len(self.step_masks) - 2

    def divisor(self, length: Array) -> Array:
        """What the log-probability of so many tokens is divided by."""
        uncounted = self.forced_tokens - (0 if self.counted_prefix is None else self.counted_prefix)
        return (length - uncounted).clip(1) ** self.length_penalty

    def keys_at(self, step: int | Array) -> PRNGKeyArray:
        return jax.vmap(jax.random.fold_in, (0, None))(jax.random.wrap_key_data(self.keys), step)


class SearchState(NamedTuple):
    """Each prompt has a row for each beam."""

    step: Int[Array, ""]
    tokens: Int[Array, "rows max_cache_len"]  # The new ones.
    totals: Float[Array, "rows"]  # Their log-probability.
    seen: Bool[Array, "rows vocab"] | None  # For the repetition penalty.
    done: Bool[Array, "prompts"]
    output: Int[Array, "prompts max_cache_len"]  # The best output so far,
    lengths: Int[Array, "prompts"]  # its number of tokens,
    scores: Float[Array, "prompts beams"]  # and its score, before those of the next best.
    prompts: Int[Array, "rows length"] | None = None  # Padded on the left with -1, for the ban on n-grams.
    log_probs: Float[Array, "rows max_cache_len"] | None = None  # Of each token, as it was drawn.

    @property
    def previous(self) -> Int[Array, "rows max_cache_len"]:
        """The new tokens so far, and then -1."""
        return jnp.where(jnp.arange(self.tokens.shape[1]) < self.step, self.tokens, -1)


def start(params: SearchParams, prompts: Array, padding_mask: Array, beams: int, max_cache_len: int) -> SearchState:
    count, seen = len(prompts), None
    if params.repetition_penalty is not None:
        seen = jnp.zeros((count, len(params.ends)), bool)
        seen = seen.at[jnp.arange(count)[:, None], prompts].max(padding_mask & (prompts >= 0)).repeat(beams, 0)
    empty = jnp.zeros((count, max_cache_len), jnp.int32)
    totals = jnp.tile(jnp.where(jnp.arange(beams) == 0, 0.0, -jnp.inf), count)  # The beams start as one.
    scores, done = jnp.full((count, beams), -jnp.inf, jnp.float32), params.budgets == 0
    state = SearchState(jnp.int32(0), empty.repeat(beams, 0), totals, seen, done, empty, empty[:, 0], scores)
    if params.keeps_log_probs is not None:
        state = state._replace(log_probs=jnp.zeros(state.tokens.shape, jnp.float32))
    if params.ngram_offsets is None:
        return state
    to_the_right = jax.vmap(jnp.roll)(jnp.where(padding_mask, prompts, -1), (~padding_mask).sum(1))
    return state._replace(prompts=to_the_right.repeat(beams, 0))


def masked(logits: Logits, step: Array, params: SearchParams, allowed: Array | None) -> tuple[Logits, Array | None]:
    """Applies this step's mask. In the forced prefix only the likeliest token is left, and no constraint holds."""
    if params.step_masks is None:
        return logits, allowed
    logits = jnp.where(params.step_masks[step.clip(max=len(params.step_masks) - 1)], logits, -jnp.inf)
    is_forced = step < params.forced_tokens
    logits = jnp.where(is_forced & (jnp.arange(logits.shape[1]) != logits.argmax(-1, keepdims=True)), -jnp.inf, logits)
    return logits, None if allowed is None else allowed | is_forced


def pick_step(
    pick: Callable[..., Array], state: SearchState, logits: Logits, params: SearchParams, allowed: Array | None
) -> SearchState:
    """Adds the token that `Sampler.pick` chooses to each row. Scores are under the model's own distribution."""
    candidates = candidates_of(logits, state, params)
    candidates = candidates if allowed is None else jnp.where(allowed, candidates, -jnp.inf)
    token = jax.vmap(pick)(drawn_from := warped(candidates, params), params.keys_at(state.step), state.previous)
    rows, live = jnp.arange(len(token)), ~state.done
    if state.log_probs is not None:
        log_probs = drawn_from[rows, token] - jax.nn.logsumexp(drawn_from, axis=-1)
        state = state._replace(log_probs=state.log_probs.at[:, state.step].set(log_probs))
    gained = logits[rows, token] - jax.nn.logsumexp(logits, axis=-1)
    is_ruled_out = (candidates[rows, token] == -jnp.inf) & (candidates.max(-1) > -jnp.inf)
    token = jnp.where(is_ruled_out | (token < 0) | (token >= logits.shape[1]), INVALID, token)
    after = extended(state, token, state.totals + jnp.where(live, gained, 0))
    lengths = state.lengths + live
    done = state.done | params.ends[token] | (lengths >= params.budgets)
    scores = after.totals / params.divisor(lengths)
    return after._replace(done=done, output=after.tokens, lengths=lengths, scores=scores[:, None])


def warped(logits: Logits, params: SearchParams) -> Logits:
    """Under the temperature, then top_k, then top_p. A temperature of 0 leaves only the likeliest."""
    if params.temperature is not None:
        logits = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(params.temperature, 1e-30)
    return narrowed(logits, params.top_k, params.top_p)


def narrowed(logits: Logits, top_k: Any, top_p: Any) -> Logits:
    """Sets to -inf the logits beyond the top k, and then those beyond the nucleus. Tied tokens stay together."""
    if top_k is not None:
        logits = _heaviest(logits, jnp.ones_like(logits), top_k)
    if top_p is not None:
        logits = jnp.where(top_p < 1, _heaviest(logits, jax.nn.softmax(logits), top_p * (1 - ROUNDING)), logits)
    return logits


def _heaviest(logits: Logits, weights: Array, needed: Any) -> Logits:
    """The fewest of the largest logits that have this much weight. Bisection costs a tenth of a sort."""
    bits = jax.lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), jnp.uint32)
    ranks = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(2**31))  # Whole numbers in the order of the floats.

    def refine(index: Array, floor: Array) -> Array:
        higher = floor | (jnp.uint32(2**31) >> index.astype(jnp.uint32))
        return jnp.where(jnp.where(ranks >= higher, weights, 0).sum(-1, keepdims=True) >= needed, higher, floor)

    floor = jax.lax.fori_loop(jnp.int32(0), jnp.int32(32), refine, jnp.zeros((len(logits), 1), jnp.uint32))
    return jnp.where(ranks >= floor, logits, -jnp.inf)


def beam_step(state: SearchState, logits: Logits, params: SearchParams) -> tuple[SearchState, Array]:
    """One step of beam search, as transformers does it. It also returns the row that each row now continues."""
    (prompts, beams), vocab, length = state.scores.shape, logits.shape[1], state.step + 1
    gains = candidates_of(jax.nn.log_softmax(logits), state, params)
    totals = (state.totals[:, None] + gains).reshape(prompts, -1)
    first_rows, divisor = beams * jnp.arange(prompts)[:, None], params.divisor(length)
    spent = length >= params.budgets

    # Only a continuation that is among the best of all may finish.
    best, picks = jax.lax.top_k(totals, beams)
    ending = (params.ends[picks % vocab] | spent[:, None]) & ~state.done[:, None]
    scores = jnp.where(ending, best / divisor, -jnp.inf)
    winner = jnp.take_along_axis(picks, scores.argmax(1)[:, None], axis=1)
    finished = state.tokens[(first_rows + winner // vocab)[:, 0]].at[:, state.step].set(winner[:, 0] % vocab)
    leads = scores.max(1) > state.scores[:, 0]
    scores = jax.lax.top_k(jnp.concatenate([state.scores, scores], axis=1), beams)[0]

    best, picks = jax.lax.top_k(jnp.where(jnp.tile(params.ends, beams), -jnp.inf, totals), beams)
    settled = best[:, 0] / divisor <= scores[:, -1]
    if params.early_stopping is not None:
        settled |= scores[:, -1] > -jnp.inf
    parents = (first_rows + picks // vocab).ravel()
    moved = state._replace(tokens=state.tokens[parents], seen=None if state.seen is None else state.seen[parents])
    return extended(moved, (picks % vocab).ravel(), best.ravel())._replace(
        done=state.done | spent | settled,
        output=jnp.where(leads[:, None], finished, state.output),
        lengths=jnp.where(leads, length, state.lengths),
        scores=scores,
    ), parents


def candidates_of(logits: Logits, state: SearchState, params: SearchParams) -> Logits:
    """Under the repetition penalty and the rules."""
    return _ruled(_penalised(logits, state, params), state, params)


def _penalised(logits: Logits, state: SearchState, params: SearchParams) -> Logits:
    if state.seen is None:
        return logits
    penalty = params.repetition_penalty
    return jnp.where(state.seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def _ruled(logits: Logits, state: SearchState, params: SearchParams) -> Logits:
    """Bans repeated n-grams and an early end, and forces a late one. As in transformers, nothing is renormalised."""
    if state.prompts is not None:
        row, offsets = jnp.concatenate([state.prompts, state.tokens], axis=1), params.ngram_offsets
        row = jnp.pad(row, ((0, 0), (len(offsets), 0)), constant_values=-1)
        places, length = jnp.arange(row.shape[1]), row.shape[1] - state.tokens.shape[1] + state.step
        # A token is banned if the n - 1 tokens before it are the row's last ones.
        follows = (row[:, places[:, None] - offsets[1:]] == row[:, None, length - offsets[1:]]).all(-1)
        banned = jnp.where(follows & (places < length) & (row >= 0), row, logits.shape[1])
        logits = logits.at[jnp.arange(len(row))[:, None], banned].set(-jnp.inf, mode="drop")
    if params.min_new_tokens is not None:
        logits = jnp.where(params.ends & (state.step - params.forced_tokens < params.min_new_tokens), -jnp.inf, logits)
    if params.forced_end is not None:
        is_last = (state.step + 1 == params.budgets).repeat(state.scores.shape[1])[:, None]
        logits = jnp.where(is_last, jnp.where(jnp.arange(logits.shape[1]) == params.forced_end, 0, -jnp.inf), logits)
    return logits


def extended(state: SearchState, token: Array, totals: Array) -> SearchState:
    seen = None if state.seen is None else state.seen.at[jnp.arange(len(token)), token].set(True)
    tokens = state.tokens.at[:, state.step].set(token)
    return state._replace(step=state.step + 1, tokens=tokens, totals=totals, seen=seen)
