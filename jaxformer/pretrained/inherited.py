"""Which config fields a pretrained model fills in."""

from jaxformer.core.settings import Field, all_fields
from jaxformer.models.config import EMBEDDING_DEFAULTS, ModelConfig
from jaxformer.tokenization.config import TokenizerConfig

INHERITED = ("model.", "tokenizer.")
# These say how to train, whichever weights training starts from.
NOT_ARCHITECTURE = (
    *("pretrained", "dropout", "attention_dropout", "labels", "chat_template"),
    *("dtype", "matmul_precision", "quantization"),
)
OF_EMBEDDERS = tuple(f"model.{name}" for name in EMBEDDING_DEFAULTS)


def inherited_fields() -> dict[str, Field]:
    return dict(all_fields(ModelConfig, "model.")) | dict(all_fields(TokenizerConfig, "tokenizer."))


def architecture_fields() -> dict[str, Field]:
    """The config fields that describe one particular model, and so make no sense for another."""
    return {
        path: field
        for path, field in inherited_fields().items()
        if not field.execution and path.partition(".")[2] not in NOT_ARCHITECTURE
    }
