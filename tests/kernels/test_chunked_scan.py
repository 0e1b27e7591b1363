import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lowered import PLAIN_GPU, matmuls

from jaxformer.kernels.chunked_scan import chunked_scan
from jaxformer.kernels.chunks import CHUNK
from jaxformer.kernels.flops import count_flops, total
from jaxformer.parallel.config import MeshConfig
from jaxformer.parallel.mesh import fitted, make_mesh, sharding
from jaxformer.parallel.target import matmuls_at, targeting, tracing_on

slow = pytest.mark.slow
RULES = pytest.mark.parametrize("delta", [False, True], ids=["mamba2", "delta"])


def drawn(rng, delta, batch=2, length=150, groups=2, members=2, features=5, dim=3):
    heads = groups * members
    q, k = rng.normal(size=(2, batch, length, groups, features))
    inputs = {
        "q": q,
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": rng.normal(size=(batch, length, heads, dim)),
        "log_decay": -rng.exponential(size=(batch, length, heads)) * np.logspace(-3, 0, heads),
        "state": rng.normal(size=(batch, heads, features, dim)),
    }
    if delta:
        inputs["beta"] = rng.uniform(0, 2, (batch, length, heads))
    return {name: x.astype(np.float32) for name, x in inputs.items()}


def packed(rng, batch, length):
    """Ids that come back, documents of one token and of several chunks, and padding anywhere."""
    rows = [np.repeat(rng.integers(0, 4, length), rng.choice([1, 2, 7, CHUNK, 100], length)) for _ in range(batch)]
    return np.stack([row[:length] for row in rows])


def token_by_token(q, k, v, log_decay, state, segment_ids, beta=None):
    """The papers' recurrences, with the delta rule as its matrix I - beta k k^T."""
    starts = np.zeros(segment_ids.shape, bool)
    for row, ids in zip(starts, segment_ids, strict=True):
        real = np.flatnonzero(ids)
        row[real[1:]] = ids[real[1:]] != ids[real[:-1]]
    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))

    def step(before, token):
        q, k, v, log_decay, beta, starts, is_real = token
        state = jnp.where(starts, 0, before) * jnp.exp(log_decay)
        if beta is None:
            state += jnp.outer(k, v)
        else:
            state = (jnp.eye(len(k)) - beta * jnp.outer(k, k)) @ state + beta * jnp.outer(k, v)
        return jnp.where(is_real, state, before), is_real * (q @ state)

    def head(state, tokens, flags):
        return jax.lax.scan(step, state, (*tokens, *flags))[::-1]

    return jax.vmap(jax.vmap(head, (0, 1, None), (1, 0)))(state, (q, k, v, log_decay, beta), (starts, segment_ids != 0))


def with_gradients(function, inputs, segments):
    rng = np.random.default_rng(0)
    weights = tuple(rng.normal(size=inputs[name].shape).astype(inputs[name].dtype) for name in ("v", "state"))

    def run(inputs):
        (out, state), pull = jax.vjp(lambda inputs: function(**inputs, segment_ids=segments), inputs)
        return {"out": out, "last state": state} | pull(weights)[0]

    return jax.tree.map(np.asarray, jax.jit(run)(inputs))


def assert_matches_float64(inputs, segments, tolerance=1e-5):
    actual = with_gradients(chunked_scan, inputs, segments)
    with jax.enable_x64():
        expected = with_gradients(token_by_token, {name: x.astype(float) for name, x in inputs.items()}, segments)
    for name, x in expected.items():
        assert x.dtype == np.float64
        np.testing.assert_allclose(actual[name], x, rtol=0, atol=tolerance * max(np.abs(x).max(), 1), err_msg=name)


@pytest.mark.parametrize("delta", [pytest.param(False, marks=slow), True], ids=["mamba2", "delta"])
def test_values_and_gradients_match_a_float64_recurrence(delta):
    rng = np.random.default_rng(0)
    assert_matches_float64(drawn(rng, delta, batch=4), packed(rng, 4, 150))


@slow
@RULES
@pytest.mark.parametrize("length", [1, 2, 11, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK, 333])
def test_they_match_at_any_shape(delta, length):
    rng = np.random.default_rng([length, delta])
    batch, groups, members, features, dim = rng.integers(1, [5, 4, 4, 20, 20])
    assert_matches_float64(drawn(rng, delta, batch, length, groups, members, features, dim), packed(rng, batch, length))


@slow
@pytest.mark.parametrize(("beta", "noise"), [(2, 0), (1.999, 0), (2, 0.01), (1, 0)])
def test_one_key_repeated_is_stable(beta, noise):
    """Inverting by a power series fails here: its terms reach 1e27 before they cancel."""
    rng = np.random.default_rng(1)
    inputs = drawn(rng, True, length=256, features=16)
    k = inputs["k"][:, :1] + noise * inputs["k"]
    inputs["k"] = k / np.linalg.norm(k, axis=-1, keepdims=True)
    inputs["beta"][:], inputs["log_decay"][:] = beta, 0
    assert_matches_float64(inputs, np.ones((2, 256), int), tolerance=3e-4)


@slow
@RULES
def test_strong_decays_neither_overflow_nor_round_away_weak_ones(delta):
    rng = np.random.default_rng(2)
    inputs = drawn(rng, delta)
    inputs["log_decay"][:, ::9] = rng.choice([-30.3, -99.9, -1e4, -1e30, -np.inf], inputs["v"][:, ::9, :, 0].shape)
    assert_matches_float64(inputs, np.ones((2, 150), int))


@RULES
def test_a_padded_prompt_and_then_single_tokens_give_the_whole_row(delta):
    inputs, scan = drawn(np.random.default_rng(3), delta, length=CHUNK + 9), jax.jit(chunked_scan)
    state, prompts = inputs.pop("state"), np.array([3, CHUNK + 4])
    expected = np.asarray(scan(**inputs, state=state)[0])
    _, state = scan(**inputs, state=state, segment_ids=np.arange(CHUNK + 9) < prompts[:, None])
    for position in prompts + np.arange(5)[:, None]:
        out, state = scan(**{name: x[[0, 1], position, None] for name, x in inputs.items()}, state=state)
        np.testing.assert_allclose(out[:, 0], expected[[0, 1], position], atol=2e-5)


@slow
@RULES
def test_no_bit_of_a_document_depends_on_another_or_on_padding(delta):
    ours, others = (drawn(np.random.default_rng(seed), delta) for seed in (4, 5))
    segments = np.tile(np.repeat([1, 2, 0, 2, 3], [30, 20, 5, 60, 35]), (2, 1))
    for name in others.keys() - {"state"}:
        others[name][segments == 2], others[name][segments == 0] = ours[name][segments == 2], np.nan
    one, other = (jax.jit(chunked_scan)(**inputs, segment_ids=segments)[0] for inputs in (ours, others))
    np.testing.assert_array_equal(one[segments == 2], other[segments == 2])


@slow
@RULES
def test_bfloat16_inputs_keep_a_float32_state(delta):
    inputs, segments = drawn(np.random.default_rng(6), delta, length=600), np.ones((2, 600), int)
    rounded = {name: inputs[name].astype(jnp.bfloat16) for name in "qkv"}
    inputs |= {name: x.astype(np.float32) for name, x in rounded.items()}
    expected = with_gradients(chunked_scan, inputs, segments)

    def in_bfloat16(**inputs):
        return chunked_scan(**inputs | {name: inputs[name].astype(jnp.bfloat16) for name in "qkv"}, dtype=jnp.bfloat16)

    with targeting(PLAIN_GPU):
        actual = with_gradients(in_bfloat16, inputs, segments)
    for name in expected.keys() - set("qkv"):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize(("dtype", "precision"), [(jnp.float32, "HIGHEST"), (jnp.bfloat16, "DEFAULT")])
def test_an_accelerator_rounds_only_in_half_precision_and_never_the_decays(dtype, precision):
    gradient = jax.grad(lambda inputs: chunked_scan(**inputs, dtype=dtype)[0].sum())
    with targeting(PLAIN_GPU), matmuls_at("highest"):
        found = matmuls(jax.jit(gradient).trace(drawn(np.random.default_rng(6), False, features=11)))
    assert {each.precision for each in found if any(11 in shape for shape in each.shapes)} == {precision}
    assert "HIGHEST" in {each.precision for each in found}


@RULES
@pytest.mark.parametrize("length", [1, 50, 1000])
def test_flops_are_those_of_the_recurrence(delta, length):
    inputs = drawn(np.random.default_rng(7), delta, length=length)
    parts = count_flops(lambda inputs: chunked_scan(**inputs)[0].sum(), inputs)
    products = 3 if delta else 2  # A write and a read, and the delta rule's read by the key.
    assert total(parts) == 3 * products * 2 * inputs["state"].size * length


@slow
@RULES
@pytest.mark.parametrize(("groups", "members"), [(2, 2), (1, 4), (3, 2), (1, 3)])
def test_devices_exchange_only_the_gradients_of_keys_that_they_share(delta, groups, members):
    rng, mesh = np.random.default_rng(8), make_mesh(MeshConfig(data=2, fsdp=2, tensor=2))
    inputs, segments = drawn(rng, delta, batch=4, groups=groups, members=members), packed(rng, 4, 150)
    del inputs["state"]
    gradient = jax.grad(lambda inputs, segments: jnp.square(chunked_scan(**inputs, segment_ids=segments)[0]).sum())
    expected = jax.jit(gradient)(inputs, segments)
    places = {name: fitted(sharding(mesh, "batch", None, "heads"), x.shape) for name, x in inputs.items()}
    with tracing_on(mesh):
        split = jax.jit(gradient, in_shardings=(places, sharding(mesh, "batch")), out_shardings=places)
        compiled = split.lower(inputs, segments).compile()
    for name, x in compiled(inputs, segments).items():
        np.testing.assert_allclose(x, expected[name], atol=1e-5 * np.abs(expected[name]).max(), err_msg=name)
    exchanges = re.findall(r".* (?:all-\w+|all-to-all|collective-permute|reduce-scatter)\(.*", compiled.as_text())
    assert not [line for line in exchanges if "/while/" in line]
    assert not exchanges or groups % 2


def test_heads_that_do_not_fill_their_groups_are_refused():
    inputs = drawn(np.random.default_rng(9), False)
    with pytest.raises(ValueError, match="2 heads of queries and keys among 3"):
        chunked_scan(**inputs | {"v": inputs["v"][:, :, :3]})
