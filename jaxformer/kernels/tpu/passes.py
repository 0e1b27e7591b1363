"""The forward pass, and the backward pass as two kernels, so that no sum depends on the order in which cores run."""

import dataclasses
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.kernels.call import MASKED, AttentionCall
from jaxformer.kernels.flash import AttnOutput, PerQuery
from jaxformer.kernels.tpu import schedule
from jaxformer.kernels.tpu.grid import Kernel, LogitTile, Refs, matmul, run

SUBLANES = 16  # Of bfloat16.


def _within_scalar_memory(a_pass: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a pass on one row at a time, if each row has its own list of tiles and together they are too long."""

    @wraps(a_pass)
    def fitted(call: AttentionCall, *more: Array) -> Any:
        if not jax.tree.leaves(call.mask) or len(call.q) * schedule.most_steps(call) <= schedule.MAX_STEPS:
            return a_pass(call, *more)

        def one(row: Any) -> Any:
            q, k, v, mask, *more = jax.tree.map(lambda x: x[None], row)
            return jax.tree.map(lambda x: x[0], a_pass(dataclasses.replace(call, q=q, k=k, v=v, mask=mask), *more))

        return jax.lax.map(one, (call.q, call.k, call.v, call.mask, *more))

    return fitted


@_within_scalar_memory
def forward(call: AttentionCall) -> tuple[AttnOutput, PerQuery]:
    def add(sums: Refs, inputs: Refs, logits: LogitTile, _: Any) -> None:
        peak = jnp.maximum(sums["peak"][...], logits.max(0, keepdims=True))
        odds, fade = jnp.exp(logits - peak), jnp.exp(sums["peak"][...] - peak)
        sums["peak"][...] = peak
        sums["total"][...] = fade * sums["total"][...] + odds.sum(0, keepdims=True)
        sums["out"][...] = fade * sums["out"][...] + matmul(inputs["v"][...], odds, (1, 0))

    def finish(sums: Refs) -> dict[str, Array]:
        has_key = sums["total"][...] > 0
        total = jnp.where(has_key, sums["total"][...], 1)
        log_sum = jnp.where(has_key, sums["peak"][...] + jnp.log(total), MASKED)
        return {"out": sums["out"][...] * (1 / total), "log_sum": log_sum}

    of_queries, of_keys = _inputs(call)
    dim = of_keys["v"].shape[2]
    # The peak starts far above MASKED, so that a hidden key's odds are 0 even before any key has been seen.
    sums = {"peak": (1, MASKED / 2), "total": (1, 0.0), "out": (dim, 0.0)}
    kernel = Kernel(False, sums, add, {"out": (dim, call.q.dtype), "log_sum": (1, jnp.float32)}, finish)
    results, queries = run(kernel, call, of_queries, of_keys, "flash_forward"), call.q.shape[1]
    return _restore(results["out"], queries, call.v.shape[3]), results["log_sum"][:, :, 0, :queries]


@_within_scalar_memory
def backward(call: AttentionCall, d_out: AttnOutput, log_sum: PerQuery, delta: PerQuery) -> tuple[Array, Array, Array]:
    def tiles(inputs: Refs, logits: LogitTile, derivative: LogitTile | float) -> tuple[LogitTile, LogitTile]:
        """The softmax's weights, and the gradient of q . k."""
        weights = jnp.exp(logits - inputs["log_sum"][...])
        d_weights = matmul(inputs["v"][...], inputs["d_out"][...], (0, 0))
        return weights, weights * (d_weights - inputs["delta"][...]) * derivative

    def add_to_queries(sums: Refs, inputs: Refs, *logits: Any) -> None:
        sums["q"][...] += matmul(inputs["k"][...], tiles(inputs, *logits)[1], (1, 0))

    def add_to_keys(sums: Refs, inputs: Refs, *logits: Any) -> None:
        weights, d_products = tiles(inputs, *logits)
        sums["k"][...] += matmul(inputs["q"][...], d_products, (1, 1))
        sums["v"][...] += matmul(inputs["d_out"][...], weights, (1, 1))

    (of_queries, of_keys), (block, _) = _inputs(call), schedule.block_sizes(call)
    # A huge log-sum-exp makes every weight 0, for padding and for queries that see no key.
    log_sum = jnp.where(log_sum > MASKED / 2, log_sum, -MASKED)
    of_queries["log_sum"] = _padded(log_sum[:, :, None], block, value=-MASKED)
    of_queries["delta"] = _padded(delta[:, :, None], block)
    of_queries["d_out"] = _arrange(d_out.astype(call.q.dtype), block)

    def gradients(names: str, add: Any) -> list[Array]:
        dims = {name: (of_queries | of_keys)[name].shape[2] for name in names}
        sums = {name: (dim, 0.0) for name, dim in dims.items()}
        results = {name: (dim, call.q.dtype) for name, dim in dims.items()}
        kernel = Kernel("k" in names, sums, add, results, lambda sums: {name: sums[name][...] for name in names})
        found = run(kernel, call, of_queries, of_keys, f"flash_backward_{names}")
        return [_restore(found[name], *getattr(call, name).shape[1::2]) for name in names]

    (dq,), (dk, dv) = gradients("q", add_to_queries), gradients("kv", add_to_keys)
    return dq, dk, dv


def _inputs(call: AttentionCall) -> tuple[Refs, Refs]:
    """What is read by the block of queries, and what by the block of keys."""

    def side(block: int, arrays: str, *marks: str) -> Refs:
        present = {name: x for name in marks if (x := getattr(call.mask, name)) is not None}
        of_mask = {name: _padded(x.astype(jnp.int32)[:, None, None], block) for name, x in present.items()}
        return of_mask | {name: _arrange(getattr(call, name), block) for name in arrays}

    query_block, key_block = schedule.block_sizes(call)
    return side(query_block, "q", "query_segments"), side(key_block, "kv", "key_segments", "prefix")


def _arrange(x: Array, block: int) -> Array:
    return _padded(x.transpose(0, 2, 3, 1), block, SUBLANES)


def _padded(x: Array, block: int, features: int = 1, value: float = 0) -> Array:
    return jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % features), (0, -x.shape[3] % block)], constant_values=value)


def _restore(x: Array, length: int, dim: int) -> Array:
    return x[:, :, :dim, :length].transpose(0, 3, 1, 2)
