import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from jaxformer.inference import loop, search
from jaxformer.inference.samplers import BeamSearch, Greedy, Sample

narrowed, add_token = jax.jit(search.narrowed), jax.jit(loop.add_token, static_argnums=0)


def kept(probabilities, top_k=None, top_p=None):
    return set(np.flatnonzero(np.isfinite(narrowed(jnp.log(jnp.array([probabilities])), top_k, top_p)[0])))


@pytest.mark.parametrize(("top_p", "ids"), [(0.75, {1, 3}), (1e-9, {1}), (1.0, {0, 1, 2, 3}), (0.51, {1, 3})])
def test_the_nucleus_ends_where_the_total_reaches_the_threshold(top_p, ids):
    assert kept([0.125, 0.5, 0.125, 0.25], top_p=top_p) == ids


@given(seed=st.integers(0, 1000), top_k=st.integers(1, 60), top_p=st.floats(0.01, 0.99))
def test_top_k_and_then_top_p_equal_a_sort_in_float64(seed, top_k, top_p):
    logits = np.random.default_rng(seed).normal(0, 3, 50)
    order = np.argsort(-logits)[:top_k]
    wanted = order[: np.searchsorted(special.softmax(logits[order]).cumsum(), top_p) + 1]
    assert kept(np.exp(logits), float(top_k), top_p) == set(wanted)


def begun(prompts, vocab, budget, beams=1, ends=(), prompt=((0,),), **numbers):
    keys = np.random.default_rng(0).integers(2**32, size=(prompts, 2), dtype=np.uint32)
    settings = search.SearchParams(np.full(prompts, budget), np.isin(np.arange(vocab), ends), keys, **numbers)
    ids = np.broadcast_to(prompt, (prompts, len(prompt[0])))
    return search.start(settings, ids, np.ones(ids.shape, bool), beams, budget), settings


def test_samples_follow_the_tempered_and_narrowed_distribution():
    logits = np.array([2.0, 1.0, 0.5, 0.0, -1.0], np.float32)
    progress, settings = begun(20_000, 5, 2, temperature=2.0, top_k=4.0)
    for _ in range(2):
        progress = add_token(Sample(), progress, np.tile(logits, (20_000, 1)), settings)[0]
    counts = np.bincount(np.asarray(progress.tokens) @ [5, 1], minlength=25).reshape(5, 5)
    each = special.softmax(logits[:4].astype(float) / 2)
    assert counts[:4, :4].sum() == 20_000
    assert stats.chisquare(counts[:4, :4].ravel(), 20_000 * np.outer(each, each).ravel()).pvalue > 0.001


def test_the_penalty_counts_the_prompt_and_the_output_and_lowers_logits_of_either_sign():
    progress, settings = begun(1, 4, 4, prompt=((0,),), repetition_penalty=2.0)
    for logits in ([3, 2, 0, 0], [3, 3, 2, 0], [-1, -1, -1, -1.5]):
        progress = add_token(Greedy(), progress, np.array([logits], np.float32), settings)[0]
    assert progress.tokens[0, :3].tolist() == [1, 2, 3]


def searched(next_logits, vocab, budget, beams, **options):
    progress, settings = begun(1, vocab, budget, beams, **options)
    while not progress.done.all():
        rows = np.asarray(progress.tokens)[:, : progress.step]
        logits = np.array([next_logits(tuple(row)) for row in rows], np.float32)
        progress = add_token(BeamSearch(), progress, logits, settings)[0]
    return progress.output[0, : progress.lengths[0]].tolist(), progress.scores[0].tolist()


@pytest.mark.parametrize("prompt_length", [1, 20])
def test_a_beam_is_normalised_by_its_new_tokens_alone(prompt_length):
    def next_logits(row):
        """Token 0 has log-probability -1, and so has the end at lengths 2 and 5. Many others share the rest."""
        own = [np.exp(-1), np.exp(-1) if len(row) in (1, 4) else 1e-20]
        return np.log([*own, *[(1 - sum(own)) / 200] * 200])

    scores = searched(next_logits, 202, 5, 3, ends=[1], prompt=((0,) * prompt_length,))[1]
    assert scores == pytest.approx([-1] * 3, abs=1e-5)


@given(seed=st.integers(0, 1000), penalty=st.sampled_from([0.0, 1.0, 2.0]))
def test_enough_beams_find_the_best_of_all_outputs(seed, penalty):
    def next_logits(row):
        return special.log_softmax(np.random.default_rng([seed, len(row), *row]).normal(0, 2, 3))

    def score(row):
        return sum(next_logits(row[:at])[token] for at, token in enumerate(row)) / len(row) ** penalty

    rows = [
        (*start, last) for size in range(3) for start in itertools.product((0, 1), repeat=size) for last in range(3)
    ]
    best = max((row for row in rows if row[-1] == 2 or len(row) == 3), key=score)
    tokens, scores = searched(next_logits, 3, 3, 12, ends=[2], length_penalty=penalty)
    assert (tuple(tokens), scores[0]) == (best, pytest.approx(score(best), abs=1e-5))
