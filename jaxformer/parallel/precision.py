"""What "auto" precision means on a kind of device, and where half-precision work is exempt from exact matmuls."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxformer.parallel.config import FLOAT32, Precision
from jaxformer.parallel.target import Target, matmuls_at, target

AMPERE = 8.0  # Older NVIDIA GPUs only emulate bfloat16.


def precision_on(device: Target) -> Precision:
    has_bfloat16 = device.platform in ("gpu", "tpu") and not 0 < device.capability < AMPERE
    return FLOAT32._replace(dtype="bfloat16") if has_bfloat16 else FLOAT32


def precision_for(dtype: DTypeLike) -> str | None:
    """The precision of a large matmul. The configured precision is for float32, and must not slow any other dtype."""
    return None if jnp.dtype(dtype) == jnp.float32 else "default"


def computing_in(dtype: DTypeLike, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with the device's fastest matmuls, forward and backward, unless `dtype` is float32.

    A bfloat16 product that sums into float32 has a float32 operand in its gradient, which would cost a true float32
    matmul. And a TPU kernel can multiply bfloat16 at no other precision.
    """
    if jnp.dtype(dtype) == jnp.float32 or target().platform == "cpu":
        return function

    def fast(run: Callable[..., Any], *arguments: Any) -> Any:
        with matmuls_at("default"):
            return run(*arguments)

    # A kernel's own gradient rule is traced later, so a context around the call alone would miss it.
    wrapped = jax.custom_vjp(lambda *arguments: fast(function, *arguments))
    wrapped.defvjp(lambda *arguments: fast(jax.vjp, function, *arguments), fast)
    return wrapped
