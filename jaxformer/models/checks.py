"""What checks of a model share, and the one check that has to come before any program is traced."""

import dataclasses
import logging
from functools import lru_cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxformer.core.registry import is_builtin
from jaxformer.layers.options import Position
from jaxformer.layers.positions import Positions
from jaxformer.models.config import ModelConfig
from jaxformer.models.weights import Tree, count

logger = logging.getLogger(__name__)

TOLERANCE = 2e-4  # Between two ways to one result in float32, as a share of its largest value.
NEARLY_ZERO = 1e-4
MAX_BIAS_LENGTH = 1024
SMALL_MODEL = 2**19  # Weights.


def noise(shape: tuple[int, ...], seed: Array | int) -> Float[Array, "..."]:
    """Uniform between -1 and 1, by a hash of each index. For every weight, `jax.random` compiles slowly."""
    bits = jnp.full(shape, seed, jnp.uint32)
    for axis in range(len(shape)):
        bits = bits * jnp.uint32(0x9E3779B1) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return (bits >> 8).astype(jnp.float32) / 2**23 - 1


def perturbed(params: Tree, strength: Array | float = 1.0, dither: Array | None = None) -> Tree:
    """Weights near these, of which none is zero, since a gate that starts closed hides whatever is behind it.

    A `strength` of 0 leaves them as they are, and -1 moves them the other way. Each `dither` but 0 changes them by
    another thousandth, which is enough for every result to be rounded differently.
    """

    def moved(index: int, weight: Array) -> Array:
        if not jnp.issubdtype(weight.dtype, jnp.floating):
            return weight
        shift, size = strength * noise(weight.shape, index), weight.shape[-2] ** -0.5 if weight.ndim > 1 else 0.5
        result = weight + shift * jnp.where(abs(weight) < NEARLY_ZERO, size, weight / 4)
        if dither is not None:
            result *= 1 + 2e-3 * (dither > 0) * noise(weight.shape, index + 7919 * dither)
        return result.astype(weight.dtype)

    leaves, layout = jax.tree.flatten(params)
    return jax.tree.unflatten(layout, [moved(index, weight) for index, weight in enumerate(leaves, 1)])


def quick_to_compile(mesh: Mesh, params: Tree) -> dict[str, Any]:
    """Compiler options for a check. On a CPU, optimising a small model takes longer than its few passes do."""
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    return {"xla_backend_optimization_level": int(count(params) > SMALL_MODEL)} if on_cpu else {}


def relative_error(result: Array, expected: Array, where: Array | bool = True) -> Float[Array, ""]:
    largest = abs(expected).max(where=where, initial=1e-30)
    return jnp.nan_to_num(abs(result - expected), nan=jnp.inf).max(where=where, initial=0) / largest


def with_verified_bias(config: ModelConfig) -> ModelConfig:
    """The config with the shortcut "distance_bias", if each custom position bias depends on the distance alone."""
    tower = config.family.tower(config) or config
    layers = [
        layer
        for layer in dict.fromkeys((*config.layers, *tower.layers))
        if not is_builtin(scheme := type(layer.position)) and scheme.bias is not Position.bias
    ]
    if layers and all(map(_depends_on_distance_alone, layers)):
        return dataclasses.replace(config, verified=config.verified | {"distance_bias"})
    return config


@lru_cache(64)
def _depends_on_distance_alone(layer: ModelConfig) -> bool:
    max_length = layer.max_positions or MAX_BIAS_LENGTH
    length = min(max_length, MAX_BIAS_LENGTH)

    def error(causal: bool) -> Array:
        scheme, distances = Positions(layer, max_length, causal), jnp.arange(length)[:, None] - jnp.arange(length)
        variables = perturbed(nn.unbox(scheme.init(jax.random.key(0), "bias", distances)))
        matrix, row = (scheme.apply(variables, "bias", x) for x in (distances, jnp.arange(1 - length, length)[None]))
        if matrix is None:
            return jnp.zeros(())
        # Not relative to the largest value, which may be an infinite one that masks a key.
        return 1.0 - jnp.isclose(jnp.asarray(row)[:, 0, distances + length - 1], jnp.asarray(matrix), 1e-4, 1e-6).all()

    try:
        if not jax.jit(lambda: error(True) + error(False))():
            return True
        reason = "its bias depends on more than the distance"
    except Exception as failure:  # The user's code may assume a square.
        reason = f"its bias fails on one row of distances ({type(failure).__name__})"
    logger.warning(
        "model.position=%s makes a whole matrix of biases, in memory that is quadratic in the length: %s.",
        layer.position.option_name,
        reason,
    )
    return False
