"""The whole model, as a function of a batch."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.core.errors import UserError
from jaxformer.core.registry import is_builtin
from jaxformer.layers.cache import DecodeCache
from jaxformer.layers.context import Context, States
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.layer import OptionModule
from jaxformer.layers.linear import weight
from jaxformer.layers.scores import Scores, collecting, pooled
from jaxformer.layers.soft_prompt import behind_prompt
from jaxformer.layers.stack import Stack
from jaxformer.models.config import ModelConfig
from jaxformer.models.family import EncoderInput
from jaxformer.models.heads import ModelOutput
from jaxformer.models.precision import resolved
from jaxformer.models.text_embedder import TextEmbedder

NO_DROPOUT = Dropout()
NOISE_KEY, HEAD_KEY, SOURCE_KEY, CALL_KEY = range(2**16 - 1, 2**16 + 3)  # Forks of the dropout that no layer has.


class Network(nn.Module):
    """head(body(embed(batch)))"""

    config: ModelConfig

    def __post_init__(self) -> None:
        self.config = resolved(self.config)
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        batch: Mapping[str, Any],
        *,
        dropout: Dropout = NO_DROPOUT,
        cache: DecodeCache | None = None,
        watch_logits: bool = False,
        watch_load: bool = False,
        body: Callable[[States, Context], tuple[States, Scores]] | None = None,
    ) -> ModelOutput:
        """`batch` has tokens under "inputs", or else "pixels". `Context.of` lists the other features that it knows.

        `body` runs in place of the family's, for an objective's own layers that share the embedder and the head.
        """
        config, family = self.config, self.config.family
        context = Context.of(batch, dropout=dropout, cache=cache, watch_logits=watch_logits, watch_load=watch_load)
        embedder = TextEmbedder(self, config, used="inputs" in context.features)
        with collecting(context.padding_mask) as reported:
            source = family.embed_source(self, embedder, context)
            x = family.embed(self, embedder, context)
            length = x.shape[1]
            has_prompt = config.prompt_tokens and not body
            x, of_body, source = self._with_prompt(x, context, source) if has_prompt else (x, context, source)
            hidden, scores = body(x, context) if body else family.body(self, x, of_body, source, dropout)
            hidden = hidden[:, -length:] if has_prompt else hidden
            of_head = dataclasses.replace(context, dropout=dropout.fork(HEAD_KEY))
            # The built-in heads' weights lie at the top of the tree, where checkpoints have them.
            holder = (
                OptionModule(config, name="head")
                if not is_builtin(type(config.output_head))
                else lambda f, *x: f(self, *x)
            )
            hidden, readout = holder(config.output_head, hidden, embedder.table, of_head)
        return ModelOutput(hidden, readout, pooled([*reported, scores]))

    @property
    def max_length(self) -> int:
        return self.config.max_positions or 0

    @nn.nowrap
    def stack(self, name: str, config: ModelConfig | None = None) -> Stack:
        """A stack of the config's layers, in the family's order."""
        config = config or self.config
        return Stack(config, self.max_length, tuple(config.family.layer_order(config)), name=name)

    @nn.nowrap
    def _with_prompt(
        self, x: States, context: Context, source: EncoderInput | None
    ) -> tuple[States, Context, EncoderInput | None]:
        """Puts the trained prompt before the tokens, or before the encoder's."""
        config = self.config
        if "inputs" not in context.features and config.family.takes_text_alone:  # It belongs to the texts' encoder.
            return x, context, source
        if context.segment_ids is not None and not config.family.shares_prompt(config):
            raise UserError("In this model a trained prompt serves one text of a row. Set data.packing=none.")
        std = config.deviation("embedding", config.width)
        prompt: Array = weight(self, "prompt", (config.prompt_tokens, config.width), (None, "width"), std=std)
        if config.scale_embeddings:
            prompt *= (config.base_width or config.width) ** 0.5
        if config.family.has_source and config.head == "vocabulary":
            return x, context, source and EncoderInput(*behind_prompt(prompt, *source))
        if context.positions.shape[1] != x.shape[1]:  # An image's patches.
            context = dataclasses.replace(context, positions=jnp.arange(x.shape[1])[None])
        return *behind_prompt(prompt, x, context), source


def random_params(config: ModelConfig, key: jax.Array) -> Any:
    """Boxed with their logical axes."""
    batches = jax.tree.map(jnp.asarray, config.family.dummy_inputs())
    return {name: part for batch in batches for name, part in Network(config).init(key, batch)["params"].items()}
