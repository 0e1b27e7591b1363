"""Attention as two passes that keep no matrix of logits between them. Kernels and the ring share this contract."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxformer.kernels.call import AttentionCall

ATTENTION_RESULT = "attention_result"  # By this name a scanned block keeps what the forward pass gave.

AttnOutput = Float[Array, "batch queries heads dim"]
PerQuery = Float[Array, "batch heads queries"]  # In float32.


class Flash(NamedTuple):
    """`forward(call)` gives the output and each query's log-sum-exp: zeros and MASKED if it sees no key.

    `backward(call, d_out, log_sum, delta)` gives the gradients of q, k and v, where delta is sum(d_out x out) over
    each head. The log-sum-exp and delta may cover more keys than the call holds. The result is then these keys' share.
    If the call has a bias, its gradient comes fourth. Neither pass is given sinks: those only add to the log-sum-exp.
    """

    forward: Callable[[AttentionCall], tuple[AttnOutput, PerQuery]]
    backward: Callable[[AttentionCall, AttnOutput, PerQuery, PerQuery], tuple[Any, ...]]


def delta_of(out: AttnOutput, d_out: AttnOutput) -> PerQuery:
    return (d_out.astype(jnp.float32) * out).sum(-1).swapaxes(1, 2)


def _attend(flash: Flash, call: AttentionCall) -> tuple[AttnOutput, PerQuery]:
    out, log_sum = flash.forward(call.without_sinks())
    if call.sinks is None:
        return out, log_sum
    total = jnp.logaddexp(log_sum, call.sinks[:, None])
    return (out * jnp.exp(log_sum - total).swapaxes(1, 2)[..., None]).astype(out.dtype), total


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def flash_attention(flash: Flash, call: AttentionCall) -> AttnOutput:
    return _attend(flash, call)[0]


def _forward(flash: Flash, call: AttentionCall) -> tuple[AttnOutput, Any]:
    out, log_sum = checkpoint_name(_attend(flash, call), ATTENTION_RESULT)
    return out, (call, out, log_sum)


def _backward(flash: Flash, kept: Any, d_out: AttnOutput) -> tuple[AttentionCall]:
    call, out, log_sum = kept
    gradients = flash.backward(call.without_sinks(), d_out, log_sum, delta := delta_of(out, d_out))
    found = dict(zip(("q", "k", "v", "bias"), gradients, strict=False))
    found = jax.tree.map(lambda gradient, x: gradient.astype(x.dtype), found, {n: getattr(call, n) for n in found})
    if call.sinks is not None:
        found["sinks"] = -(jnp.exp(call.sinks[:, None] - log_sum) * delta).sum((0, 2))
    return (jax.tree.map(lambda _: None, call).replace(**found),)


flash_attention.defvjp(_forward, _backward)
