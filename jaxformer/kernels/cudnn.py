"""NVIDIA's fused attention, through `jax.nn.dot_product_attention`."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.kernels.backend import Backend, first_objection
from jaxformer.kernels.call import AttentionCall, Span
from jaxformer.kernels.flash import AttnOutput
from jaxformer.kernels.trials import trials_as_rows
from jaxformer.parallel.target import Target


def cudnn_objection(call: AttentionCall, device: Target) -> str | None:
    """Why cuDNN cannot serve a call, or None if it can."""
    queries, keys, dim = call.q.shape[1], call.k.shape[1], call.q.shape[3]
    objections = {
        f"it needs an NVIDIA GPU from Ampere on, not {device.kind}": device.capability < 8,
        f"it needs bfloat16 or float16, not {call.q.dtype}": call.q.dtype not in (jnp.bfloat16, jnp.float16),
        f"it needs a head size up to 128 that is a multiple of 8, not {dim}": dim > 128 or dim % 8,
        "it needs values of the same size as keys": call.v.shape[3] != dim,
        "it needs one type for queries, keys and values": not call.q.dtype == call.k.dtype == call.v.dtype,
        "it needs as many queries as keys, and an even number": call.shift or queries != keys or queries % 2,
        "it has no soft-capping": call.softcap is not None,
        "it has no attention sinks": call.sinks is not None,
        "it has no attention dropout": call.drops,
        "it takes no position bias": call.bias is not None or call.slopes is not None,
        "it has no prefix and no global tokens": call.mask.prefix is not None or call.mask.global_keys is not None,
        "it has only causal windows": call.mask.window is not None and not call.mask.causal,
    }
    return first_objection(objections)


def cudnn_attention(call: AttentionCall, implementation: Any = "cudnn") -> AttnOutput:
    return _attend(implementation, call) if call.mask.query_segments is None else _packed(implementation, call)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _packed(implementation: Any, call: AttentionCall) -> AttnOutput:
    """cuDNN takes segments as a dense mask. The backward pass builds it again, so that no layer keeps one.

    JAX's own rule for `vmap` fails on a mask that the heads share.
    """
    return trials_as_rows(partial(_attend, implementation))(call)


def _packed_backward(implementation: Any, call: AttentionCall, d_out: AttnOutput) -> tuple[AttentionCall]:
    def gradients(call: AttentionCall, d_out: AttnOutput) -> Any:
        def attend(q: Array, k: Array, v: Array) -> AttnOutput:
            return _attend(implementation, dataclasses.replace(call, q=q, k=k, v=v))

        return jax.vjp(attend, call.q, call.k, call.v)[1](d_out)

    q, k, v = trials_as_rows(gradients)(call, d_out)
    return (jax.tree.map(lambda _: None, call).replace(q=q, k=k, v=v),)


_packed.defvjp(lambda implementation, call: (_packed(implementation, call), call), _packed_backward)


def _attend(implementation: Any, call: AttentionCall) -> AttnOutput:
    mask, everything = call.mask, Span(0, call.q.shape[1])
    visible, has_key, window = None, None, mask.window
    if mask.query_segments is not None:
        # Before 9.10.2 cuDNN refuses a window beside a dense mask, so the mask holds the window too.
        visible, window = mask.block(everything, everything, 0), None
        has_key = visible.any(-1)
        # A query with no key would be NaN. It may see everything instead, and its output is zeroed.
        visible = (visible | ~has_key[..., None])[:, None]
    out = jax.nn.dot_product_attention(
        call.q,
        call.k,
        call.v,
        mask=visible,
        scale=call.scale,
        is_causal=mask.causal,
        local_window_size=None if window is None else (window - 1, 0),  # It does not count the query.
        implementation=implementation,
    )
    return out if has_key is None else jnp.where(has_key[..., None, None], out, 0)


BACKEND = Backend(cudnn_attention, cudnn_objection, platform="gpu", skips_documents=False)
