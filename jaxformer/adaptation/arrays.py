"""A model's arrays by path, before they have values: their shapes, their quantised forms and their depth."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxformer.kernels.config import Quantization
from jaxformer.kernels.quantization import Quantized, quantize
from jaxformer.models import heads
from jaxformer.models.config import ModelConfig
from jaxformer.models.network import abstract_params
from jaxformer.models.weights import by_path, matches
from jaxformer.parallel.mesh import weight_sharding

Values = dict[str, Any]  # Arrays by path.


class Declared(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    dtype: Any = jnp.float32

    def on(self, mesh: Mesh) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=weight_sharding(mesh, self.shape, self.axes))


def declared_by(model: ModelConfig) -> dict[str, Declared]:
    """The weights of the architecture itself, in float32."""
    boxed = abstract_params(model)
    axes = by_path(nn.get_partition_spec(boxed))
    return {
        path: Declared(x.shape, (*axes[path], *[None] * x.ndim)[: x.ndim])
        for path, x in by_path(nn.unbox(boxed)).items()
    }


def is_block_matrix(path: str) -> bool:
    """Those that are quantised, and that LoRA updates by default. A router is small, and a flip of it costs much."""
    return path.endswith("/kernel") and matches(path, ["layer_*"]) and not matches(path, ["router", "*_adapter"])


def stored_paths(path: str, kind: Quantization) -> list[str]:
    quantized = kind != "none" and is_block_matrix(path)
    return [path.removesuffix("kernel") + name for name in Quantized._fields] if quantized else [path]


@lru_cache(256)
def quantized_shapes(shape: tuple[int, ...], kind: Quantization) -> Quantized:
    return jax.eval_shape(partial(quantize, kind=kind), jax.ShapeDtypeStruct(shape, jnp.float32))


def as_stored(weights: Mapping[str, Declared], kind: Quantization) -> dict[str, Declared]:
    stored: dict[str, Declared] = {}
    for path, own in weights.items():
        names = stored_paths(path, kind)
        parts: Any = [own] if names == [path] else quantized_shapes(own.shape, kind)
        stored |= {name: Declared(x.shape, own.axes, x.dtype) for name, x in zip(names, parts, strict=True)}
    return stored


def levels(paths: Collection[str]) -> dict[str, int]:
    """0 for the embeddings, n for the nth block, and one more than the last for the head. An encoder comes first."""
    places = {path: re.match(r"(\w+)/layer_(\d+)/", path) for path in paths}
    blocks = sorted(
        {(found[1] not in ("encoder", "vision"), found[1], int(found[2])) for found in places.values() if found}
    )

    def level(path: str) -> int:
        stack, found = path.partition("/")[0], places[path]
        own = [number for number, block in enumerate(blocks, 1) if block[1] == stack.replace("projector", "vision")]
        if heads.is_head(path) or not own:
            return (len(blocks) + 1) * heads.is_head(path)
        return own[int(found[2])] if found else own[-1] if matches(path, ["final_norm", "projector"]) else own[0] - 1

    return {path: level(path) for path in paths}
