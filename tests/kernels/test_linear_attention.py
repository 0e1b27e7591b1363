import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxformer.kernels.linear_attention import linear_attention


@settings(max_examples=10)
@given(cuts=st.lists(st.sampled_from([0, 1, 30, 63, 64, 65, 128, 190]), min_size=2, max_size=4), causal=st.booleans())
def test_chunks_give_the_whole_masked_product(cuts, causal):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(1, 200, heads, 3)) for heads in (2, 1, 1))
    segments = np.searchsorted(sorted(cuts), np.arange(200), "right")
    seen = (segments[:, None] == segments) & (segments != 0) & (np.tri(200, dtype=bool) | (not causal))
    expected = np.einsum("bqhf,bkf,qk,bkd->bqhd", q, k[:, :, 0], seen, v[:, :, 0], optimize=True)
    actual = jax.jit(linear_attention, static_argnums=4)(q, k, v, segments[None], causal)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
