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


@register("norm", "rmsnorm")
class RmsNorm(Norm):
    """scale x / rms(x)."""

    def __call__(self, module: Normalize, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        inverse_rms = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + module.config.norm_eps)
        return x * inverse_rms * weight(module, "scale", x.shape[-1:], mean=1.0)


@register("norm", "layernorm")
class LayerNorm(RmsNorm):
    """scale (x - mean(x)) / std(x), plus a bias if the model has biases."""

    def __call__(self, module: Normalize, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        y = super().__call__(module, x - x.mean(axis=-1, keepdims=True))
        return y + weight(module, "bias", x.shape[-1:]) if module.config.bias else y
