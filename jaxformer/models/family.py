"""A model is an embedding, a body and a head. A family is the body."""

import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxformer.core.errors import UserError
from jaxformer.core.registry import Option
from jaxformer.kernels.cross_entropy import Readout
from jaxformer.layers.context import Context
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.linear import weight
from jaxformer.layers.ngrams import Ngrams
from jaxformer.layers.scores import Scores, pooled
from jaxformer.layers.soft_prompt import behind_prompt
from jaxformer.models import heads
from jaxformer.models.config import ModelConfig, Pooling
from jaxformer.models.precision import resolved
from jaxformer.parallel.mesh import constrain
from jaxformer.tokenization.tokenizer import IMAGE

NO_DROPOUT = Dropout()
NOISE_KEY, HEAD_KEY, SOURCE_KEY, CALL_KEY = range(2**16 - 1, 2**16 + 3)  # Forks of the dropout that no layer has.

States = Float[Array, "batch length width"]
Source = tuple[States, Context]  # Embedded tokens for an encoder to read.
Watch = dict[str, Any]  # The fields of a Context that ask for diagnostics.


class Lengths(NamedTuple):
    """The tokens of one row, padding included."""

    inputs: int
    source: int = 0  # Of a separate encoder.
    predicted: int | None = None  # Places where the vocabulary is scored. None: all inputs.
    passes: int = 1  # Texts of a record that go through the model one by one.
    images: int = 0  # Or tiles, which an image encoder reads one by one.

    @property
    def longest(self) -> int:
        return max(self.inputs, self.source)

    @property
    def tokens(self) -> int:
        return self.passes * (self.inputs + self.source)


class Family(Option):
    causal: ClassVar[bool] = True  # It can predict the next token.
    has_source: ClassVar[bool] = False  # A separate encoder reads the source.
    has_prefix: ClassVar[bool] = False  # The source shares the row, and its tokens all see each other.
    pooling: ClassVar[Pooling] = "last"
    splits_rows: ClassVar[bool] = True  # Devices can work on parts of one row at once.
    modality: ClassVar[Literal["image", "audio"] | None] = None
    takes_text_alone: ClassVar[bool] = True

    def body(
        self, module: "Network", x: States, context: Context, source: Source | None, dropout: Dropout
    ) -> tuple[States, Scores]:
        """From embeddings to last states. Modules made here belong to `module`."""
        raise NotImplementedError

    def head(
        self, module: "Network", hidden: States, real: Array, table: Array, dropout: Dropout
    ) -> tuple[Array, Readout]:
        return heads.apply(module, module.config, hidden, real, table, dropout)

    def look(self, module: "Network", pixels: Array, dropout: Dropout, watch: Watch) -> heads.ModelOutput:
        """The whole model, on images with no text."""
        raise UserError(f"model.family={self.option_name} needs tokens.")

    def show(self, module: "Network", pixels: Array, dropout: Dropout, watch: Watch) -> tuple[States, Scores]:
        """The embeddings that stand for each row's image among its tokens."""
        raise UserError(f"model.family={self.option_name} takes no image within a text.")

    def hear(self, module: "Network", frames: Array) -> States:
        """The embeddings that an encoder reads of a clip."""
        raise UserError(f"model.family={self.option_name} takes no audio.")

    def tower(self, config: ModelConfig) -> ModelConfig | None:
        """The config as its image encoder sees it."""
        return None

    def dummy_inputs(self) -> list[dict[str, Any]]:
        """The arguments of some calls that together use every weight."""
        tokens = jnp.zeros((1, 1), jnp.int32)
        return [{"tokens": tokens} | ({"source": tokens} if self.has_source else {})]

    def lengths(self, text: int) -> Lengths:
        """Of a whole row with so many tokens of text."""
        return Lengths(text, text * self.has_source)

    def explicit(self, config: ModelConfig) -> Self:
        """With each setting that depends on others worked out."""
        return self

    def with_own_table(self, table: Array) -> tuple[Self, Array]:
        """The same model with the positions of its patches or frames stored as it uses them."""
        raise NotImplementedError

    def products(self, config: ModelConfig, lengths: Lengths) -> dict[str, float]:
        """The body's multiplications for a row, by the path of the part that does them."""
        raise NotImplementedError

    def check_model(self, config: ModelConfig) -> None:
        """Raises UserError if the other fields do not suit this family."""
        if config.encoder_layers and not self.has_source:
            raise UserError("model.encoder_layers is for model.family=encoder_decoder. Set model.num_layers.")
        field = {"sequence": "pooling", "embedding": "embedding_pooling"}.get(config.head)
        if field and getattr(config, field) == "first" and self.causal and not (self.has_source or self.has_prefix):
            raise UserError(f"A {self.option_name}'s first state has seen one token. Set model.{field}=last or mean.")

    def shares_prompt(self, config: ModelConfig) -> bool:
        """Whether one trained prompt can stand before all the documents of a packed row."""
        return False

    def flops_by_part(self, config: ModelConfig, lengths: Lengths) -> dict[str, float]:
        """Matmul FLOPs of a row's forward and backward pass. Masked and rematerialised work does not count."""
        parts = self.products(config, lengths) | {"head": heads.products(config, lengths.inputs, lengths.predicted)}
        # A multiply and an add, once forward and twice backward.
        return {part: 6.0 * lengths.passes * products for part, products in parts.items()}

    def flops(self, config: ModelConfig, lengths: Lengths) -> float:
        return sum(self.flops_by_part(config, lengths).values())


class Network(nn.Module):
    """head(body(embed(tokens)))"""

    config: ModelConfig

    def __post_init__(self) -> None:
        self.config = resolved(self.config)
        super().__post_init__()

    @property
    def max_length(self) -> int:
        return self.config.max_positions or 0

    @nn.nowrap
    def trained_prompt(self) -> Array:
        config = self.config
        std = config.deviation("embedding", config.width)
        prompt = weight(self, "prompt", (config.prompt_tokens, config.width), (None, "width"), std=std)
        return prompt * (config.base_width or config.width) ** 0.5 if config.scale_embeddings else prompt

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "batch length"] | None,
        segment_ids: Int[Array, "batch length"] | None = None,
        positions: Int[Array, "batch length"] | None = None,
        padding_mask: Bool[Array, "batch length"] | None = None,
        *,
        types: Int[Array, "batch length"] | None = None,
        prefix: Bool[Array, "batch length"] | None = None,
        source: Int[Array, "batch source"] | None = None,
        source_padding_mask: Bool[Array, "batch source"] | None = None,
        output_positions: Int[Array, "batch places"] | None = None,
        texts: Int[Array, "batch texts"] | None = None,
        pixels: Shaped[Array, "batch *tiles height width 3"] | None = None,
        frames: Float[Array, "batch frames bins"] | None = None,
        dropout: Dropout = NO_DROPOUT,
        watch_logits: bool = False,
        watch_load: bool = False,
        max_cache_len: int = 0,
        stepping: bool = False,
    ) -> heads.ModelOutput:
        """Only the `output_positions` get their true output. A pooled head gives one for each segment in `texts`."""
        config, family = self.config, self.config.family
        watch: Watch = {"watch_logits": watch_logits, "watch_load": watch_load}
        if tokens is None:
            assert pixels is not None, "a model reads tokens or pixels"
            return family.look(self, pixels, dropout, watch)
        assert config.vocab_size, "the vocabulary is known once the tokenizer is"
        std = config.deviation("embedding", config.width)
        table = weight(self, "embedding", (config.vocab_size, config.width), ("vocab", "width"), std=std)
        table = constrain(table, "vocab", "width")  # Or FSDP would send every device all of its gradient.
        kinds = weight(self, "token_types", (config.token_types, config.width), std=std) if config.token_types else None
        ngrams = Ngrams(config, name="ngrams") if config.ngram_length > 1 else None

        def embed(ids: Array, context: Context, types: Array | None = None) -> States:
            # Plain indexing would quietly give an id beyond the table its last row.
            x = jnp.take(constrain(table, "vocab", None), ids, axis=0, mode="fill", fill_value=jnp.nan)
            x = constrain(x + ngrams(ids, context) if ngrams else x, "batch", "length", "features")
            if config.scale_embeddings:
                x *= (config.base_width or config.width) ** 0.5
            return x if kinds is None else x + kinds[0 if types is None else types.clip(max=len(kinds) - 1)]

        def in_order(ids: Array) -> Array:
            return jnp.arange(ids.shape[1])[None]

        if padding_mask is None and segment_ids is not None:
            padding_mask = segment_ids != 0
        positions = in_order(tokens) if positions is None else positions
        context = Context(
            positions, segment_ids, prefix=prefix, output_positions=output_positions, padding_mask=padding_mask, **watch
        )
        context, read = dataclasses.replace(context, max_cache_len=max_cache_len, stepping=stepping), None
        if source is not None:
            of_source = Context(in_order(source), padding_mask=source_padding_mask, **watch)
            read = embed(source, of_source), of_source
        if frames is not None:
            read = (heard := family.hear(self, frames)), Context(in_order(heard), **watch)
        x, of_image = embed(tokens, context, types), Scores()
        if pixels is not None:
            (seen, of_image), places = family.show(self, pixels, dropout, watch), (tokens == IMAGE)[..., None]
            x = jnp.where(places, jnp.take_along_axis(seen, (places.cumsum(1) - 1).clip(0), axis=1), x)
        if config.prompt_tokens:
            if segment_ids is not None and not family.shares_prompt(config):
                raise UserError("In this model a trained prompt serves one text of a row. Set data.packing=none.")
            prompt = self.trained_prompt()
            if family.has_source and config.head == "vocabulary":
                read = read and behind_prompt(prompt, *read)
            else:
                x, context = behind_prompt(prompt, x, context)
        hidden, scores = family.body(self, x, context, read, dropout)
        hidden = hidden[:, -tokens.shape[1] :] if config.prompt_tokens else hidden
        padding_mask = jnp.ones(tokens.shape, bool) if padding_mask is None else padding_mask
        if texts is not None and segment_ids is not None:
            padding_mask = segment_ids[:, None] == texts[..., None]
        return heads.ModelOutput(
            *family.head(self, hidden, padding_mask, table, dropout.fork(HEAD_KEY)), pooled([of_image, scores])
        )


def random_params(config: ModelConfig, key: jax.Array) -> Any:
    """Boxed with their logical axes."""
    calls = [Network(config).init(key, **arguments)["params"] for arguments in config.family.dummy_inputs()]
    return {name: part for call in calls for name, part in call.items()}


def abstract_params(config: ModelConfig) -> Any:
    """The shapes of a model's weights, boxed with their logical axes."""
    plain = dataclasses.replace(config, attention_backend="auto")
    return jax.eval_shape(lambda key: random_params(plain, key), jax.random.key(0))
