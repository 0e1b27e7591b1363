"""Keys and values rebuilt from one small vector for each token."""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.config.fields import setting
from jaxformer.config.model import ModelConfig
from jaxformer.errors import UserError
from jaxformer.layers.attention import AttentionKind, Heads, Projections, to_heads
from jaxformer.layers.linear import Linear
from jaxformer.layers.norms import Normalize
from jaxformer.registry import register


@register("attention", "latent")
@dataclass(frozen=True)
class Latent(AttentionKind):
    """Keys and values compressed to a latent, beside a small key that all heads share, as in DeepSeek-V2."""

    rank: int | None = setting(None, "Size of the latent. None: a quarter of the width.", minimum=1)
    shared_dim: int | None = setting(
        None, "Features of each head that the shared key gives. Only they are rotated. None: half.", minimum=1
    )

    def _sizes(self, config: ModelConfig) -> tuple[int, int]:
        return self.rank or max(config.width // 4, 1), self.shared_dim or config.head_size // 2

    def check_model(self, config: ModelConfig) -> None:
        shared = self._sizes(config)[1]
        if not 0 < shared < config.head_size:
            raise UserError(f"model.latent.shared_dim={shared} must leave part of a head of size {config.head_size}.")
        try:
            config.position.check_model(dataclasses.replace(config, head_dim=shared))
        except UserError:
            raise UserError(f"model.latent.shared_dim={shared} cannot be rotated in pairs. Make it even.") from None

    def projections(self, config: ModelConfig, source_width: int) -> Projections:
        rank, shared = self._sizes(config)
        compress = Linear(config, source_width, rank, ("width", None), name="latent")
        norm = Normalize(config, name="latent_norm")
        shared_key = Linear(config, source_width, shared, ("width", None), name="shared_key")
        key = to_heads(config, "key", rank, config.kv_heads, config.head_size - shared)
        value = to_heads(config, "value", rank, config.kv_heads)

        def keys_values(source: Array) -> tuple[Heads, Heads]:
            latent = norm(compress(source))
            common = jnp.repeat(shared_key(source)[:, :, None], config.kv_heads, axis=2)
            return jnp.concatenate([common, key(latent)], axis=-1), value(latent)

        return to_heads(config, "query", config.width, config.num_heads), keys_values

    def rotate(self, config: ModelConfig, x: Heads, positions: Array) -> Heads:
        # The rest stays a linear function of the latent alone, whatever the position.
        shared, rest = jnp.split(x, [self._sizes(config)[1]], axis=-1)
        return jnp.concatenate([config.position.rotate(shared, positions), rest], axis=-1)

    def products(self, config: ModelConfig, length: int, causal: bool = True) -> float:
        rank, shared = self._sizes(config)
        weights = config.width * (2 * config.num_heads * config.head_size + rank + shared)
        weights += rank * config.kv_heads * (2 * config.head_size - shared)
        return weights + self.mixing_products(config, length, causal)
