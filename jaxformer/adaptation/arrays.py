"""How a model's weights lie in memory and in a checkpoint: whole, or quantised into codes and scales."""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxformer.kernels.config import Quantization
from jaxformer.kernels.quantization import Quantized, quantize
from jaxformer.models.params import ParamInfo

Values = dict[str, Any]  # Arrays by path.


class Quantizable(jax.ShapeDtypeStruct):
    """Marks, among the arrays that a reader is asked for, those that model.quantization applies to."""


def quantized_paths(path: str) -> list[str]:
    """The paths of the codes and scales that stand for a `Linear`'s kernel."""
    return [path.removesuffix("kernel") + name for name in Quantized._fields]


@lru_cache(256)
def quantized_shapes(shape: tuple[int, ...], kind: Quantization) -> Quantized:
    return jax.eval_shape(partial(quantize, kind=kind), jax.ShapeDtypeStruct(shape, jnp.float32))


def as_stored(infos: Mapping[str, ParamInfo], kind: Quantization) -> dict[str, ParamInfo]:
    stored: dict[str, ParamInfo] = {}
    for path, info in infos.items():
        if kind == "none" or not info.is_quantizable:
            stored[path] = info
            continue
        for name, x in zip(quantized_paths(path), quantized_shapes(info.shape, kind), strict=True):
            stored[name] = dataclasses.replace(info, shape=x.shape, dtype=x.dtype)
    return stored
