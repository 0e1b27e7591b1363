"""Attention sinks in every backend, against float64: the output, and the gradients of q, k, v and the sinks."""

import jax
import numpy as np
import pytest
from attention_support import H100, abstract_call, assert_right, both_passes, largest_array, packed_trials
from support import typed

from jaxformer import UserError
from jaxformer.kernel_bench.cases import Case
from jaxformer.kernel_bench.reference import TOLERANCE, expected
from jaxformer.kernels import attention, blockwise, dispatch, tokamax
from jaxformer.kernels.call import Mask
from jaxformer.kernels.choice import choose, expecting_checks, kind_of
from jaxformer.training.mesh import checked_mesh

SEGMENTS = np.array([[1] * 5 + [2] * 16 + [0] * 3, [0] * 7 + [1] * 17])
SINKS = np.float32([1.5, -0.5])


def passes(backend):
    def run(call, d_out):
        inputs = {name: getattr(call, name) for name in ("q", "k", "v", "sinks")}
        out, pull = jax.vjp(lambda inputs: dispatch.run(call.replace(**inputs), backend), inputs)
        return out, *map(pull(d_out)[0].get, inputs)

    return run


def assert_right_with_sinks(found, call, d_out):
    assert_right(found[:4], call, d_out)
    above, below = (expected(call.replace(sinks=call.sinks + step), d_out).out for step in (2**-10, -(2**-10)))
    slope = ((above - below) * np.float64(d_out)).sum((0, 1, 3)) / 2**-9  # A sink moves only its own head.
    np.testing.assert_allclose(found[4], slope, atol=TOLERANCE[str(call.q.dtype)] * max(1, abs(slope).max()))


def with_sinks(dtype="float32", dim=8, sinks=SINKS, **mask):
    call, d_out = packed_trials(SEGMENTS, dtype, dim, causal=True, **mask)
    return call.replace(sinks=sinks), d_out


def test_the_float64_reference_takes_a_sink_for_a_key_with_no_value():
    call, d_out = with_sinks()
    q, k, v = (np.float64(x[1, 7:]) for x in (call.q, call.k, call.v))
    odds = np.exp(call.scale * q[:, 0] @ k[:, 0].T) * np.tri(17)
    wanted = odds @ v[:, 0] / (odds.sum(1, keepdims=True) + np.exp(1.5))
    np.testing.assert_allclose(expected(call, d_out).out[1, 7:, 0], wanted, atol=1e-6)


@pytest.mark.parametrize("short_row", [1024, 0], ids=["unrolled", "tiled"])
def test_blockwise_is_right_even_for_sinks_that_take_all_or_nothing(monkeypatch, short_row):
    monkeypatch.setattr(blockwise, "SHORT_ROW", short_row)
    run = jax.jit(passes("blockwise"))
    for sinks in (SINKS, np.float32([200, -200])):
        call, d_out = with_sinks(sinks=sinks, window=6)
        assert_right_with_sinks(run(call, d_out), call, d_out)


@pytest.mark.parametrize(
    ("backend", "dtype", "dim"),
    [
        pytest.param("flash_tpu", "float32", 8, marks=pytest.mark.slow),
        pytest.param("splash", "float32", 8, marks=pytest.mark.slow),
        pytest.param("flash_gpu", "bfloat16", 64, marks=pytest.mark.slow),
    ],
)
def test_each_kernel_is_right(backend, dtype, dim):
    call, d_out = with_sinks(dtype, dim)
    assert_right_with_sinks(jax.jit(passes(backend))(call, d_out), call, d_out)


@pytest.mark.parametrize(
    ("mesh", "window"),
    [
        ({"data": 2, "tensor": 2, "context": 2}, None),
        pytest.param({"data": 1, "context": 3}, 9, marks=pytest.mark.slow),
        pytest.param({"data": 4, "tensor": 2}, None, marks=pytest.mark.slow),  # More devices than rows.
    ],
    ids=["folded ring", "ring", "no ring"],
)
def test_a_sink_counts_once_on_a_mesh(monkeypatch, mesh, window):
    monkeypatch.setattr(blockwise, "SHORT_ROW", 0)
    call, d_out = with_sinks(window=window)
    fields = {f"mesh.{axis}": size for axis, size in mesh.items()} | {"data.seq_len": 24, "model.width": 48}
    with jax.set_mesh(checked_mesh(typed(fields))):
        found = jax.device_get(jax.jit(passes("auto"))(call, d_out))
    assert_right_with_sinks(found, call, d_out)


@pytest.mark.slow
def test_stacked_trials_each_have_their_own_sinks(monkeypatch):
    monkeypatch.setattr(blockwise, "SHORT_ROW", 0)
    call, d_out = with_sinks("bfloat16", 64)
    stack = np.stack([SINKS, SINKS + 2])
    found = jax.jit(jax.vmap(lambda sinks: passes("blockwise")(call.replace(sinks=sinks), d_out)))(stack)
    for trial, sinks in enumerate(stack):
        assert_right_with_sinks([x[trial] for x in found], call.replace(sinks=sinks), d_out)


def test_sinks_keep_memory_linear_and_the_fused_kernel_of_a_gpu():
    plain = abstract_call("causal", length=8192)
    call, run = plain.replace(sinks=SINKS), both_passes(blockwise.BACKEND.run)
    assert largest_array(run, call) == largest_array(run, plain) < 8192**2 / 32
    assert [choose(each, "auto", H100, False).backend for each in (plain, call)] == ["cudnn", "blockwise"]
    assert kind_of(Case.like(call).small().call()) == kind_of(call)  # So the check at first use tries the kernels.
    with expecting_checks():
        assert choose(call, "auto", H100, False).backend == "flash_gpu"


@pytest.mark.parametrize("backend", ["cudnn", "tokamax"])
def test_a_kernel_that_cannot_take_sinks_says_so(monkeypatch, backend):
    monkeypatch.setattr(tokamax, "is_installed", lambda: True)
    with pytest.raises(UserError, match="it has no attention sinks"):
        choose(abstract_call("causal").replace(sinks=SINKS), backend, H100, False)


def test_the_public_function_takes_one_sink_for_each_head():
    call, d_out = with_sinks()
    found = jax.jit(lambda sinks: attention(call.q, call.k, call.v, sinks=sinks))(SINKS)
    np.testing.assert_allclose(found, expected(call.replace(mask=Mask()), d_out).out, atol=1e-5)
    with pytest.raises(UserError, match="sinks needs one logit for each of 2 heads"):
        attention(call.q, call.k, call.v, sinks=[0.0])
