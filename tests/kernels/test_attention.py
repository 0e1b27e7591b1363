import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxformer import UserError
from jaxformer.kernels import attention
from jaxformer.kernels.call import AttentionCall, Mask
from jaxformer.kernels.cudnn import cudnn_attention

BACKENDS = ["reference", "blockwise"]


def arrays(length, heads=4, kv_heads=2, batch=2, dim=8, keys=None):
    rng = np.random.default_rng(0)
    shapes = [(batch, length, heads, dim)] + [(batch, keys or length, kv_heads, dim)] * 2
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def by_definition(q, k, v, causal=False, window=None, segment_ids=None, bias=None):
    """One query at a time, in float64."""
    out = np.zeros(q.shape)
    for row, i, head in np.ndindex(q.shape[:3]):
        distance = i + k.shape[1] - q.shape[1] - np.arange(k.shape[1])
        seen = ((distance >= 0) | (not causal)) & (abs(distance) < (window or 10**9))
        if segment_ids is not None:
            seen &= (segment_ids[row] == segment_ids[row, i]) & (segment_ids[row] != 0)
        group = head // (q.shape[2] // k.shape[2])
        scores = k[row, :, group].astype(float) @ q[row, i, head] / np.sqrt(q.shape[3])
        odds = np.exp(scores + (0 if bias is None else bias[0, head, i])) * seen
        out[row, i, head] = odds @ v[row, :, group] / odds.sum() if seen.any() else 0
    return out


@settings(max_examples=12)
@given(
    length=st.sampled_from([1, 7, 129, 300]),
    kv_heads=st.sampled_from([1, 2, 4]),
    causal=st.booleans(),
    window=st.sampled_from([None, 1, 4, 140]),
    packed=st.booleans(),
    biased=st.booleans(),
)
def test_backends_match_the_definition(length, kv_heads, causal, window, packed, biased):
    rng = np.random.default_rng(1)
    options = {"causal": causal, "window": window}
    options["segment_ids"] = np.sort(rng.integers(0, 4, (2, length)))[:, ::-1] if packed else None
    options["bias"] = rng.normal(size=(1, 4, length, length)).astype(np.float32) if biased else None
    inputs = arrays(length, kv_heads=kv_heads)
    outputs = jax.jit(lambda *x: [attention(*x, backend=backend, **options) for backend in BACKENDS])(*inputs)
    expected = by_definition(*inputs, **options)
    for output in outputs:
        np.testing.assert_allclose(output, expected, atol=1e-5)


def test_gradients_match_jaxs_own_attention():
    def gradients(function):
        return jax.jit(jax.grad(lambda *x: jnp.sin(function(*x)).sum(), (0, 1, 2)))(*arrays(260))

    ours = gradients(lambda *x: attention(*x, causal=True, window=150))
    theirs = gradients(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True, local_window_size=(149, 0)))
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_textbook_values():
    def column(*values):
        return np.array(values, np.float32).reshape(1, -1, 1, 1)

    assert attention(column(1), column(2, 1), column(10, 20)).item() == pytest.approx(12.69, abs=0.005)
    weights = attention(column(1), column(1, 2, 0), np.eye(3, dtype=np.float32)[None, :, None])
    np.testing.assert_allclose(weights.ravel(), [0.245, 0.665, 0.090], atol=5e-4)


def test_fewer_queries_are_the_last_positions():
    inputs = arrays(3, keys=10)
    np.testing.assert_allclose(attention(*inputs, causal=True, window=4), by_definition(*inputs, True, 4), atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_window_counts_the_query(backend):
    q, k, v = arrays(12)
    reach = jax.jit(jax.grad(lambda v: attention(q, k, v, causal=True, window=4, backend=backend)[:, 9].sum()))(v)
    assert np.flatnonzero(abs(reach).sum((0, 2, 3))).tolist() == [6, 7, 8, 9]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_fully_masked_queries_give_zeros_and_finite_gradients(backend, dtype):
    inputs = [jnp.asarray(x, dtype) for x in arrays(6, batch=3)]
    segments = np.array([[1] * 6, [0, 0, 1, 1, 1, 1], [0] * 6])

    @jax.jit
    def run(*x):
        out, pull = jax.vjp(lambda *x: attention(*x, causal=True, segment_ids=segments, backend=backend), *x)
        return jax.tree.map(jnp.float32, (out, pull(jnp.ones_like(out)), attention(*(y[:1] for y in x), causal=True)))

    out, gradients, alone = run(*inputs)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert not np.asarray(out)[segments == 0].any()
    np.testing.assert_allclose(out[:1], alone, atol=1e-5)


@pytest.mark.parametrize("window", [None, 4])
def test_the_call_made_for_cudnn_means_the_same_under_xla(window):
    inputs, segments = arrays(12), np.array([[1] * 5 + [2] * 7, [1] * 8 + [0] * 4])
    call = AttentionCall(*inputs, Mask(True, window, segments, segments), scale=8**-0.5)
    np.testing.assert_allclose(cudnn_attention(call, "xla"), by_definition(*inputs, True, window, segments), atol=1e-5)


def test_a_backend_that_cannot_serve_is_an_error():
    with pytest.raises(UserError, match="cudnn attention backend cannot serve"):
        attention(*arrays(8), backend="cudnn")
    with pytest.raises(UserError, match="4 query heads cannot be grouped over 3"):
        attention(*arrays(8, kv_heads=3))


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("window", [None, 100])
def test_cudnn_on_a_gpu(window, packed):
    inputs = [jnp.asarray(x, jnp.bfloat16) for x in arrays(256, dim=64)]
    segments = np.array([[1] * 100 + [2] * 156, [1] * 200 + [0] * 56]) if packed else None

    def run(backend):
        out, pull = jax.vjp(
            lambda *x: attention(*x, causal=True, window=window, segment_ids=segments, backend=backend), *inputs
        )
        return [np.asarray(x, np.float32) for x in (out, *pull(jnp.ones_like(out)))]

    for actual, expected in zip(run("cudnn"), run("reference"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.03 * abs(expected).max())
