"""JAX's own TPU kernel. On a CPU it runs interpreted."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxformer.kernels import tpu
from jaxformer.kernels.backend import Backend, first_objection
from jaxformer.kernels.call import AttentionCall, Span
from jaxformer.kernels.flash import AttnOutput
from jaxformer.kernels.tpu.schedule import block_sizes
from jaxformer.parallel.target import Target, target


def splash_objection(call: AttentionCall, device: Target) -> str | None:
    mask, among_keys = call.mask, 0 <= call.shift <= call.k.shape[1] - call.q.shape[1]
    objections = {
        "it has no ALiBi": call.slopes is not None,
        "it has no prefix": mask.prefix is not None,
        # It divides by zero for a block of queries that sees no key.
        "its causal masks and windows need a key at each query's place": (mask.causal or mask.window)
        and not among_keys,
    }
    return tpu.objection(call, device) or first_objection(objections)


def splash_attention(call: AttentionCall) -> AttnOutput:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    mask, (batch, queries, heads, _), keys = call.mask, call.q.shape, call.k.shape[1]
    query_block, key_block = block_sizes(call)
    scaled = (call.scale * call.q.astype(jnp.float32)).astype(call.q.dtype)
    q, k, v = (
        _padded(x, size).swapaxes(1, 2)
        for x, size in zip((scaled, call.k, call.v), (query_block, key_block, key_block), strict=True)
    )
    segments = None
    if mask.query_segments is not None or keys % key_block:  # Segment 0 hides the keys that fill the last block.
        of_query, of_key = (
            jnp.ones((batch, length), jnp.int32) if ids is None else ids.astype(jnp.int32)
            for ids, length in ((mask.query_segments, queries), (mask.key_segments, keys))
        )
        segments = splash.SegmentIds(_padded(of_query, query_block), _padded(of_key, key_block))

    shape = q.shape[2], k.shape[2]
    pattern: Any = splash.CausalMask(shape, call.shift) if mask.causal else splash.FullMask(shape)
    if mask.window is not None:  # Its windows do not count the query.
        pattern = splash.LocalMask(shape, (mask.window - 1, 0 if mask.causal else mask.window - 1), call.shift)
    sizes: dict[str, Any] = {}
    for kernel in ("", "_dq", "_dkv"):
        sizes |= {f"block_q{kernel}": query_block, f"block_kv{kernel}": key_block}
    attend = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([pattern] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        attn_logits_soft_cap=call.softcap,
        interpret=target().platform == "cpu",
    )
    out: Any = jax.vmap(partial(attend, sinks=call.sinks))(q, k, v, segments)
    out = out.swapaxes(1, 2)[:, :queries]
    if mask.query_segments is None:
        return out
    # It lets padding see padding, and gives a mean of hidden values to a query that sees no key.
    return jnp.where(_sees_a_key(call, query_block)[..., None, None], out, 0)


def _sees_a_key(call: AttentionCall, block: int) -> Bool[Array, "batch queries"]:
    """A block of queries at a time, so that the whole mask never exists."""

    def sees(query: Array) -> Array:
        return call.mask.block(Span(query, 1), Span(0, call.k.shape[1]), call.shift).any((1, 2))

    return jax.lax.map(sees, jnp.arange(call.q.shape[1]), batch_size=block).T


def _padded(x: Array, block: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % block)] + [(0, 0)] * (x.ndim - 2))


BACKEND = Backend(
    splash_attention, splash_objection, platform="tpu", block_sizes=tpu.BACKEND.block_sizes, skips_documents=False
)
