"""Heads: from a body's last states to the states and the projection that give logits, or to an embedding."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxformer.kernels.cross_entropy import Readout
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.linear import Linear, weight
from jaxformer.layers.norms import Normalize
from jaxformer.layers.precast import precast
from jaxformer.layers.scores import Scores
from jaxformer.models.config import ModelConfig, Pooling

PARTS = {
    "vocabulary": ("readout", "readout_transform", "readout_norm", "readout_bias"),
    "sequence": ("pooler", "classifier"),
    "token": ("classifier",),
    "span": ("classifier",),
    "embedding": ("text_projection", "image_projection", "logit_scale", "logit_bias"),
}


class ModelOutput(NamedTuple):
    hidden: Float[Array, "batch *length width"]  # A pooled head's have no length.
    readout: Readout  # A dual encoder's takes a cosine to its logit. That of any other embedding means nothing.
    scores: Scores  # The model's own, such as its routers' losses. The step adds them to the objective's.

    def logits(self) -> Float[Array, "batch *length classes"]:
        return self.readout(self.hidden)


def is_head(path: str) -> bool:
    return any(path.partition("/")[0] in parts for parts in PARTS.values())


def outputs_of(config: ModelConfig) -> int:
    """A sequence head with no labels gives one score."""
    return 2 if config.head == "span" else len(config.labels) or 1


def apply(
    module: nn.Module, config: ModelConfig, hidden: Array, real: Array, table: Array, dropout: Dropout
) -> tuple[Array, Readout]:
    if config.head == "vocabulary":
        return _vocabulary(module, config, hidden, table)
    if config.head == "embedding":
        vector = pool(hidden, real, config.embedding_pooling)
        return unit(vector) if config.unit_embeddings else vector, Readout(table)
    if config.head == "sequence":
        hidden = pool(hidden, real, config.pooling or config.family.pooling).astype(hidden.dtype)
        if config.pooler != "none":
            hidden = Linear(config, config.width, config.width, ("width", None), biased=True, name="pooler")(hidden)
            hidden = jnp.tanh(hidden) if config.pooler == "tanh" else nn.relu(hidden)
    # As in transformers, whose decoders classify a sequence with no bias.
    biased = config.head != "sequence" or config.family.pooling != "last"
    last = Linear(config, config.width, outputs_of(config), ("width", None), "readout", None, biased, name="classifier")
    return dropout(hidden), Readout(last.rows(), bias=last.bias)


def _vocabulary(module: nn.Module, config: ModelConfig, hidden: Array, table: Array) -> tuple[Array, Readout]:
    bias = None
    if config.readout_transform:
        hidden = Linear(config, config.width, config.width, ("width", None), name="readout_transform")(hidden)
        hidden = Normalize(config, name="readout_norm")(config.activation(hidden))
        bias = weight(module, "readout_bias", (len(table),), ("vocab",))
    if config.scale_readout:
        hidden *= (config.base_width or config.width) ** -0.5
    if config.tie_embeddings and config.base_width:  # The table cannot start smaller, as a readout of its own does.
        hidden /= config.width_mult
    if not config.tie_embeddings:
        table = Linear(config, config.width, len(table), ("width", "vocab"), "readout", name="readout").rows()
    return hidden, Readout(precast(module, "readout_table", table, hidden.dtype), config.logit_softcap, bias)


def pool(
    hidden: Float[Array, "batch length width"], real: Bool[Array, "batch *texts length"], how: Pooling
) -> Float[Array, "batch *texts width"]:
    """One float32 vector for each text's real tokens. A text with none gives zeros."""
    if real.ndim == 3:
        return jax.vmap(lambda own: pool(hidden, own, how), 1, 1)(real)
    hidden, seen = hidden.astype(jnp.float32), jnp.cumsum(real, axis=1)
    if how == "max":
        return jnp.where(seen[:, -1:] > 0, hidden.max(1, where=real[..., None], initial=-1e30), 0)
    chosen = real if how == "mean" else real & (seen == (1 if how == "first" else seen[:, -1:]))
    return jnp.where(chosen[..., None], hidden, 0).sum(1) / jnp.maximum(chosen.sum(1, keepdims=True), 1)


def unit(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return x * jnp.maximum((x * x).sum(-1, keepdims=True), 1e-24) ** -0.5


def products(config: ModelConfig, length: int, predicted: int | None) -> float:
    """Multiplications for a row."""
    if config.head == "vocabulary":
        transform = config.readout_transform * length * config.width**2
        return transform + (length if predicted is None else predicted) * config.width * (config.vocab_size or 0)
    if config.head == "sequence":
        return config.width * (outputs_of(config) + config.width * (config.pooler != "none"))
    return (config.head != "embedding") * length * config.width * outputs_of(config)
