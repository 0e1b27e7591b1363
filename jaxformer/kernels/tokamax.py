"""tokamax's Mosaic GPU kernels, for Ampere to Blackwell. On a CPU the same call runs through its XLA implementation."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Int

from jaxformer.kernels import tiled
from jaxformer.kernels.backend import Backend, first_objection
from jaxformer.kernels.block_table import block_table
from jaxformer.kernels.call import AttentionCall, Mask
from jaxformer.kernels.flash import ATTENTION_RESULT, AttnOutput, PerQuery, delta_of
from jaxformer.kernels.trials import trials_as_rows
from jaxformer.parallel.target import Target, target, target_device

# Its backward pass visits the blocks between documents. Where those outnumber the others so many times over, `tiled`
# does the work instead. This is about how much more memory traffic a block costs there.
MOST_WASTE = 8

SoftmaxStats = tuple[PerQuery, PerQuery]  # The largest logit, and the sum of the weights relative to it.


def is_installed() -> bool:
    return importlib.util.find_spec("tokamax") is not None


def objection(call: AttentionCall, device: Target) -> str | None:
    (*_, dim), dtypes = call.q.shape, sorted({str(x.dtype) for x in (call.q, call.k, call.v)})
    objections = {
        'it is an extra, for Python 3.12 and JAX 0.12 on. In the jaxformer folder, run: pip install ".[tokamax]"': (
            not is_installed()
        ),
        f"it needs an Ampere, Hopper or Blackwell data-centre GPU, not {device.kind}": (
            device.platform != "cpu" and device.capability not in (8.0, 9.0, 10.0, 10.3)
        ),
        f"it needs bfloat16 or float16, not {' with '.join(dtypes)}": dtypes not in (["bfloat16"], ["float16"]),
        f"it needs a head size of 64 or 128, not {dim}": dim not in (64, 128),
        "it needs values of the same size as keys": call.v.shape[3] != dim,
        "it takes no position bias": call.bias is not None or call.slopes is not None,
        "it has no attention sinks": call.sinks is not None,
        "it has no attention dropout": call.drops,
        "it has no prefix and no global tokens": call.mask.prefix is not None or call.mask.global_keys is not None,
    }
    return first_objection(objections)


class KeyRanges(NamedTuple):
    """The keys that each query sees. A query that sees none is given one, since a softmax needs one."""

    start: Int[Array, "#batch queries"]
    stop: Int[Array, "#batch queries"]
    has_key: Bool[Array, "#batch queries"]
    exact: Bool[Array, ""]  # False if a segment comes in several pieces, which no range can describe.


def key_ranges(call: AttentionCall) -> KeyRanges:
    mask, keys = call.mask, call.k.shape[1]
    place, (least, most) = jnp.arange(call.q.shape[1])[None] + call.shift, mask.distances()
    far = keys + call.q.shape[1] + abs(call.shift)
    start, stop = (place - int(min(most, far))).clip(min=0), (place - int(max(least, -far)) + 1).clip(max=keys)
    has_key, exact = start < stop, jnp.ones(place.shape, bool)
    if mask.query_segments is not None and mask.key_segments is not None:
        first, last, count = jax.vmap(_extent)(mask.query_segments, mask.key_segments)
        start, stop = jnp.maximum(start, first), jnp.minimum(stop, last + 1)
        real = (mask.query_segments != 0) & (count > 0)
        has_key, exact = real & (start < stop), ~real | (last + 1 - first == count)
    nearest = place.clip(0, keys - 1)
    start, stop = jnp.where(has_key, start, nearest), jnp.where(has_key, stop, nearest + 1)
    if _is_causal(call):  # The kernel is then told no stop.
        exact &= stop == place + 1
    return KeyRanges(start, stop, has_key, exact.all())


def _extent(of_query: Array, of_key: Array) -> tuple[Array, Array, Array]:
    """The first key of each query's segment, its last, and how many it has."""
    order = jnp.argsort(of_key, stable=True)
    low, high = (jnp.searchsorted(of_key[order], of_query, side, method="scan_unrolled") for side in ("left", "right"))
    return order[low.clip(max=len(order) - 1)], order[high - 1], high - low


def _is_causal(call: AttentionCall) -> bool:
    """Whether to set the kernel's causal flag. Its backward pass skips later blocks only with it, and with no stops."""
    return call.mask.causal and call.shift == 0 and call.q.shape[1] == call.k.shape[1]


def _kernel_suits(call: AttentionCall, ranges: KeyRanges) -> Bool[Array, ""]:
    def share_needed(call: AttentionCall) -> Array:
        return block_table(call, *tiled.tile_shape(call)[1:])[0].mean()

    visited = share_needed(dataclasses.replace(call, mask=Mask(causal=_is_causal(call))))
    return ranges.exact & (MOST_WASTE * share_needed(call) >= visited)


def _either(call: AttentionCall, ranges: KeyRanges, kernel: Callable[[], Any], loop: Callable[[], Any]) -> Any:
    if call.mask.query_segments is None and call.mask.window is None:
        return kernel()
    return jax.lax.cond(_kernel_suits(call, ranges), kernel, loop)


@contextlib.contextmanager
def _operation(call: AttentionCall, ranges: KeyRanges) -> Iterator[tuple[Any, dict[str, Any]]]:
    """tokamax's operation and its options. Block sizes follow from shapes alone: it neither tunes nor looks them up."""
    import tokamax
    from tokamax._src.ops.attention import base  # Its public function has no argument for key ranges.
    from tokamax._src.ops.attention.pallas_mosaic_gpu import PallasMosaicGpuFlashAttention as Kernel

    on_cpu, mask = target().platform == "cpu", call.mask
    operation = base.DotProductAttention(vjp=base.DotProductAttentionVjp()) if on_cpu else Kernel()
    bounded = mask.query_segments is not None or mask.window is not None
    start = ranges.start[:, None] if bounded else None
    stop = ranges.stop[:, None] if (bounded or mask.causal) and not _is_causal(call) else None
    options = {
        "mask": base.Mask(k_start=start, k_end=stop, is_causal=_is_causal(call)),
        "logits_scale": float(call.scale),
        "logits_soft_cap": call.softcap and float(call.softcap),
    }
    with (
        tokamax.config.ignore_autotuning_cache(True),
        tokamax.config.autotuning_cache_miss_fallback("heuristics"),
        jax.default_device(target_device()),  # It picks its kernel by the default device.
    ):
        yield operation, options


def _forward(call: AttentionCall) -> tuple[AttnOutput, SoftmaxStats]:
    ranges = key_ranges(call)

    def kernel() -> Any:
        with _operation(call, ranges) as (operation, options):
            out, (peak, total) = operation(call.q, call.k, call.v, return_residuals=True, **options)
        return jnp.where(ranges.has_key[..., None, None], out, 0), (peak, total)

    def loop() -> Any:
        out, log_sum = tiled.forward(call)
        return out, (log_sum, jnp.ones_like(log_sum))

    return _either(call, ranges, kernel, loop)


def _backward(
    call: AttentionCall, out: AttnOutput, softmax: SoftmaxStats, d_out: AttnOutput
) -> tuple[Array, Array, Array]:
    ranges = key_ranges(call)

    def kernel() -> Any:
        seen = jnp.where(ranges.has_key[..., None, None], d_out, 0)
        with _operation(call, ranges) as (operation, options):
            options = operation.bind(call.q, call.k, call.v, **options).kwargs
            found = operation.vjp(softmax, out, seen, call.q, call.k, call.v, **options)
        return found["q"], found["k"], found["v"]

    def loop() -> Any:
        return tuple(x.astype(call.q.dtype) for x in tiled.backward(call, d_out, softmax[0], delta_of(out, d_out)))

    return _either(call, ranges, kernel, loop)


@jax.custom_vjp
def tokamax_attention(call: AttentionCall) -> AttnOutput:
    return _with_residuals(call)[0]


# tokamax's own rules for gradients and for `vmap` would run later, outside the settings of `_operation`.
def _with_residuals(call: AttentionCall) -> tuple[AttnOutput, Any]:
    out, softmax = checkpoint_name(trials_as_rows(_forward)(call), ATTENTION_RESULT)
    return out, (call, out, softmax)


def _gradients(kept: Any, d_out: AttnOutput) -> tuple[AttentionCall]:
    q, k, v = trials_as_rows(_backward)(*kept, d_out)
    return (jax.tree.map(lambda _: None, kept[0]).replace(q=q, k=k, v=v),)


tokamax_attention.defvjp(_with_residuals, _gradients)
BACKEND = Backend(tokamax_attention, objection, platform="gpu")
