"""The fields under `model`: a stack's, and those of the embeddings and the head."""

from dataclasses import dataclass
from typing import Literal

from jaxformer.core.errors import UserError
from jaxformer.core.settings import choice, derived, setting
from jaxformer.kernels.config import Quantization
from jaxformer.layers.config import StackConfig
from jaxformer.models.family import Family, OutputHead, Pooling

# What a model's last states become: logits for each token over the vocabulary, logits over the labels for the whole
# sequence or for each token, logits for an answer's start and end, or one vector.
Head = Literal["vocabulary", "sequence", "token", "span", "embedding"]


@dataclass(frozen=True)
class ModelConfig(StackConfig):
    pretrained: str | None = setting(
        None, "Weights to start from: a hub id, a Hugging Face folder or a run. It fills in the fields that you leave."
    )
    family: Family = choice("model", "decoder", "How blocks are assembled into a model.")
    encoder_layers: int | None = setting(
        None, "Blocks in the encoder of an encoder-decoder. None: num_layers.", minimum=1, maximum=10_000
    )
    vocab_size: int | None = setting(None, "Rows of the embedding table. None: the tokenizer's size.", minimum=1)
    max_positions: int | None = setting(None, "Rows of a table of positions. None: what the rows need.", minimum=1)
    output_head: OutputHead = choice("head", "auto", "What turns the last states into logits or an embedding.")
    tie_embeddings: bool = setting(True, "Use the embedding table as the output projection.")
    scale_embeddings: bool = setting(False, "Multiply token embeddings by sqrt(width).")
    ngram_length: int = setting(
        1, "Add trained vectors for the last 2 to this many tokens to each embedding. 1: none.", minimum=1, maximum=16
    )
    ngram_buckets: int = setting(
        4096, "Vectors for the n-grams of each length, shared by hash.", minimum=1, below=2**31, needs="ngram_length"
    )
    token_types: int = setting(0, "Trained vectors that tell a pair's first text from its second.", minimum=0)
    start_token: int | None = setting(
        None, "What an encoder-decoder's decoder starts from. None: the tokenizer's separator.", minimum=0
    )
    scale_readout: bool = setting(False, "Divide the last states by sqrt(width) before the output projection.")
    readout_transform: bool = setting(False, "A layer and a norm before the output projection, and a bias after it.")
    labels: tuple[str, ...] = setting((), "A classifier's or tagger's labels. Empty: those of the training data.")
    pooling: Pooling | None = setting(
        None, "The state that a classifier reads. None: first for an encoder, mean for an encoder-decoder, else last."
    )
    pooler: Literal["none", "tanh", "relu"] = setting("none", "A hidden layer between that state and the classifier.")
    embedding_pooling: Pooling = setting("mean", "How a text's states become its embedding.")
    unit_embeddings: bool = setting(False, "Scale a text's embedding to length 1.")
    logit_softcap: float | None = setting(None, "Squash output logits to cap x tanh(logit / cap).", above=0)
    prompt_tokens: int = setting(0, "Trained vectors before the input. adapt.method=prompt sets it.", minimum=0)
    quantization: Quantization = setting("none", "How the blocks' matrices are stored. Only frozen ones can be.")
    head: Head = derived("vocabulary")  # The objective's.

    @property
    def is_autoregressive(self) -> bool:
        """Whether it predicts the next token."""
        return self.head == "vocabulary" and self.family.causal

    def check_stack(self) -> None:
        self.family.check_model(self)
        if self.output_head.gives not in (None, self.head):
            raise UserError(
                f"model.output_head={self.output_head.option_name} is a {self.output_head.gives} head, and the"
                f" objective needs a {self.head} head. Set model.output_head=auto."
            )
        if len(set(self.labels)) < len(self.labels):
            raise UserError(f"model.labels names a label twice: {', '.join(self.labels)}.")
        if not any(layer.window for layer in (self, *self.layers)):
            for name in ("global_tokens", "full_attention_every"):
                if any(getattr(layer, name) for layer in (self, *self.layers)):
                    raise UserError(f"model.{name} makes exceptions to a window, so it needs model.window.")
