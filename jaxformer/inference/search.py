"""Choosing the next token: the likeliest, a sample, or by beam search. Everything here is compiled."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt

Logits = Float[Array, "rows vocab"]
ROUNDING = 1e-6  # Of a sum of probabilities.


class Given(NamedTuple):
    """What stays the same through a batch. Numbers are traced, and None leaves their work out."""

    budgets: Int[Array, "prompts"]  # Most new tokens. 0 for a row that only fills the batch.
    ends: Bool[Array, "vocab"]  # The tokens that end an output.
    keys: UInt[Array, "prompts 2"]
    length_penalty: Any = 1.0
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    repetition_penalty: Any = None
    # The tokens that each step may take. The last row holds from then on. All rows but the last two are an opening,
    # which is chosen greedily, and counts for neither the score nor the length.
    script: Bool[Array, "steps vocab"] | None = None

    @property
    def opening(self) -> int:
        return 0 if self.script is None else len(self.script) - 2


class Progress(NamedTuple):
    """Each prompt has a row for each beam."""

    step: Int[Array, ""]
    tokens: Int[Array, "rows max_cache_len"]
    totals: Float[Array, "rows"]  # Log-probabilities.
    seen: Bool[Array, "rows vocab"] | None
    done: Bool[Array, "prompts"]
    output: Int[Array, "prompts max_cache_len"]  # The best so far,
    lengths: Int[Array, "prompts"]  # its tokens,
    scores: Float[Array, "prompts beams"]  # and its score, before those of the next best.


def start(given: Given, prompts: Array, real: Array, beams: int, max_cache_len: int) -> Progress:
    count, seen = len(prompts), None
    if given.repetition_penalty is not None:
        seen = (
            jnp.zeros((count, len(given.ends)), bool).at[jnp.arange(count)[:, None], prompts].max(real & (prompts >= 0))
        )
        seen = seen.repeat(beams, 0)
    blank = jnp.zeros((count, max_cache_len), jnp.int32)
    totals = jnp.tile(jnp.where(jnp.arange(beams) == 0, 0.0, -jnp.inf), count)  # The beams start as one.
    scores = jnp.full((count, beams), -jnp.inf, jnp.float32)
    return Progress(jnp.int32(0), blank.repeat(beams, 0), totals, seen, given.budgets == 0, blank, blank[:, 0], scores)


def choose(
    so_far: Progress, logits: Logits, given: Given, allowed: Bool[Array, "rows vocab"] | None = None
) -> tuple[Progress, Int[Array, "rows"] | None]:
    """One token further. Under beam search, it also says which row each row now continues."""
    if given.script is not None:
        logits = jnp.where(given.script[so_far.step.clip(max=len(given.script) - 1)], logits, -jnp.inf)
        opens = so_far.step < given.opening
        logits = jnp.where(opens & (jnp.arange(logits.shape[1]) != logits.argmax(-1, keepdims=True)), -jnp.inf, logits)
        allowed = None if allowed is None else allowed | opens
    if so_far.scores.shape[1] > 1:
        return _search(so_far, logits, given)
    shaped = _penalised(logits, so_far, given)
    shaped = shaped if allowed is None else jnp.where(allowed, shaped, -jnp.inf)
    if given.temperature is not None:
        keys = jax.vmap(jax.random.fold_in, (0, None))(jax.random.wrap_key_data(given.keys), so_far.step)
        # The largest of logits plus noise, unlike a place in their running sum, is not moved by rounding.
        noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:]))(keys)
        shaped = (
            narrowed((shaped - shaped.max(-1, keepdims=True)) / given.temperature, given.top_k, given.top_p) + noise
        )
    token, live = shaped.argmax(-1), ~so_far.done
    gained = jnp.take_along_axis(logits, token[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=-1)
    after = _extended(so_far, token, so_far.totals + jnp.where(live, gained, 0))
    lengths = so_far.lengths + live
    done = so_far.done | given.ends[token] | (lengths >= given.budgets)
    scores = after.totals / (lengths - given.opening).clip(1) ** given.length_penalty
    return after._replace(done=done, output=after.tokens, lengths=lengths, scores=scores[:, None]), None


def narrowed(logits: Logits, top_k: Any, top_p: Any) -> Logits:
    """Without the tokens beyond the top k, and then without those beyond the nucleus. Ties stay together."""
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


def _search(so_far: Progress, logits: Logits, given: Given) -> tuple[Progress, Array]:
    (prompts, beams), vocab, length = so_far.scores.shape, logits.shape[1], so_far.step + 1
    totals = (so_far.totals[:, None] + _penalised(jax.nn.log_softmax(logits), so_far, given)).reshape(prompts, -1)
    first_rows, divisor = beams * jnp.arange(prompts)[:, None], (length - given.opening).clip(1) ** given.length_penalty
    spent = length >= given.budgets

    # Only a continuation that is among the best of all may finish.
    best, picks = jax.lax.top_k(totals, beams)
    ending = (given.ends[picks % vocab] | spent[:, None]) & ~so_far.done[:, None]
    scores = jnp.where(ending, best / divisor, -jnp.inf)
    winner = jnp.take_along_axis(picks, scores.argmax(1)[:, None], axis=1)
    written = so_far.tokens[(first_rows + winner // vocab)[:, 0]].at[:, so_far.step].set(winner[:, 0] % vocab)
    leads = scores.max(1) > so_far.scores[:, 0]
    scores = jax.lax.top_k(jnp.concatenate([so_far.scores, scores], axis=1), beams)[0]

    best, picks = jax.lax.top_k(jnp.where(jnp.tile(given.ends, beams), -jnp.inf, totals), beams)
    parents = (first_rows + picks // vocab).ravel()
    moved = so_far._replace(tokens=so_far.tokens[parents], seen=None if so_far.seen is None else so_far.seen[parents])
    return _extended(moved, (picks % vocab).ravel(), best.ravel())._replace(
        done=so_far.done | spent | (best[:, 0] / divisor <= scores[:, -1]),
        output=jnp.where(leads[:, None], written, so_far.output),
        lengths=jnp.where(leads, length, so_far.lengths),
        scores=scores,
    ), parents


def _penalised(logits: Logits, so_far: Progress, given: Given) -> Logits:
    if so_far.seen is None:
        return logits
    penalty = given.repetition_penalty
    return jnp.where(so_far.seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def _extended(so_far: Progress, token: Array, totals: Array) -> Progress:
    seen = None if so_far.seen is None else so_far.seen.at[jnp.arange(len(token)), token].set(True)
    tokens = so_far.tokens.at[:, so_far.step].set(token)
    return so_far._replace(step=so_far.step + 1, tokens=tokens, totals=totals, seen=seen)
