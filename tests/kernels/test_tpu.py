"""Our TPU kernel and JAX's, interpreted."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType

from jaxformer import UserError
from jaxformer.kernel_bench.reference import TOLERANCE, expected, visible
from jaxformer.kernels import attention, dispatch, tpu
from jaxformer.kernels.block_table import block_table
from jaxformer.kernels.call import AttentionCall, Mask
from jaxformer.kernels.choice import BACKENDS
from jaxformer.kernels.tpu import schedule
from jaxformer.parallel.target import target, tracing_on

FEATURES = ("causal", "window", "packed", "prefix", "cross", "shift", "alibi", "softcap")


def random_call(seed, features=None, dtype=None, **fixed):
    """A call in blocks of 128 or 256, and a gradient for its output. What is not given is drawn."""
    rng = np.random.default_rng(seed)

    def pick(name, *values):
        return fixed.get(name, values[rng.integers(len(values))])

    has = [name for name in FEATURES if rng.random() < 0.5] if features is None else features.split()
    dtype, batch, dim = dtype or pick("dtype", "float32", "bfloat16"), pick("batch", 1, 2), pick("dim", 24, 64, 128)
    heads, kv_heads = pick("heads", (1, 1), (2, 2), (3, 1), (4, 2))
    keys = pick("keys", 1, 100, 256, 257, 384, 500)
    queries = pick("queries", 1, 70, 128, 300) if "cross" in has else keys
    mask = Mask("causal" in has, pick("window", 1, 2, 128, 129, 200) if "window" in has else None)
    if "packed" in has:
        ids = (rng.random((batch, max(queries, keys))) < pick("cuts", 0.003, 0.05)).cumsum(1)
        ids = rng.permutation(ids.max() + 2)[ids]  # In no order, and padding anywhere.
        mask = mask.replace(query_segments=ids[:, -queries:], key_segments=ids[:, -keys:])
    if "prefix" in has and mask.causal:
        mask = mask.replace(prefix=np.arange(keys) < rng.integers(0, keys + 1, (batch, 1)))
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)
    q, k, v, d_out = (rng.normal(size=(batch, *shape, dim)).astype(jnp.dtype(dtype)) for shape in shapes)
    call = AttentionCall(
        *(q, k, v, mask),
        softcap=2.0 if "softcap" in has else None,
        scale=pick("scale", 0.7, 1.0) * dim**-0.5,
        slopes=rng.uniform(0, 0.2, heads).astype(np.float32) if "alibi" in has else None,
        first_query=pick("shift", -600, -130, -1, 1, 127, 200, 600) if "shift" in has else None,
        blocks=pick("blocks", (128, 128), (128, 256), (256, 128)),
    )
    return call, d_out


def assert_right(run, call, d_out):
    @jax.jit
    def both_passes(call, d_out):
        out, pull = jax.vjp(lambda q, k, v: run(call.replace(q=q, k=k, v=v)), call.q, call.k, call.v)
        return out, *pull(d_out)

    found, right = both_passes(call, d_out), expected(call, d_out)
    for name, actual, wanted in zip(right._fields, found, right, strict=False):
        assert actual.dtype == call.q.dtype
        atol = TOLERANCE[str(call.q.dtype)] * max(1, abs(wanted).max())
        np.testing.assert_allclose(np.asarray(actual, np.float64), wanted, rtol=0, atol=atol, err_msg=name)
    blind = (right.log_sum < -1e29).swapaxes(1, 2)
    assert not np.asarray(found[0])[blind].any()


def test_the_reference_is_what_jax_derives():
    call, d_out = random_call(0, " ".join(FEATURES), "float32", keys=100, queries=70, shift=10, window=40, batch=2)
    assert_right(BACKENDS["reference"].run, call, d_out)


@pytest.mark.parametrize(
    ("features", "dtype", "fixed"),
    [
        ("causal packed prefix alibi", "float32", {"keys": 500, "dim": 64, "cuts": 0.003}),
        ("window cross shift softcap", "bfloat16", {"keys": 384, "queries": 300, "dim": 128, "shift": -130}),
    ],
)
def test_our_kernel_matches_float64(features, dtype, fixed):
    assert_right(tpu.BACKEND.run, *random_call(1, features, dtype, batch=2, heads=(4, 2), blocks=(128, 128), **fixed))


def test_splash_matches_float64():
    call = random_call(1, "causal window packed softcap", "float32", keys=257, window=129, batch=2, heads=(4, 2))
    assert_right(BACKENDS["splash"].run, *call)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sampled(4)
def test_our_kernel_on_random_calls(seed):
    assert_right(tpu.BACKEND.run, *random_call(seed))


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "window", "causal cross", "cross packed", "causal window cross"])
@pytest.mark.sampled(3)
def test_splash_on_each_mask(features):
    assert_right(BACKENDS["splash"].run, *random_call(2, features, keys=500, window=129, blocks=(128, 128)))


@pytest.mark.slow
def test_our_kernel_on_a_model_of_the_tpus_memories_and_two_cores():
    call = random_call(3, "causal packed", "float32", keys=257, batch=2, heads=(4, 2), dim=64, blocks=(128, 128))
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(num_cores_or_threads=2, random_seed=0)):
        assert_right(tpu.BACKEND.run, *call)


@pytest.mark.slow
def test_rows_take_turns_when_their_lists_outgrow_scalar_memory(monkeypatch):
    monkeypatch.setattr(schedule, "MAX_STEPS", 1)
    assert_right(tpu.BACKEND.run, *random_call(4, "causal packed prefix alibi", keys=257, batch=2))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["flash_tpu", "splash"])
def test_on_a_mesh(backend):
    features = "causal packed" + " alibi prefix" * (backend == "flash_tpu")
    call = random_call(5, features, "float32", keys=500, batch=2, heads=(4, 2), cuts=0.003)
    axes = ("data", "fsdp", "expert", "context", "tensor")
    mesh = jax.make_mesh((1, 2, 1, 2, 2), axes, (AxisType.Auto,) * 5)
    with jax.set_mesh(mesh), tracing_on(mesh):
        assert_right(lambda call: dispatch.run(call, backend), *call)


def tiles(call, query_block, key_block):
    """[batch, query blocks, key blocks] of whether any pair is visible, and of whether all are."""
    seen = np.stack([visible(call, row, np.arange(call.q.shape[1])) for row in range(len(call.q))])
    seen = np.pad(seen, [(0, 0), (0, -seen.shape[1] % query_block), (0, 0)], "edge")
    seen = np.pad(seen, [(0, 0), (0, 0), (0, -seen.shape[2] % key_block)])
    seen = seen.reshape(len(seen), -1, query_block, seen.shape[2] // key_block, key_block)
    return seen.any((2, 4)), seen.all((2, 4))


@pytest.mark.parametrize("seed", range(8))
def test_the_block_table_hides_nothing_and_reveals_nothing(seed):
    call, _ = random_call(seed, keys=500, dim=1)
    needed, whole = jax.jit(lambda call: block_table(call, 32, 16))(call)
    some, every = tiles(call, 32, 16)
    assert not (some & ~needed).any()
    assert (every == whole).all() if call.mask.prefix is None else not (whole & ~every).any()


@pytest.mark.parametrize("by_keys", [False, True])
def test_only_visible_tiles_are_walked(by_keys):
    ids = np.repeat([[1, 1, 1, 1, 1, 2, 2, 2], [1, 2, 2, 3, 3, 0, 0, 0]], 128, axis=1)
    x = np.zeros((2, 1024, 1, 1), np.float32)
    call = AttentionCall(x, x, x, Mask(True, 257, ids, ids), blocks=(128, 128))
    packed, count = jax.jit(lambda call: schedule.schedule(call, by_keys))(call)
    steps, (some, every) = schedule.GridStep.unpack(np.asarray(packed)), tiles(call, 128, 128)
    assert count == some[0].sum() == 18
    for row in range(2):
        for flag, wanted in ((steps.whole, every), (steps.partial, some & ~every)):
            walked = np.stack([steps.query_block[row], steps.key_block[row]], 1)[flag[row]]
            assert sorted(walked.tolist()) == np.argwhere(wanted[row]).tolist()
        assert steps.first[row].sum() == steps.last[row].sum() == 8


@pytest.mark.parametrize(
    ("backend", "change", "reason"),
    [
        ("flash_tpu", {"bias": np.zeros((1, 1, 8, 8))}, "dense bias"),
        ("flash_tpu", {"dropout_keys": np.zeros(1), "dropout_rate": 0.1}, "dropout"),
        ("flash_tpu", {"mask": Mask(True, 2, global_keys=np.ones((1, 8), bool))}, "global tokens"),
        ("flash_tpu", {"k": np.zeros((1, 8, 1, 8), np.float16)}, "float32"),
        ("splash", {"bias": np.zeros((1, 1, 8, 8))}, "dense bias"),
        ("splash", {"slopes": np.ones(1)}, "ALiBi"),
        ("splash", {"mask": Mask(True, prefix=np.ones((1, 8), bool))}, "prefix"),
        ("splash", {"first_query": -1}, "a key at each"),
    ],
)
def test_objections(backend, change, reason):
    x = np.zeros((1, 8, 1, 8), np.float32)
    call = AttentionCall(x, x, x, Mask(True))
    assert BACKENDS[backend].objection(call, target()) is None
    with pytest.raises(UserError, match=reason):
        dispatch.run(dataclasses.replace(call, **change), backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["flash_tpu", "splash"])
def test_textbook_values_with_values_of_another_size(backend):
    q, k = (np.array(x, np.float32).reshape(1, -1, 1, 1) for x in ([1], [1, 2, 0]))
    weights = attention(q, k, np.eye(3, dtype=np.float32)[None, :, None], backend=backend)
    np.testing.assert_allclose(weights.ravel(), [0.245, 0.665, 0.090], atol=5e-4)
