"""What the three kernels share: the walk over the tiles, and a tile's logits.

Every array is [batch, heads, features, length], and a tile is [keys, queries]. Places then lie along the vector lanes,
so a head of 64 is not padded to 128, a query's statistics are a plain row, and the softmax never reduces across lanes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float

from jaxformer.kernels.call import MASKED, AttentionCall
from jaxformer.kernels.tpu.schedule import GridStep, block_sizes, schedule
from jaxformer.parallel.target import target

Refs = dict[str, Any]
LogitTile = Float[Array, "keys queries"]


class Kernel(NamedTuple):
    """Sums over the tiles of one block of queries, or of keys. Its arrays are [features, block]."""

    by_keys: bool
    sums: dict[str, tuple[int, float]]  # The features and the first value of each. They are float32.
    add: Callable[[Refs, Refs, LogitTile, LogitTile | float], None]  # (sums, inputs, logits, d logits / d (q . k))
    results: dict[str, tuple[int, Any]]  # The features and the dtype of each.
    finish: Callable[[Refs], dict[str, Array]]


def matmul(a: Array, b: Array, over: tuple[int, int]) -> Array:
    """Contracts one axis of each, in a's dtype, into float32. By default a TPU would round float32 to bfloat16."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    axes = (over[:1], over[1:]), ((), ())
    return jax.lax.dot_general(a, b.astype(a.dtype), axes, precision, preferred_element_type=jnp.float32)


def run(kernel: Kernel, call: AttentionCall, of_queries: Refs, of_keys: Refs, name: str) -> Refs:
    """The kernel's results, from inputs that are padded to whole blocks."""
    (batch, _, heads, _), kv_heads = call.q.shape, call.k.shape[2]
    group, (query_block, key_block) = heads // kv_heads, block_sizes(call)
    steps, count = schedule(call, kernel.by_keys)
    stride = steps.shape[1] if len(steps) > 1 else 0

    def locate(row: Array, kv_head: Array, third: Array, fourth: Array, listed: Any) -> tuple[GridStep, Array]:
        """The step, and the query head's place in its group. A key's gradient sums over the group, so that is last."""
        index, member = (third, fourth) if kernel.by_keys else (fourth, third)
        return GridStep.unpack(listed[row * stride + index]), member

    def spec(x: Any, is_key: bool) -> pl.BlockSpec:
        def block(row: Array, kv_head: Array, third: Array, fourth: Array, listed: Any, _: Any) -> tuple[Any, ...]:
            step, member = locate(row, kv_head, third, fourth, listed)
            head, place = (kv_head, step.key_block) if is_key else (kv_head * group + member, step.query_block)
            return row, head if x.shape[1] > 1 else 0, 0, place

        return pl.BlockSpec((None, None, x.shape[2], key_block if is_key else query_block), block)

    def body(listed: Any, slopes: Any, inputs: Refs, results: Refs, sums: Refs) -> None:
        step, member = locate(*map(pl.program_id, range(4)), listed)  # type: ignore[call-arg]
        slope = None if call.slopes is None else slopes[pl.program_id(1) * group + member]

        @pl.when(step.first & (member == 0) if kernel.by_keys else step.first)
        def start() -> None:
            for key, (_, value) in kernel.sums.items():
                sums[key][...] = jnp.full(sums[key].shape, value, jnp.float32)

        def add(masked: bool) -> None:
            kernel.add(sums, inputs, *_logits(call, inputs, step, slope, masked))

        pl.when(step.whole)(partial(add, False))
        pl.when(step.partial)(partial(add, True))

        @pl.when(step.last & (member == group - 1) if kernel.by_keys else step.last)
        def finish() -> None:
            for key, value in kernel.finish(sums).items():
                results[key][...] = value.astype(results[key].dtype)

    like, size = (of_keys["k"], key_block) if kernel.by_keys else (of_queries["q"], query_block)
    shapes = {
        key: jax.ShapeDtypeStruct((*like.shape[:2], features, like.shape[3]), dtype)
        for key, (features, dtype) in kernel.results.items()
    }
    inputs = of_queries | of_keys
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(batch, kv_heads, count, group) if kernel.by_keys else (batch, kv_heads, group, count),
        in_specs=[{key: spec(x, key in of_keys) for key, x in inputs.items()}],
        out_specs=[{key: spec(x, kernel.by_keys) for key, x in shapes.items()}],
        scratch_shapes=[{key: pltpu.VMEM((features, size), jnp.float32) for key, (features, _) in kernel.sums.items()}],
    )
    order: Any = ("parallel", "parallel", "arbitrary" if kernel.by_keys else "parallel", "arbitrary")
    return pl.pallas_call(
        body,
        out_shape=[shapes],
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(dimension_semantics=order),
        interpret=target().platform == "cpu",
        name=name,
    )(steps.ravel(), jnp.zeros(1, jnp.float32) if call.slopes is None else call.slopes.astype(jnp.float32), inputs)[0]


def _logits(
    call: AttentionCall, inputs: Refs, step: GridStep, slope: Array | None, masked: bool
) -> tuple[LogitTile, LogitTile | float]:
    logits = call.scale * matmul(inputs["k"][...], inputs["q"][...], (0, 0))
    derivative: LogitTile | float = call.scale
    if call.softcap is not None:
        squashed = jnp.tanh(logits * (1 / call.softcap))
        logits, derivative = call.softcap * squashed, call.scale * (1 - squashed * squashed)
    key, query = (jax.lax.broadcasted_iota(jnp.int32, logits.shape, axis) for axis in (0, 1))
    key += step.key_block * logits.shape[0]
    distance = query + (step.query_block * logits.shape[1] + call.shift) - key
    if slope is not None:
        logits -= slope * abs(distance).astype(jnp.float32)
    if masked:
        for seen in _conditions(call, inputs, key, distance):
            logits = jnp.where(seen, logits, MASKED)
    return logits, derivative


def _conditions(call: AttentionCall, inputs: Refs, key: Array, distance: Array) -> list[Bool[Array, "keys queries"]]:
    def of_keys(name: str) -> Array:
        return jnp.broadcast_to(inputs[name][...].T, key.shape)

    mask, conditions = call.mask, []
    if call.k.shape[1] % len(key):
        conditions.append(key < call.k.shape[1])
    if mask.causal:
        conditions.append(distance >= 0 if mask.prefix is None else (distance >= 0) | (of_keys("prefix") != 0))
    if mask.window is not None:
        conditions.append(abs(distance) < mask.window)
    if mask.query_segments is not None:
        of_query = jnp.broadcast_to(inputs["query_segments"][...], key.shape)
        conditions.append((of_query == of_keys("key_segments")) & (of_query != 0))
    return conditions
