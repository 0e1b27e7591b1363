"""Random calls for the Hopper kernel, their comparison with float64, and a stricter race detector."""

import collections
import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxformer.kernel_bench.reference import TOLERANCE, expected
from jaxformer.kernels.call import AttentionCall, Mask
from jaxformer.parallel.target import Target

H100 = Target("gpu", "NVIDIA H100 80GB HBM3", 9.0)


def random_call(queries, keys=None, *, batch=1, heads=(1, 1), dim=64, dtype="bfloat16", seed=0, **options):
    """Options: causal, window, prefix (a length), segments (sorted or shuffled), alibi, and the call's own fields."""
    rng, keys = np.random.default_rng(seed), keys or queries
    sizes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1])
    q, k, v = (rng.normal(size=(batch, *size, dim)).astype(jnp.dtype(dtype)) for size in sizes)
    mask = Mask(options.pop("causal", False), options.pop("window", None))
    if order := options.pop("segments", None):
        length = max(queries, keys)
        pieces = (np.arange(length)[:, None] >= rng.integers(0, length, (batch, 1, 3))).sum(-1)
        ids = np.array([1, 2, 3, 0] if order == "sorted" else [7, 0, -2, 7], np.int32)[pieces]
        mask = mask.replace(query_segments=ids[:, -queries:], key_segments=ids[:, -keys:])
    if (prefix := options.pop("prefix", None)) and mask.causal:
        mask = mask.replace(prefix=np.arange(keys) < prefix // (1 + np.arange(batch))[:, None])
    slopes = 0.3 ** np.arange(2, 2 + heads[0], dtype=np.float32) if options.pop("alibi", False) else None
    return AttentionCall(q, k, v, mask, slopes=slopes, **{"scale": dim**-0.5} | options)


def with_gradients(attend, call, d_out):
    out, pull = jax.vjp(lambda q, k, v: attend(call.replace(q=q, k=k, v=v)), call.q, call.k, call.v)
    return out, *pull(d_out)


def assert_matches_float64(attend, call):
    """Each error is relative to the largest entry of its array, or to 1. Returns the worst."""
    d_out = np.random.default_rng(1).normal(size=call.q.shape).astype(call.q.dtype)
    results, wanted = jax.jit(with_gradients, static_argnums=0)(attend, call, d_out), expected(call, d_out)
    errors = {
        name: abs(np.asarray(actual, np.float64) - exact).max() / max(abs(exact).max(), 1)
        for name, actual, exact in zip(wanted._fields, results, wanted, strict=False)
    }
    assert all(error < TOLERANCE[str(call.q.dtype)] for error in errors.values()), errors
    assert not np.asarray(results[0])[wanted.out == 0].any()
    return max(errors.values())


@contextlib.contextmanager
def detecting_races():
    """JAX's interpreter finishes a wgmma at once and hides its reads from the race detector.

    Here a wgmma reads shared memory both when it starts and when it is waited for, and its result may not be taken
    earlier. Yields a list that grows with each read checked.
    """
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as interpreter
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    start, take, load = interpreter.wgmma, interpreter.wgmma_accumulator_deref, interpreter._get
    finish = interpreter.cluster_finished
    running, checked, key_of = collections.defaultdict(list), [], interpreter.HostAllocationKey.from_array

    def read(thread, operands):
        memory = interpreter._get_shared_memory()
        for key, transforms in operands:
            clock, part = memory.incr_clock(thread).async_smem_clock, memory.access(key, jax.tree.map(int, transforms))
            interpreter.get_races().check_read(thread, clock, key, part)
            checked.append(key)

    def wait(thread, still_running):
        while len(running[thread]) > still_running:
            read(thread, running[thread].pop(0)[1])

    def is_running(thread, accumulator):
        return any(key == key_of(accumulator) for key, _ in running[thread])

    def wgmma(*, thread, **call):
        sides = "b" if call["a_is_value"] else "ab"
        operands = [(key_of(call[f"{side}_allocation_key_as_array"]), call[f"{side}_transforms"]) for side in sides]
        read(thread, operands)
        running[thread].append((key_of(call["acc_allocation_key_as_array"]), operands))
        return start(thread=thread, **call)

    def deref(*, thread, **call):
        wait(thread, call["wait_n"])
        assert not is_running(thread, call["acc_allocation_key_as_array"]), "A result was taken too early."
        return take(thread=thread, **call)

    def get(token, mesh_location, thread, key, *others, **options):
        if is_running(thread, key):  # The end of `run_state`, which waits for every product.
            wait(thread, 0)
        return load(token, mesh_location, thread, key, *others, **options)

    def cluster_finished(*, token):
        # The interpreter restarts its clocks and its names for registers with each block, but keeps their history.
        # It would report races on them, which no two threads can have.
        registers = shared_memory.get_memory_space_idx(plgpu.MemorySpace.REGS)
        for history in (interpreter.get_races().reads, interpreter.get_races().writes):
            for key in [key for key in history if key.memory_space_id == registers]:
                del history[key]
        return finish(token=token)

    patches = {"wgmma": wgmma, "wgmma_accumulator_deref": deref, "_get": get, "cluster_finished": cluster_finished}
    # Copies that share a simulated engine, as the threads' timing decides, can give a read the very clock of the write
    # that it waited for, and equal clocks count as a race. So each copy of a block gets an engine of its own.
    settings = plgpu.InterpretGPUParams(detect_races=True, on_race="raise", num_tma_threads_per_device=256)
    with (
        mock.patch.multiple(interpreter, **{name: interpreter.fail_on_exception(f) for name, f in patches.items()}),
        plgpu.force_gpu_interpret_mode(settings),
    ):
        yield checked
