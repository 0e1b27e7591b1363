"""An export's tokenizer, set up so that transformers frames, pads and cuts a text as the model expects."""

from typing import Any

from jaxformer.checkpoints.usage import Usage
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.keys import HfConfig
from jaxformer.tokenization.portable import exported, set_template
from jaxformer.tokenization.tokenizer import Tokenizer


def tokenizer_files(tokenizer: Tokenizer, model: ModelConfig, usage: Usage) -> tuple[Any, HfConfig]:
    """The contents of tokenizer.json and tokenizer_config.json."""
    inner, settings = exported(tokenizer, with_types=model.token_types > 1)
    single, pair = tokenizer.template(False), tokenizer.template(True)
    alone = model.family.causal and not model.family.has_source
    if alone and usage.ends_source:
        set_template(inner, tokenizer.separators(pair=False), tokenizer.separators(pair=True))
    elif alone and model.head == "vocabulary" and single.after:  # A prompt must not end as a document does.
        set_template(inner, single._replace(after=()), pair._replace(after=()))
    padding = settings.get("pad_token") or settings.get("eos_token")
    # Their decoders classify at the last token that is not padding, and know padding by its id.
    clashes = padding and alone and model.head == "sequence" and inner.token_to_id(padding) in single.after
    # A language model does without, since a new token would be one more that it predicts.
    if clashes or not (padding or (alone and model.head == "vocabulary")):
        inner.add_special_tokens([padding := "<pad>"])
    names = ["input_ids", *(["token_type_ids"] if model.token_types > 1 else []), "attention_mask"]
    if model.max_positions and model.position.acts_on_embeddings:
        settings = settings | {"model_max_length": model.max_positions}
    elif settings.get("model_max_length"):  # Short training rows are no reason to cut a text that the base would take.
        settings = settings | {"model_max_length": max(settings["model_max_length"], model.max_positions or 0)}
    # transformers has no key for the length that a head's texts, or sources, were cut to in training.
    if lengths := {name: size for name in ("max_tokens", "source_tokens") if (size := getattr(usage, name))}:
        settings = settings | {"jaxformer_lengths": lengths}
    # Not for a tagger or a span head, which reads a long text in windows here, and would lose its end there.
    if model.head == "sequence" and usage.max_tokens:
        settings = settings | {"model_max_length": usage.usual_tokens(model)}
    return inner, settings | {
        "unk_token": settings.get("unk_token"),  # Or Qwen2's class would add its own.
        "pad_token": padding,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": names,
    }


def token_ids(inner: Any, settings: HfConfig) -> HfConfig:
    """The keys of config.json that follow from those files."""
    names = {role: settings.get(f"{role}_token") for role in ("bos", "eos", "pad")}
    return {f"{role}_token_id": inner.token_to_id(name) if name else None for role, name in names.items()}
