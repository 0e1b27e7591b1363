"""What a family and a head implement. A model is embeddings, a body and a head, and a family gives the body.

As in `layers/options.py`, `module` is the Flax module on which an option makes its weights: here the `Network`.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.registry import Option

if TYPE_CHECKING:
    from jaxtyping import Array

    from jaxformer.kernels.cross_entropy import Readout
    from jaxformer.layers.context import Context, States
    from jaxformer.layers.dropout import Dropout
    from jaxformer.layers.scores import Scores

Pooling = Literal["first", "last", "mean", "max"]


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


class EncoderInput(NamedTuple):
    """Embedded tokens or frames for a separate encoder to read."""

    states: "States"
    context: "Context"


class OutputHead(Option):
    """Turns the last states into logits or an embedding. `model.output_head` picks one."""

    gives: ClassVar[str | None] = "vocabulary"  # The kind of output, which must be the one that the objective needs.

    def __call__(self, module: Any, hidden: "States", table: "Array", context: "Context") -> "tuple[Array, Readout]":
        """Vectors, and the linear map that takes them to logits. `table` holds the token embeddings."""
        raise NotImplementedError


class Family(Option):
    causal: ClassVar[bool] = True  # It can predict the next token.
    has_source: ClassVar[bool] = False  # A separate encoder reads the source.
    has_prefix: ClassVar[bool] = False  # The source shares the row, and its tokens all see each other.
    pooling: ClassVar[Pooling] = "last"
    splits_rows: ClassVar[bool] = True  # Devices can work on parts of one row at once.
    modality: ClassVar[Literal["image", "audio"] | None] = None
    takes_text_alone: ClassVar[bool] = True

    def embed(self, module: Any, embed_tokens: Callable[..., "States"], context: "Context") -> "States":
        """The body's input. Every feature of the batch is in `context.features`."""
        return embed_tokens(context.features["inputs"], context, context.features.get("types"))

    def embed_source(
        self, module: Any, embed_tokens: Callable[..., "States"], context: "Context"
    ) -> EncoderInput | None:
        if (source := context.features.get("source")) is None:
            return None
        of_source = context.of_another_sequence(
            source.shape[1], padding_mask=context.features.get("source_padding_mask")
        )
        return EncoderInput(embed_tokens(source, of_source), of_source)

    def body(
        self, module: Any, x: "States", context: "Context", source: EncoderInput | None, dropout: "Dropout"
    ) -> "tuple[States, Scores]":
        """From embeddings to last states."""
        if self.causal:
            return module.stack("decoder")(x, context, dropout)
        return module.stack("encoder")(x, context.bidirectional(), dropout)

    def layer_order(self, config: Any) -> Sequence[int]:
        """The layers in the order that they run. [0, 1, 0, 1] uses two layers' weights twice."""
        return range(config.num_layers)

    def dummy_inputs(self) -> list[dict[str, Any]]:
        """Some batches that together use every weight."""
        tokens = np.zeros((1, 1), np.int32)
        return [{"inputs": tokens} | ({"source": tokens} if self.has_source else {})]

    def lengths(self, text: int) -> Lengths:
        """The lengths of a whole row that has `text` tokens of text."""
        return Lengths(text, text if self.has_source else 0)

    def tower(self, config: Any) -> Any:
        """The config as its image encoder sees it, if it has one."""
        return None

    def explicit(self, config: Any) -> Self:
        """A copy in which each setting that depends on others is worked out."""
        return self

    def shares_prompt(self, config: Any) -> bool:
        """Whether one trained prompt can stand before all the documents of a packed row."""
        return False

    def reads_groups(self, config: Any, length: int) -> bool:
        """Whether a row of this length can hold a prompt once for several completions, as in `layers/groups.py`."""
        return False

    def check_model(self, config: Any) -> None:
        """Raises UserError if the other fields do not suit this family."""
        if config.encoder_layers and not self.has_source:
            raise UserError("model.encoder_layers is for model.family=encoder_decoder. Set model.num_layers.")
        field = {"sequence": "pooling", "embedding": "embedding_pooling"}.get(config.head)
        if field and getattr(config, field) == "first" and self.causal and not (self.has_source or self.has_prefix):
            raise UserError(f"A {self.option_name}'s first state has seen one token. Set model.{field}=last or mean.")
