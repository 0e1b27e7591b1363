import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax, logsumexp
from support import assert_trees_close

from jaxformer.kernels.cross_entropy import Readout, cross_entropy, divergence, log_likelihoods
from jaxformer.parallel.config import MeshConfig
from jaxformer.parallel.mesh import mesh_of, sharding
from jaxformer.parallel.target import tracing_on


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


def by_formula(kind, table, bias, hidden, targets, weights, teacher):
    """The value and the gradients of table, bias and states, in float64."""
    table, bias, hidden, teacher = (np.asarray(x).astype(np.float64) for x in (table, bias, hidden, teacher))
    logits, weights = hidden @ table.T + bias, weights[..., None]
    if kind == "log_likelihoods":
        weights = weights * np.arange(1, len(hidden) + 1)[:, None, None]
    wanted = np.exp(log_softmax(teacher @ table.T, -1)) if kind == "divergence" else np.eye(len(table))[targets]
    total = -(weights * wanted * log_softmax(logits, -1)).sum()
    d_logits = weights * (np.exp(log_softmax(logits, -1)) - wanted)
    if kind == "divergence":
        total += (weights * wanted * np.log(wanted)).sum()
    if kind == "cross_entropy":
        log_z = logsumexp(logits, -1, keepdims=True)
        total += 0.1 * (weights * log_z**2).sum()
        d_logits += 0.2 * weights * log_z * np.exp(logits - log_z)
    return total, np.einsum("blv,blw->vw", d_logits, hidden), d_logits.sum((0, 1)), d_logits @ table


@pytest.mark.parametrize(
    ("kind", "axes", "dtype", "length"),
    [
        ("cross_entropy", {}, "bfloat16", 13),
        ("cross_entropy", {"fsdp": 2, "context": 2, "tensor": 2}, "float32", 14),
        ("cross_entropy", {"fsdp": 2, "tensor": 2}, "bfloat16", 14),
        ("cross_entropy", {"data": 2, "context": 4}, "float32", 13),  # Four devices cannot share these places.
        ("divergence", {"fsdp": 4, "context": 2}, "float32", 14),
        ("log_likelihoods", {"data": 2, "context": 2, "tensor": 2}, "float32", 14),
        ("log_likelihoods", {"fsdp": 4}, "bfloat16", 13),
    ],
)
def test_on_any_mesh_values_and_gradients_match_float64(kind, axes, dtype, length):
    rng, mesh = np.random.default_rng(1), mesh_of(MeshConfig(**{"data": 1} | axes))
    table, bias, hidden, teacher = (
        rng.normal(0, 0.5, shape).astype(jnp.dtype(dtype)) for shape in [(32, 8), (32,), *[(4, length, 8)] * 2]
    )
    targets, weights = rng.integers(32, size=(4, length)), rng.integers(3, size=(4, length)).astype(np.float32)

    def ours(table, bias, hidden):
        readout = Readout(table, bias=bias)
        if kind == "divergence":
            return divergence(readout, hidden, (Readout(table), teacher), weights, 1.0, 64)
        if kind == "log_likelihoods":
            return -log_likelihoods(readout, hidden, targets, weights, 64) @ jnp.arange(1.0, 5)
        return cross_entropy(readout, hidden, targets, weights, 0.1, 64)[0]

    placed = jax.device_put(table.astype(np.float32), sharding(mesh, "vocab", "width"))
    with tracing_on(mesh):
        traced = jax.jit(jax.value_and_grad(ours, (0, 1, 2))).trace(placed, bias.astype(np.float32), hidden)
    value, gradients = traced.lower().compile()(placed, bias.astype(np.float32), hidden)
    expected = by_formula(kind, table, bias, hidden, targets, weights, teacher)
    for actual, right, limit in zip(
        (value, *gradients), expected, [1e-5] + [1e-5 if dtype == "float32" else 8e-3] * 3, strict=True
    ):
        assert np.linalg.norm(np.asarray(actual).astype(np.float64) - right) < limit * np.linalg.norm(right)


@pytest.mark.parametrize("chunk_logits", [None, 64])
def test_under_bfloat16_no_matmul_takes_float32(chunk_logits):
    """On an H100 such a one would take fifteen times as long."""

    def loss(table, hidden):
        ones = jnp.ones((2, 16), int)
        chosen = log_likelihoods(Readout(table), hidden, ones, ones, chunk_logits).sum()
        return chosen + cross_entropy(Readout(table), hidden, ones, ones, chunk_logits=chunk_logits)[0]

    traced = jax.jit(jax.grad(loss, (0, 1))).trace(jnp.ones((32, 8)), jnp.ones((2, 16, 8), jnp.bfloat16))
    operands = re.findall(r"dot_general .* : \((.*)\) ->", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(operands) >= 6
    assert not [pair for pair in operands if "f32" in pair]
