"""The one `attention()`, and its choice of backend."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformer.core.errors import UserError
from jaxformer.kernels import logits, sharded
from jaxformer.kernels.call import AttentionCall, DistanceBias, Mask
from jaxformer.kernels.choice import BACKENDS, Choice, choose, kind_of
from jaxformer.kernels.flops import counted_as, is_counting
from jaxformer.parallel.precision import computing_in
from jaxformer.parallel.target import target

Choices = dict[str, Choice]  # By kind of call.
PAIRS = "query_key_pairs"  # The scope of attention's own work in a count of FLOPs.


class AttentionRequest(NamedTuple):
    """What a choice of backend was made from."""

    call: AttentionCall  # With shapes in place of its arrays.
    backend: str
    ring: bool


_requests: ContextVar[dict[str, AttentionRequest] | None] = ContextVar("requests", default=None)
_recording: ContextVar[tuple[Mapping[str, Choice], Choices] | None] = ContextVar("recording", default=None)
_skipped: ContextVar[list[AttentionCall] | None] = ContextVar("skipped", default=None)


def attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    *,
    causal: bool = False,
    window: int | None = None,
    segment_ids: Int[Array, "batch keys"] | tuple[Int[Array, "batch queries"], Int[Array, "batch keys"]] | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | DistanceBias | None = None,
    prefix_length: Int[Array, "batch"] | int | None = None,
    alibi_slopes: Float[Array, "heads"] | None = None,
    sinks: Float[Array, "heads"] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    backend: str = "auto",
) -> Float[Array, "batch queries heads dim"]:
    """softmax(scale q k^T + bias) v, with scale 1 / sqrt(dim) by default.

    A window counts the query itself. A query sees only keys of its own segment, and segment 0 is padding; give a
    pair of ids when queries and keys are different sequences. A query that sees no key gives zeros. With fewer
    queries than keys, the queries are the last positions. Under a causal mask, every query sees its row's first
    `prefix_length` keys. `alibi_slopes` takes slope x distance off each head's logits, with no array of biases.
    `sinks` adds one logit to each head's softmax, which takes its share of the weight and has no value.
    """
    q, k, v = map(jnp.asarray, (q, k, v))
    if not (q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]):
        raise UserError(
            f"attention takes [batch, length, heads, dim] arrays, not q {q.shape}, k {k.shape}, v {v.shape}."
        )
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    if heads % k.shape[2]:
        raise UserError(f"{heads} query heads cannot be grouped over {k.shape[2]} key and value heads.")
    if window is not None and window < 1:
        raise UserError(f"A window counts the query itself, so it is at least 1, not {window}.")
    mask = Mask(causal, window)
    if segment_ids is not None:
        pair = (
            segment_ids if isinstance(segment_ids, tuple) else (jnp.asarray(segment_ids)[..., -queries:], segment_ids)
        )
        of_query, of_key = map(jnp.asarray, pair)
        if (of_query.shape, of_key.shape) != ((batch, queries), (batch, keys)):
            raise UserError(f"segment_ids must be [batch, length] = {(batch, keys)}, not {of_key.shape}.")
        mask = Mask(causal, window, of_query, of_key)
    if prefix_length is not None:
        if not causal or jnp.shape(prefix_length) not in ((), (batch,)):
            raise UserError(f"prefix_length needs causal=True, and is one number or one for each of {batch} rows.")
        prefix = jnp.arange(keys) < jnp.broadcast_to(jnp.asarray(prefix_length), (batch,))[:, None]
        mask = dataclasses.replace(mask, prefix=prefix)
    if bias is not None and not isinstance(bias, DistanceBias):
        bias = jnp.broadcast_to(bias, jnp.broadcast_shapes(bias.shape, (1, 1, queries, keys)))
    slopes, sinks = (None if x is None else jnp.asarray(x, jnp.float32) for x in (alibi_slopes, sinks))
    for name, each, x in (("alibi_slopes", "slope", slopes), ("sinks", "logit", sinks)):
        if x is not None and x.shape != (heads,):
            raise UserError(f"{name} needs one {each} for each of {heads} heads, but has the shape {x.shape}.")
    scale = dim**-0.5 if scale is None else scale
    return run(AttentionCall(q, k, v, mask, bias, softcap=softcap, scale=scale, slopes=slopes, sinks=sinks), backend)


def run(call: AttentionCall, backend: str) -> Float[Array, "batch queries heads dim"]:
    call = call.without_idle_window()
    if is_counting():
        return _as_counted(call)
    earlier, chosen = _recording.get() or ({}, {})
    kind = kind_of(call)
    choice = chosen[kind] = choose(call, backend, target(), sharded.wants_ring(call), earlier.get(kind))
    if (requests := _requests.get()) is not None:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), call)
        requests[kind] = AttentionRequest(shapes, backend, sharded.wants_ring(call))
    if (calls := _skipped.get()) is not None:
        calls.append(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), call))
        return jnp.zeros((*call.q.shape[:3], call.v.shape[3]), call.q.dtype)
    attend = computing_in(call.q.dtype, lambda call: sharded.run(BACKENDS[choice.backend], call))
    return attend(
        dataclasses.replace(call, blocks=choice.blocks, dropout_keys=call.dropout_keys if call.drops else None)
    )


def _as_counted(call: AttentionCall) -> Array:
    """Attention's two matmuls, over the pairs that the mask lets through. Only their shapes and inputs matter."""
    queries, keys = call.q.shape[1], call.k.shape[1]
    bias = sum(x.sum() for x in jax.tree.leaves(call.bias))  # A user's matmuls may have made it.
    with jax.named_scope(PAIRS), counted_as(call.mask.count_visible(queries, keys, call.shift) / (queries * keys)):
        weights = logits.products(call.q, call.k) + bias
        return logits.sum_over_keys(weights, call.v).swapaxes(1, 2).astype(call.q.dtype)


@contextlib.contextmanager
def recording_choices(earlier: Mapping[str, Choice] | None = None) -> Iterator[Choices]:
    """Collects what the calls traced in this context choose. Where they can, they choose as `earlier` did."""
    chosen: Choices = {}
    token = _recording.set((earlier or {}, chosen))
    try:
        yield chosen
    finally:
        _recording.reset(token)


@contextlib.contextmanager
def recording_requests() -> Iterator[dict[str, AttentionRequest]]:
    """Collects a call of each kind that is traced in this context."""
    requests: dict[str, AttentionRequest] = {}
    token = _requests.set(requests)
    try:
        yield requests
    finally:
        _requests.reset(token)


@contextlib.contextmanager
def choosing_only() -> Iterator[list[AttentionCall]]:
    """Calls choose a backend, leave their shapes in the list and give zeros. It is for estimating a step's needs."""
    calls: list[AttentionCall] = []
    token = _skipped.set(calls)
    try:
        yield calls
    finally:
        _skipped.reset(token)
