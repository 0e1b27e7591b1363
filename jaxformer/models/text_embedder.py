"""From token ids to the vectors that a body reads."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxformer.layers.context import Context, States
from jaxformer.layers.linear import weight
from jaxformer.models.config import ModelConfig
from jaxformer.models.ngrams import Ngrams
from jaxformer.parallel.mesh import constrain


class TextEmbedder:
    """table[ids] + n-grams + token types. Its weights belong to `module`, and it has none unless it is `used`."""

    def __init__(self, module: nn.Module, config: ModelConfig, used: bool) -> None:
        self._config, self.table = config, jnp.zeros((0, config.width))
        if not used:
            return
        assert config.vocab_size, "the vocabulary is known once the tokenizer is"
        std, types = config.deviation("embedding", config.width), config.token_types
        table = weight(module, "embedding", (config.vocab_size, config.width), ("vocab", "width"), std=std)
        self.table = constrain(table, "vocab", "width")  # Or FSDP would send every device all of its gradient.
        self._types = weight(module, "token_types", (types, config.width), std=std) if types else None
        self._ngrams = Ngrams(config, name="ngrams") if config.ngram_length > 1 else None

    def __call__(self, ids: Int[Array, "batch length"], context: Context, types: Array | None = None) -> States:
        config = self._config
        # Plain indexing would quietly give an id beyond the table its last row.
        x = jnp.take(constrain(self.table, "vocab", None), ids, axis=0, mode="fill", fill_value=jnp.nan)
        x = constrain(x + self._ngrams(ids, context) if self._ngrams else x, "batch", "length", "features")
        if config.scale_embeddings:
            x *= (config.base_width or config.width) ** 0.5
        if self._types is None:
            return x
        return x + self._types[0 if types is None else types.clip(max=config.token_types - 1)]
