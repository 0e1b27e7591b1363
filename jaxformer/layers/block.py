"""The one Transformer block."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformer.kernels.call import Bias
from jaxformer.layers.attention import Attention
from jaxformer.layers.context import Context
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.experts import MixtureOfExperts
from jaxformer.layers.feed_forward import Bottleneck, FeedForward
from jaxformer.layers.norms import Normalize
from jaxformer.layers.scores import Scores, pooled
from jaxformer.models.config import ModelConfig
from jaxformer.parallel.mesh import constrain


class Block(nn.Module):
    """Self-attention, cross-attention if the context has a memory, then a feed-forward, each a residual branch."""

    config: ModelConfig

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch length width"],
        context: Context,
        bias: Bias | None,
        dropout: Dropout,
    ) -> tuple[Float[Array, "batch length width"], Scores]:
        config = self.config
        scores: list[Scores] = []

        def residual(x: Array, name: str, branch: Callable[[Array], tuple[Array, Scores]], drop: Dropout) -> Array:
            norm = Normalize(config, name=f"{name}_norm")
            y, seen = branch(norm(x) if config.norm_placement == "pre" else x)
            scores.append(seen)
            if config.adapter_size:
                y = Bottleneck(config, name=f"{name}_adapter")(y)
            x = constrain(x + drop(y), "batch", "length", "features")
            return x if config.norm_placement == "pre" else norm(x)

        attend = Attention(config, name="attention")
        x = residual(x, "attention", lambda h: attend(h, context, bias, dropout.fork(0)), dropout.fork(1))
        if context.memory is not None:
            consult = Attention(config, cross=True, name="cross_attention")
            x = residual(x, "cross_attention", lambda h: consult(h, context, None, dropout.fork(2)), dropout.fork(3))

        def feed_forward(h: Array) -> tuple[Array, Scores]:
            if config.num_experts > 1:
                return MixtureOfExperts(config, name="feed_forward")(h, context)
            network = FeedForward(config, config.mlp_size, name="feed_forward")
            if context.output_positions is None:
                return network(h), Scores()
            places = jnp.arange(len(h))[:, None], context.output_positions
            return jnp.zeros_like(h).at[places].set(network(h[places])), Scores()

        x = residual(x, "feed_forward", feed_forward, dropout.fork(4))
        return x, pooled(scores)
