import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_trees_close

from jaxformer.kernels.cross_entropy import Readout, cross_entropy


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("chunk_logits", [None, 200])
def test_values_and_gradients_match_optax(chunk_logits, softcap):
    rng = np.random.default_rng(0)
    table, hidden = rng.normal(size=(31, 8)).astype(np.float32), rng.normal(size=(2, 13, 8)).astype(np.float32)
    targets, weights = rng.integers(31, size=(2, 13)), rng.integers(2, size=(2, 13)).astype(np.float32)

    def ours(table, hidden):
        return 0.3 * cross_entropy(Readout(table, softcap), hidden, targets, weights, 0.1, chunk_logits)[0]

    def theirs(table, hidden):
        logits = softcap * jnp.tanh(hidden @ table.T / softcap) if softcap else hidden @ table.T
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return 0.3 * (weights * (nats + 0.1 * jax.nn.logsumexp(logits, -1) ** 2)).sum()

    assert_trees_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(table, hidden) for f in (ours, theirs)))
    assert float(ours(table, hidden)) == pytest.approx(float(theirs(table, hidden)), rel=1e-5)


def test_the_logits_of_a_large_vocabulary_never_all_exist():
    batch, length, vocab = 4, 1024, 50_000

    def loss(table, hidden):
        return cross_entropy(Readout(table), hidden, jnp.zeros((batch, length), int), jnp.ones((batch, length)))[0]

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((vocab, 16), (batch, length, 16))]
    scratch = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4 * batch * length * vocab / 8
