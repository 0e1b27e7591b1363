"""The count of a trace, against closed forms and against XLA's count of the compiled gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxformer.kernels import attention, count_flops, counted_as
from jaxformer.kernels.call import Mask, Span
from jaxformer.kernels.flops import total

W, X = np.ones((8, 8), np.float32), np.ones((4, 8), np.float32)
ONE = 2 * 4 * 8 * 8  # Of X @ W.


@jax.custom_vjp
def through_integers(x):
    return x.astype(jnp.int8).astype(jnp.float32)


through_integers.defvjp(lambda x: (through_integers(x), None), lambda _, gradient: (gradient,))


def scanned(w, x):
    """The trained matrix enters only through the carry, after the first matmul of the body."""
    return jax.lax.scan(lambda carry, row: (carry @ W + w[0] + row, carry), x, jnp.ones((5, 8)))[1]


def kernel(w, x):
    def body(x, w, out):
        out[...] = x[...] @ w[...]

    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(3,))(x, w)


def halved(w, x):
    with counted_as(0.5):
        return jax.jit(jnp.matmul)(x, w)


CASES = {  # Matmuls of the forward pass, and of the backward pass.
    "the input needs no gradient": (lambda w, x: x @ w, 1, 1),
    "two layers": (lambda w, x: x @ w @ w, 2, 3),
    "frozen above": (lambda w, x: x @ w @ W, 2, 2),
    "frozen below": (lambda w, x: x @ W @ w, 2, 1),
    "stopped": (lambda w, x: jax.lax.stop_gradient(x @ w) @ w, 2, 1),
    "only chooses": (lambda w, x: x[(x @ w).argmax(-1)] @ w, 2, 1),
    "unused": (lambda w, x: jax.jit(lambda: (x @ w, x @ w @ w))()[0], 1, 1),
    "remat": (jax.checkpoint(lambda w, x: jnp.tanh(x @ w) @ w), 2, 3),
    "custom rule": (lambda w, x: through_integers(x @ w) @ w, 2, 3),
    "scan": (scanned, 5, 5),
    "vmap": (lambda w, x: jax.vmap(lambda row: row @ w)(x), 1, 1),
    "cond": (lambda w, x: jax.lax.cond((x @ W).sum() > 0, lambda: x @ w, lambda: x @ w @ w), 3, 3),
    "pallas": (kernel, 3, 6),
    "counted_as": (halved, 0.5, 0.5),
    "ragged": (lambda w, x: jax.lax.ragged_dot(x, jnp.stack([w, w, w]), jnp.array([1, 1, 2])), 1, 1),
}


@pytest.mark.parametrize("case", CASES)
def test_a_matmul_counts_once_and_again_for_each_gradient_that_is_needed(case):
    function, forward, backward = CASES[case]
    parts = count_flops(function, W, X)
    assert (sum(part.forward for part in parts), sum(part.backward for part in parts)) == (
        ONE * forward,
        ONE * backward,
    )


def test_the_count_is_that_of_the_compiled_gradient():
    def loss(trained, frozen, x):
        x = jax.lax.conv_general_dilated(x, trained["filter"], (2,), "VALID", feature_group_count=2)
        return ((x @ frozen @ trained["a"] @ trained["b"]) ** 2).sum()

    trained = {"filter": np.ones((128, 32, 2)), "a": np.ones((256, 64)), "b": np.ones((64, 256))}
    arguments = trained, np.ones((256, 256)), np.ones((2, 64, 512))
    by_xla = jax.jit(jax.value_and_grad(loss)).lower(*arguments).cost_analysis()["flops"]
    assert total(count_flops(loss, *arguments)) == pytest.approx(by_xla, rel=0.01)


def test_a_shard_map_counts_every_shard_and_no_copy():
    mesh, rows = AbstractMesh((2, 3), ("rows", "copies"), (AxisType.Auto,) * 2), PartitionSpec("rows")
    sharded = jax.shard_map(lambda w, x: x @ w, in_specs=(PartitionSpec(), rows), out_specs=rows)
    with jax.sharding.use_abstract_mesh(mesh):
        assert total(count_flops(sharded, W, X)) == 2 * ONE


def test_a_while_loop_counts_one_pass_and_warns_unless_it_is_told(caplog):
    def looped(w, x):
        return jax.lax.while_loop(lambda x: x.sum() < 99, lambda x: x @ W, x)

    def told(w, x):
        with counted_as(7):
            return looped(w, x)

    assert total(count_flops(told, W, X)) == 7 * ONE
    assert not caplog.text
    assert total(count_flops(looped, W, X)) == ONE
    assert "count one pass" in caplog.text


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 3, 20])
@pytest.mark.parametrize(("queries", "keys", "shared"), [(7, 7, 0), (3, 9, 0), (7, 9, 2)])
def test_the_visible_pairs_are_those_of_the_mask_itself(causal, window, queries, keys, shared):
    mask, shift = Mask(causal, window, shared=shared), keys - queries
    assert mask.count_visible(queries, keys, shift) == mask.block(Span(0, queries), Span(0, keys), shift).sum()


def test_counting_leaves_no_trace_behind_in_a_jitted_function():
    attend = jax.jit(lambda q: attention(q, q, q, causal=True))
    q = jax.random.normal(jax.random.key(0), (1, 4, 1, 2))
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("data",), (AxisType.Auto,))):
        assert "counted_as" not in jax.make_jaxpr(attend)(q).pretty_print(name_stack=True)
        assert total(count_flops(attend, q)) == 3 * 2 * (2 * 10 * 2)
        assert "counted_as" not in jax.make_jaxpr(attend)(q).pretty_print(name_stack=True)
    np.testing.assert_allclose(attend(q)[0, 0], q[0, 0], rtol=1e-6)  # The first token sees only itself.
