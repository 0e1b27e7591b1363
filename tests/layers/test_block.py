import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import typed

from jaxformer.core import registry
from jaxformer.layers.context import Context, Memory
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.layer import Layer
from jaxformer.models.weights import by_path


def test_the_same_block_is_an_encoder_and_attends_to_a_memory():
    block = Layer(typed({"model.width": 16, "model.init": "fan_in"}).model)
    x, states = (np.random.default_rng(0).normal(size=(1, n, 16)).astype(np.float32) for n in (4, 6))

    def inputs(x, states):
        memory = Memory(states, jnp.array([[1, 1, 1, 1, 0, 0]]))
        return x, Context(jnp.arange(4)[None], jnp.ones((1, 4), int), memory, causal=False)

    variables = jax.jit(block.init)(jax.random.key(0), *inputs(x, states))
    of_x, of_memory = jax.jit(jax.grad(lambda *a: block.apply(variables, *inputs(*a))[0][0, 0, 0], (0, 1)))(x, states)
    assert of_x[0].any(-1).all()
    assert of_memory[0].any(-1).tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize("name", registry.options("activation"))
def test_activation_gradients_match_finite_differences(name):
    check_grads(registry.options("activation")[name](), (jnp.linspace(-4, 4, 20),), order=1, eps=1e-2)


def test_dropout_keeps_the_mean_and_differs_by_row_and_place():
    dropout = Dropout(jax.random.split(jax.random.key(0), 8), 0.25)
    outputs = np.concatenate([dropout.fork(place)(jnp.ones((8, 2048))) for place in range(2)])
    assert len(np.unique(outputs, axis=0)) == 16
    assert (outputs == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert outputs.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("init", "query", "down"),
    [("normal", 0.02, 0.02), ("depth_scaled", 0.02, 0.005), ("fan_in", 1 / 8, 1 / 16), ("zero_outputs", 1 / 8, 0)],
)
def test_initial_deviations(init, query, down):
    block = Layer(typed({"model.width": 64, "model.num_layers": 8, "model.init": init}).model)
    arguments = jnp.zeros((1, 1, 64)), Context(jnp.zeros((1, 1), int))
    weights = by_path(nn.unbox(jax.jit(block.init)(jax.random.key(0), *arguments))["params"])
    assert weights["attention/query/kernel"].std() == pytest.approx(query, rel=0.05)
    assert weights["feed_forward/down/kernel"].std() == pytest.approx(down, rel=0.05)
    assert (weights["attention/query/kernel"] != weights["attention/key/kernel"]).all()


def test_the_tiles_of_a_row_get_masks_of_their_own_whatever_the_other_rows():
    keys = jax.random.split(jax.random.key(0), 2)
    both = Dropout(keys, 0.5)(jnp.ones((6, 64)))
    assert len(np.unique(both, axis=0)) == 6
    np.testing.assert_array_equal(both[3:], Dropout(keys[1:], 0.5)(jnp.ones((3, 64))))
    np.testing.assert_array_equal(both[3], jax.random.bernoulli(keys[1], 0.5, (64,)) / 0.5)
