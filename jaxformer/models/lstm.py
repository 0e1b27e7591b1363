"""The recurrent baseline that Transformers replaced."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.layers.cache import with_state
from jaxformer.layers.context import Context, States
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.linear import Linear, weight
from jaxformer.layers.mlp import Bottleneck
from jaxformer.layers.precast import precast
from jaxformer.layers.recurrence import scan_tokens
from jaxformer.layers.scores import Scores
from jaxformer.models.config import ModelConfig
from jaxformer.models.family import EncoderInput, Family
from jaxformer.models.network import Network
from jaxformer.parallel.mesh import constrain

# Off by default, so whoever sets one expects it to do something.
_OF_BLOCKS = (
    *("block", "mlp", "num_experts", "embedding_norm", "parallel_residual", "layer_scale", "no_position_every"),
    *("attention", "window", "qk_norm", "qkv_bias", "attention_scale", "attention_dropout", "attention_softcap"),
    *("attention_gate", "attention_sinks", "attention_norm", "value_residuals"),
)


class Cell(nn.Module):
    """c = f c + i tanh(g) and h = o tanh(c), where the gates i, f, g, o are linear in x and the previous h."""

    is_layer = True
    config: ModelConfig

    @nn.compact
    def __call__(self, x: States, context: Context) -> States:
        width = self.config.width
        driven = Linear(self.config, width, 4 * width, ("width", None), biased=True, name="input")(x)
        recurrent = Linear(self.config, width, 4 * width, ("width", None), biased=False, name="recurrent").matrix()
        recurrent = precast(self, "recurrent_matrix", recurrent, x.dtype)
        recurrent = constrain(recurrent.astype(x.dtype), None, None)  # Gathered once, not for each token.
        # All that a prefix of any length could leave here is a state, so that is what is trained.
        first = (
            weight(self, "prefix_state", (2, width), (None, None), role="embedding")
            if self.config.prefix_tokens
            else jnp.zeros((2, width))
        )
        empty = jnp.tile(first[0], (len(x), 1)).astype(x.dtype), jnp.tile(first[1], (len(x), 1))

        def step(state: tuple[Array, Array], token: Array) -> tuple[tuple[Array, Array], Array]:
            h, c = state
            i, f, g, o = jnp.split((token + h @ recurrent).astype(jnp.float32), 4, axis=-1)
            c = nn.sigmoid(f + 1) * c + nn.sigmoid(i) * jnp.tanh(g)  # The 1 makes it start out remembering.
            h = (nn.sigmoid(o) * jnp.tanh(c)).astype(x.dtype)
            return (h, c), h

        out = with_state(self, context, lambda state: scan_tokens(step, state, driven, context), empty)
        return Bottleneck(self.config, name="cell_adapter")(out) if self.config.adapter_size else out


class Cells(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: States, context: Context, dropout: Dropout) -> States:
        x = dropout.fork(self.config.num_layers)(x).astype(self.config.dtype)
        for index in range(self.config.num_layers):
            x = dropout.fork(index)(Cell(self.config, name=f"layer_{index}")(x, context))
        return x


@register("model", "lstm")
class Lstm(Family):
    """Stacked LSTM layers of model.width. It has no heads, positions, norms or feed-forwards."""

    splits_rows = False

    def body(
        self, module: Network, x: States, context: Context, source: EncoderInput | None, dropout: Dropout
    ) -> tuple[States, Scores]:
        return Cells(module.config, name="lstm")(x, context, dropout), Scores()

    def check_model(self, config: ModelConfig) -> None:
        super().check_model(config)
        plain = ModelConfig()
        changed = [name for name in _OF_BLOCKS if getattr(config, name) != getattr(plain, name)]
        if changed or config.layer_changes:
            name = changed[0] if changed else "layer_overrides"
            raise UserError(f"model.{name} is an option of the Transformer's block, which an lstm does not have.")
