"""The position-wise feed-forward network, and the small one that adapts a branch."""

from functools import partial

import flax.linen as nn
from jaxtyping import Array, Float

from jaxformer.layers.linear import Linear
from jaxformer.models.config import ModelConfig
from jaxformer.parallel.mesh import constrain


class FeedForward(nn.Module):
    """down(activation(up(x))), or down(activation(gate(x)) * up(x)) if the activation is gated."""

    config: ModelConfig
    hidden: int
    experts: int | None = None  # So many networks side by side. The input's first axis says which one a token is for.

    @nn.compact
    def __call__(self, x: Float[Array, "... length width"]) -> Float[Array, "... length width"]:
        config, linear = self.config, partial(Linear, self.config, experts=self.experts)

        def widen(name: str) -> Array:
            wide = linear(config.width, self.hidden, ("width", "hidden"), name=name)(x)
            return constrain(wide, *["experts"] * bool(self.experts), "batch", "length", "hidden")

        up = widen("up")
        hidden = config.activation(widen("gate")) * up if config.activation.gated else config.activation(up)
        return linear(self.hidden, config.width, ("hidden", "width"), "output", name="down")(hidden)


class Bottleneck(nn.Module):
    """x + widen(gelu(narrow(x))), Houlsby's adapter. It starts as the identity."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        width, size, linear = self.config.width, self.config.adapter_size, partial(Linear, self.config, biased=True)
        narrow = nn.gelu(linear(width, size, ("width", None), std=width**-0.5, name="narrow")(x))
        return x + linear(size, width, (None, "width"), std=0.0, name="widen")(narrow)
