"""Key ranges against the mask itself, and our call of tokamax through its XLA implementation against float64."""

import jax
import numpy as np
import pytest
from attention_support import abstract_call, assert_right, assert_right_when_stacked, both_passes, packed_trials

from jaxformer import UserError
from jaxformer.kernel_bench.reference import visible
from jaxformer.kernels import dispatch, tiled, tokamax
from jaxformer.kernels.call import AttentionCall, Mask

IN_ORDER = np.array([[1] * 9 + [2] * 20 + [0] * 3, [0] * 4 + [7] * 11 + [0] * 2 + [3] * 15])
IN_PIECES = np.array([[1] * 9 + [2] * 20 + [1] * 3, [1] * 32])


def test_key_ranges_are_the_mask_whenever_they_say_so():
    rng, verdicts, ranges_of = np.random.default_rng(0), set(), jax.jit(tokamax.key_ranges)
    for queries in [12] * 30 + [16] * 10:
        of_key = rng.permutation(5)[np.sort(rng.integers(0, 5, (1, 12)))] if rng.random() < 0.7 else IN_PIECES[:1, 2::2]
        of_key = of_key[:, -12:]
        of_query = of_key if queries == 12 and rng.random() < 0.7 else rng.integers(0, 5, (1, queries))
        mask = Mask(bool(rng.integers(2)), [None, 1, 4][rng.integers(3)], of_query, of_key)
        call = AttentionCall(np.zeros((1, queries, 1, 1)), *[np.zeros((1, 12, 1, 1))] * 2, mask)
        start, stop, has_key, exact = (np.asarray(x)[..., None] for x in ranges_of(call))
        in_range = (start <= np.arange(12)) & (np.arange(12) < stop)
        assert in_range.any(-1).all()
        if exact:
            assert ((in_range & has_key)[0] == visible(call, 0, np.arange(queries))).all()
        verdicts.add(bool(exact))
    assert verdicts == {True, False}


def test_without_the_extra_it_names_the_command(monkeypatch):
    monkeypatch.setattr(tokamax, "is_installed", lambda: False)
    with pytest.raises(UserError, match=r'pip install "\.\[tokamax\]"'):
        dispatch.run(abstract_call("causal"), "tokamax")


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("ids", "queries", "options", "mask"),
    [
        (IN_ORDER, 32, {}, {"causal": True}),
        (IN_ORDER, 32, {"softcap": 2.0}, {"window": 5}),
        (IN_ORDER, 10, {}, {"causal": True, "window": 5}),
        (None, 10, {}, {"causal": True}),
        (None, 32, {}, {"causal": True, "window": 5}),
    ],
)
def test_it_matches_float64(monkeypatch, ids, queries, options, mask):
    # The loop over tiles would be right too, so here it gives NaN.
    monkeypatch.setattr(tiled, "_logits", lambda call, tile: (jax.numpy.full((2, 2, queries, 32), np.nan), tile.new))
    call, d_out = packed_trials(IN_ORDER, "bfloat16", 64)
    mask = Mask(**mask) if ids is None else Mask(query_segments=ids[:, -queries:], key_segments=ids, **mask)
    call, d_out = call.replace(q=call.q[:, -queries:], mask=mask, **options), d_out[:, -queries:]
    assert_right(jax.jit(both_passes(tokamax.BACKEND.run))(call, d_out), call, d_out)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("second", [IN_ORDER[::-1], IN_PIECES], ids=["in order", "in pieces"])
def test_stacked_trials_each_keep_their_own_documents(second):
    calls = packed_trials(np.stack([IN_ORDER, second]), "bfloat16", 64, causal=True)
    assert_right_when_stacked(tokamax.BACKEND.run, *calls)


@pytest.mark.parametrize(("document", "suits"), [(32768, True), (4096, True), (256, False)])
def test_many_short_documents_go_to_the_loop_whose_backward_pass_skips_them(document, suits):
    ids, x = np.arange(32768)[None] // document + 1, np.zeros((1, 32768, 1, 1))
    call = AttentionCall(x, x, x, Mask(True, None, ids, ids))
    assert jax.jit(lambda call: tokamax._kernel_suits(call, tokamax.key_ranges(call)))(call) == suits
