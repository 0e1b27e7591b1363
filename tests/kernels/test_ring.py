import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_trees_close, typed

from jaxformer.kernels import attention
from jaxformer.training.mesh import checked_mesh

SEGMENTS = np.array([[1] * 5 + [2] * 16 + [0] * 3, [0] * 7 + [1] * 17])
INPUTS = [
    np.random.default_rng(i).normal(size=(2, 24, heads, 4)).astype(np.float32) for i, heads in enumerate([4, 2, 2])
]


def over(devices):
    return jax.set_mesh(
        checked_mesh(typed({"mesh.data": 1, "mesh.context": devices, "data.seq_len": 24, "model.width": 48}))
    )


def with_gradients(**options):
    def run(*x):
        out, pull = jax.vjp(lambda *x: attention(*x, **options), *x)
        return out, pull(jnp.cos(out))

    return jax.device_get(jax.jit(run)(*INPUTS))


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        (3, {"causal": True, "segment_ids": SEGMENTS}),
        (4, {"causal": True, "window": 8, "alibi_slopes": [0.5, 0.1, 0.2, 0], "softcap": 2.0}),
        (3, {"causal": True, "prefix_length": np.array([0, 19]), "segment_ids": SEGMENTS}),
        (4, {"window": 3}),
    ],
    ids=["folded", "window", "prefix", "two-sided"],
)
def test_a_ring_gives_what_one_device_does(devices, options):
    with over(devices):
        actual = with_gradients(**options)
    assert_trees_close(actual, with_gradients(**options, backend="reference"))


def test_a_window_shortens_the_ring():
    def hops(window):
        with over(8):
            return str(jax.make_jaxpr(lambda *x: attention(*x, causal=True, window=window))(*INPUTS)).count("ppermute")

    assert [hops(window) / hops(4) for window in (1, 2, 5, 24)] == [0, 1, 2, 7]
