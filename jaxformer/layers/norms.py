"""Normalisation over the last axis, computed in float32 whatever the input's type."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformer.core.registry import register
from jaxformer.layers.config import StackConfig
from jaxformer.layers.linear import weight
from jaxformer.layers.options import Norm


class Normalize(nn.Module):
    """The norm that the config chooses."""

    config: StackConfig

    @nn.compact
    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return self.config.norm(self, x.astype(jnp.float32)).astype(x.dtype)


@register("norm", "none")
class NoNorm(Norm):
    """No normalisation."""

    def __call__(self, module: Normalize, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return x


def unit_rms(x: Float[Array, "... size"], eps: float) -> Float[Array, "... size"]:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


@register("norm", "rmsnorm")
class RmsNorm(Norm):
    """scale x / rms(x)."""

    def __call__(self, module: Normalize, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return unit_rms(x, module.config.norm_eps) * self.scale(module, x.shape[-1])

    def scale(self, module: Normalize, size: int) -> Float[Array, "size"]:
        return weight(module, self.weight_name, (size,), mean=1.0)


@register("norm", "zero_centered_rmsnorm")
class ZeroCenteredRmsNorm(RmsNorm):
    """(1 + w) x / rms(x), where w starts at zero, as in Gemma."""

    # Adding the 1 on import would round w. Under a name of its own, no other norm can take w for its scale.
    weight_name = "scale_minus_one"

    def scale(self, module: Normalize, size: int) -> Float[Array, "size"]:
        return 1 + weight(module, self.weight_name, (size,))


@register("norm", "layernorm")
class LayerNorm(RmsNorm):
    """scale (x - mean(x)) / std(x), plus a bias if the model has biases."""

    def __call__(self, module: Normalize, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        y = super().__call__(module, x - x.mean(axis=-1, keepdims=True))
        return y + weight(module, "bias", x.shape[-1:]) if module.config.bias else y
