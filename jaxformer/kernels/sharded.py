"""Attention on a mesh: each device attends for its own rows and heads, and in a ring for its part of a row."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxformer.kernels.backend import Backend
from jaxformer.kernels.call import AttentionCall, Bias, DistanceBias
from jaxformer.kernels.flash import AttnOutput
from jaxformer.kernels.ring import ring_attention
from jaxformer.parallel.mesh import constrain, shards, spec


def wants_ring(call: AttentionCall, parts: int | None = None) -> bool:
    """A bias, dropout and shared keys need whole rows, so each device gathers the keys instead."""
    parts, length = parts or shards("length"), call.q.shape[1]
    whole_rows = call.bias is not None or call.drops or call.mask.shared
    return parts > 1 and length == call.k.shape[1] and length % parts == 0 and not whole_rows


def run(backend: Backend, call: AttentionCall) -> AttnOutput:
    if shards("batch") * shards("heads") * shards("length") == 1:
        return backend.run(call)
    (batch, _, heads, _), kv_heads = call.q.shape, call.k.shape[2]
    rows = None if batch % shards("batch") else "batch"
    split = None if heads % shards("heads") else "heads"
    if split and kv_heads % shards("heads"):  # Each device needs whole key heads, so some get the same one.
        copies = math.lcm(kv_heads, shards("heads")) // kv_heads
        call = dataclasses.replace(call, k=jnp.repeat(call.k, copies, 2), v=jnp.repeat(call.v, copies, 2))
    attend, length = backend.run, None
    if backend.flash and wants_ring(call):
        attend, length = partial(ring_attention, backend.flash, shards("length")), "length"
    elif not (backend.platform or backend.loops(call)):
        q, k, v = (constrain(x, rows, None, split) for x in (call.q, call.k, call.v))
        return backend.run(dataclasses.replace(call, q=q, k=k, v=v))

    call, by_head = call.with_keys_by_head(), spec(rows, length, split)
    specs = dataclasses.replace(
        call,
        **dict.fromkeys("qkv", by_head),  # type: ignore[arg-type]
        mask=jax.tree.map(lambda _: spec(rows, length), call.mask),
        bias=_bias_spec(call.bias, rows, split),
        dropout_keys=jax.tree.map(lambda _: spec(rows, split), call.dropout_keys),
        slopes=jax.tree.map(lambda _: spec(split), call.slopes),
        sinks=jax.tree.map(lambda _: spec(split), call.sinks),
    )
    return jax.shard_map(attend, in_specs=(specs,), out_specs=by_head, check_vma=False)(call)


def _bias_spec(bias: Bias | None, rows: str | None, heads: str | None) -> Any:
    """An axis of size 1 is broadcast, so every device gets all of it."""
    axes = (heads,) if isinstance(bias, DistanceBias) else (rows, heads)
    return jax.tree.map(lambda x: spec(*(axis if x.shape[i] > 1 else None for i, axis in enumerate(axes))), bias)
