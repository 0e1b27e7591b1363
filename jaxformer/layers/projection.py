"""The variables of one `Linear`, and the matrix that they stand for."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformer.kernels.quantization import Quantized, dequantize

Matrix = Float[Array, "*experts inputs outputs"]
_BESIDE = "_lora/"


class Projection(NamedTuple):
    """kernel + lora_scale x lora_a @ lora_b. Under DoRA each output's column is then scaled to lora_magnitude."""

    kernel: Array | Quantized
    lora_a: Any = None
    lora_b: Any = None
    lora_scale: Any = None
    lora_magnitude: Any = None

    @classmethod
    def of(cls, variables: Mapping[str, Any], prefix: str = "") -> "Projection":
        """From a module's variables, or with a prefix such as "pooler/" from a model's by path."""
        kernel, *rest = (variables.get(prefix + name) for name in cls._fields)
        return cls(Quantized(*(variables[prefix + n] for n in Quantized._fields)) if kernel is None else kernel, *rest)

    def merged(self) -> Matrix:
        return self._summed() if self.lora_magnitude is None else self._summed() * self.gain()[..., None, :]

    def norms(self) -> Float[Array, "*experts outputs"]:
        return jnp.linalg.norm(self._summed(), axis=-2).clip(1e-12)

    def gain(self) -> Float[Array, "*experts outputs"]:
        """As in DoRA's paper, no gradient flows through the norms."""
        return self.lora_magnitude / jax.lax.stop_gradient(self).norms()

    def _summed(self) -> Matrix:
        kernel = dequantize(self.kernel) if isinstance(self.kernel, Quantized) else self.kernel
        if self.lora_a is None:
            return kernel
        return kernel + self.lora_scale * jnp.matmul(self.lora_a, self.lora_b, precision="highest")


def update_prefix(path: str, in_linear: bool) -> str:
    """Where a matrix's low-rank update is kept: in its `Linear`, or else beside it under a name of its own."""
    return path.removesuffix("kernel") if in_linear else path + _BESIDE


def updated_matrix(prefix: str, paths: Container[str]) -> str:
    """The inverse of `update_prefix`."""
    bare = prefix.removesuffix(_BESIDE)
    return bare if bare in paths else prefix + "kernel"


def merge_bare_updates(values: Mapping[str, Any]) -> dict[str, Any]:
    """Only a `Linear` applies an update itself. Any other matrix gets its update added before the model reads it."""
    merged = dict(values)
    for path in values:
        if (prefix := path + _BESIDE) + "lora_a" in values:
            merged[path] = Projection(
                values[path], *(merged.pop(prefix + n, None) for n in Projection._fields[1:])
            ).merged()
    return merged
