"""The MLPs that `model.mlp` chooses from, and the small one that adapts a branch."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformer.core.registry import register
from jaxformer.layers.config import StackConfig
from jaxformer.layers.context import Context, States
from jaxformer.layers.experts import mixture_of_experts
from jaxformer.layers.feed_forward import feed_forward
from jaxformer.layers.linear import Linear
from jaxformer.layers.options import Mlp


@register("mlp", "standard")
class StandardMlp(Mlp):
    """A feed-forward network with model.activation, or a mixture of model.num_experts of them."""

    def __call__(self, module: Any, x: States, context: Context) -> States:
        config = module.config
        if config.num_experts > 1:
            return mixture_of_experts(config, x, context)
        if context.output_positions is None:
            return feed_forward(config, x, config.mlp_size)
        places = jnp.arange(len(x))[:, None], context.output_positions
        return jnp.zeros_like(x).at[places].set(feed_forward(config, x[places], config.mlp_size))


@register("mlp", "none")
class NoMlp(Mlp):
    """The layer has no MLP."""

    def __call__(self, module: Any, x: States, context: Context) -> States:
        return jnp.zeros_like(x)


class Bottleneck(nn.Module):
    """x + widen(gelu(narrow(x))), Houlsby's adapter. It starts as the identity."""

    is_adapter = True
    config: StackConfig

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        width, size, linear = self.config.width, self.config.adapter_size, partial(Linear, self.config, biased=True)
        narrow = nn.gelu(linear(width, size, ("width", None), std=width**-0.5, name="narrow")(x))
        return x + linear(size, width, (None, "width"), std=0.0, name="widen")(narrow)
