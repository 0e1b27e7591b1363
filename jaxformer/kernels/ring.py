"""Ring attention. Each device keeps its queries, and keys and values go round. This runs under `shard_map`."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.kernels.call import MASKED, AttentionCall, Mask
from jaxformer.kernels.flash import AttnOutput, Flash, PerQuery, flash_attention

AXIS = "context"


def ring_attention(flash: Flash, size: int, call: AttentionCall) -> AttnOutput:
    """Attention over a whole row, made of `flash`'s passes over one device's part at a time."""
    whole = Flash(partial(_forward, flash, size), partial(_backward, flash, size))
    if not _folds(call):
        return flash_attention(whole, call)
    folded = jax.tree.map(partial(_fold, size=size), call.without_sinks())
    return _unfold(flash_attention(whole, dataclasses.replace(folded, sinks=call.sinks)), size)


def _folds(call: AttentionCall) -> bool:
    """Under a causal mask the last device would have all the work. Where only order matters, the row is folded."""
    return call.mask.distances() == (0, math.inf) and not (
        call.mask.window or call.slopes is not None or call.q.shape[1] % 2
    )


def _routes(size: int) -> list[list[tuple[int, int]]]:
    """Where each device's two halves go, so that device i holds half i of the row and half i from its end."""
    return [[(i, min(2 * i + half, 2 * size - 1 - 2 * i - half)) for i in range(size)] for half in (0, 1)]


def _in_order(first: Array, second: Array) -> list[Array]:
    even = jax.lax.axis_index(AXIS) % 2 == 0
    return [jnp.where(even, first, second), jnp.where(even, second, first)]


def _fold(x: Array, size: int) -> Array:
    halves = (jax.lax.ppermute(half, AXIS, to) for half, to in zip(jnp.split(x, 2, 1), _routes(size), strict=True))
    return jnp.concatenate(_in_order(*halves), 1)


def _unfold(x: Array, size: int) -> Array:
    halves = zip(_in_order(*jnp.split(x, 2, 1)), _routes(size), strict=True)
    return jnp.concatenate([jax.lax.ppermute(half, AXIS, [pair[::-1] for pair in to]) for half, to in halves], 1)


def _forward(flash: Flash, size: int, call: AttentionCall) -> tuple[AttnOutput, PerQuery]:
    out = jnp.zeros((*call.q.shape[:3], call.v.shape[3]))
    log_sum = jnp.full(call.q.swapaxes(1, 2).shape[:3], MASKED)
    nothing = out.astype(call.q.dtype), log_sum
    for _, visit in _visits(call, size):
        part, part_log_sum = visit(flash.forward, nothing)
        both = jnp.logaddexp(log_sum, part_log_sum)
        old, new = (jnp.exp(x - both).swapaxes(1, 2)[..., None] for x in (log_sum, part_log_sum))
        out, log_sum = old * out + new * part, both
    return out.astype(call.q.dtype), log_sum


def _backward(flash: Flash, size: int, call: AttentionCall, *cotangents: Array) -> tuple[Array, Array, Array]:
    def gradients(part: AttentionCall) -> tuple[Array, ...]:
        return tuple(x.astype(jnp.float32) for x in flash.backward(part, *cotangents))

    nothing = tuple(jnp.zeros(x.shape) for x in (call.q, call.k, call.v))
    (dq, dk, dv), travelled = nothing, 0
    for hops, visit in _visits(call, size):
        # The gradients of keys and values travel with them, and go home at the end.
        so_far = dq, *_pass_on((dk, dv), hops - travelled, size)
        (dq, dk, dv), travelled = jax.tree.map(jnp.add, so_far, visit(gradients, nothing)), hops
    dk, dv = _pass_on((dk, dv), -travelled, size)
    return dq, dk, dv


def _visits(call: AttentionCall, size: int) -> Iterator[tuple[int, Callable[..., Any]]]:
    """How far the keys have come, and a function that applies a pass to them or gives its second argument.

    Keys that are `hops` devices from home lie that many parts earlier in the row or, if they have wrapped round, later.
    Both offsets are static, so a pass that the mask rules out is never compiled, and a window shortens the ring.
    """
    length, (least, most) = call.q.shape[1], call.mask.distances()
    travelled = 0
    for hops in range(size):
        shifts = [hops * length, (hops - size) * length]
        useful = [least < shift + length and shift - length < most for shift in shifts]
        if not any(useful):
            continue
        call, travelled = _with_keys_from(call, hops - travelled, size), hops
        if hops and _folds(call):
            yield hops, partial(_visit_folded, hops, call)
        else:
            parts = (_shifted(call, shift) if use else None for shift, use in zip(shifts, useful, strict=True))
            yield hops, partial(_visit, hops, *parts)


def _visit_folded(hops: int, call: AttentionCall, apply: Any, _: Any) -> Any:
    """All queries see an earlier device's first half, and the second half of the queries sees all of a later one's."""
    earlier, (batch, length) = jax.lax.axis_index(AXIS) >= hops, call.q.shape[:2]
    first_half, ones = jnp.arange(length) < length // 2, jnp.ones((batch, length), jnp.int32)
    queries, keys = (ones if ids is None else ids for ids in (call.mask.query_segments, call.mask.key_segments))
    # The other half passes for padding, whose blocks a kernel skips.
    mask = Mask(False, None, queries * (earlier | ~first_half), keys * (~earlier | first_half))
    return apply(dataclasses.replace(call, mask=mask))


def _visit(hops: int, earlier: AttentionCall | None, later: AttentionCall | None, apply: Any, nothing: Any) -> Any:
    def branch(call: AttentionCall | None) -> Any:
        return nothing if call is None else apply(call)

    if hops == 0:
        return branch(earlier)
    return jax.lax.cond(jax.lax.axis_index(AXIS) >= hops, partial(branch, earlier), partial(branch, later))


def _shifted(call: AttentionCall, shift: int) -> AttentionCall:
    return dataclasses.replace(call, first_query=shift)


def _with_keys_from(call: AttentionCall, hops: int, size: int) -> AttentionCall:
    of_keys = {name: getattr(call.mask, name) for name in ("key_segments", "prefix", "global_keys")}
    k, v, of_keys = _pass_on((call.k, call.v, of_keys), hops, size)
    return dataclasses.replace(call, k=k, v=v, mask=dataclasses.replace(call.mask, **of_keys))


def _pass_on(tree: Any, hops: int, size: int) -> Any:
    return jax.lax.ppermute(tree, AXIS, [(i, (i + hops) % size) for i in range(size)]) if hops % size else tree
