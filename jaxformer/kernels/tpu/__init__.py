"""Flash attention for the TPU, in Pallas. On a CPU it runs interpreted."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.kernels.backend import Backend, first_objection
from jaxformer.kernels.call import AttentionCall
from jaxformer.kernels.flash import AttnOutput, Flash, PerQuery, flash_attention
from jaxformer.kernels.sharded import wants_ring
from jaxformer.kernels.tpu.schedule import MAX_LENGTH
from jaxformer.parallel.mesh import shards
from jaxformer.parallel.target import Target

MAX_DIM = 256


def objection(call: AttentionCall, device: Target) -> str | None:
    dim = max(call.q.shape[3], call.v.shape[3])
    length = max(call.q.shape[1], call.k.shape[1]) // (shards("length") if wants_ring(call) else 1)
    dtypes = {x.dtype for x in (call.q, call.k, call.v)}
    objections = {
        f"it needs a TPU, or a CPU to be interpreted on, not {device.kind}": device.platform not in ("tpu", "cpu"),
        "it needs q, k and v all in float32 or all in bfloat16": dtypes not in _DTYPES,
        f"it needs a head size up to {MAX_DIM}, not {dim}": dim > MAX_DIM,
        f"it takes up to {MAX_LENGTH:,} tokens of a row on one device, not {length:,}": length > MAX_LENGTH,
        "it takes no dense bias": call.bias is not None,
        "it has no attention dropout": call.drops,
        "it has no global tokens": call.mask.global_keys is not None,
    }
    return first_objection(objections)


# Pallas is imported on first use, so that a run that needs no kernel starts sooner.
def _forward(call: AttentionCall) -> tuple[AttnOutput, PerQuery]:
    from jaxformer.kernels.tpu import passes

    return passes.forward(call)


def _backward(call: AttentionCall, d_out: AttnOutput, log_sum: PerQuery, delta: PerQuery) -> tuple[Array, Array, Array]:
    from jaxformer.kernels.tpu import passes

    return passes.backward(call, d_out, log_sum, delta)


_DTYPES = [{jnp.dtype(name)} for name in ("float32", "bfloat16")]
FLASH = Flash(_forward, _backward)
BACKEND = Backend(
    partial(flash_attention, FLASH), objection, FLASH, "tpu", ((256, 256), (512, 512), (1024, 512), (1024, 1024))
)
