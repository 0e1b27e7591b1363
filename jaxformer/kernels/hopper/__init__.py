"""Flash attention for NVIDIA's Hopper GPUs, in Pallas with Mosaic GPU. On a CPU it runs interpreted."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array

from jaxformer.kernels.backend import Backend, first_objection
from jaxformer.kernels.call import AttentionCall
from jaxformer.kernels.flash import AttnOutput, Flash, PerQuery, flash_attention
from jaxformer.parallel.target import Target, target

# How many queries stream past a tile of keys at a time, and how many keys past a tile of queries.
BLOCK_SIZES = ((128, 128), (64, 128), (64, 64))


def objection(call: AttentionCall, device: Target) -> str | None:
    (*_, dim), dtypes = call.q.shape, sorted({str(x.dtype) for x in (call.q, call.k, call.v)})
    interpreted = device.platform == "cpu"
    objections = {
        f"it needs a Hopper GPU (H100, H200), not {device.kind}": not interpreted and device.capability != 9,
        f"it needs JAX 0.12.1 to run interpreted on a CPU, not {jax.__version__}": (
            interpreted and jax.__version_info__ < (0, 12, 1)
        ),
        f"it needs bfloat16 or float16, not {' with '.join(dtypes)}": dtypes not in (["bfloat16"], ["float16"]),
        f"it needs a head size of 64 or 128, not {dim}": dim not in (64, 128),
        "it needs values of the same size as keys": call.v.shape[3] != dim,
        "it takes no dense bias": call.bias is not None,
        "it has no attention dropout": call.drops,
        "it has no global tokens": call.mask.global_keys is not None,
    }
    return first_objection(objections)


def _settings(call: AttentionCall) -> dict[str, Any]:
    queries, keys = call.blocks or BLOCK_SIZES[0]
    # Two sums of width 128 leave registers for the scores of only 64 queries.
    return {"blocks": (min(queries, 8192 // call.q.shape[3]), keys), "interpret": target().platform == "cpu"}


def _forward(call: AttentionCall) -> tuple[AttnOutput, PerQuery]:
    from jaxformer.kernels.hopper.forward import forward  # Mosaic GPU is slow to import, and most runs never need it.

    return forward(call, **_settings(call))


def _backward(call: AttentionCall, d_out: AttnOutput, log_sum: PerQuery, delta: PerQuery) -> tuple[Array, Array, Array]:
    from jaxformer.kernels.hopper.backward import backward

    return backward(call, d_out, log_sum, delta, **_settings(call))


FLASH = Flash(_forward, _backward)
BACKEND = Backend(partial(flash_attention, FLASH), objection, FLASH, "gpu", BLOCK_SIZES)
