"""Translating between the keys of a config.json and the fields under `model`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from jaxformer.core.errors import UserError
from jaxformer.core.validate import Flat

HfConfig = dict[str, Any]  # A config.json. A key that ends in .json holds that file, from beside it.
PREPROCESSOR, GENERATION = "preprocessor_config.json", "generation_config.json"

# Keys that any config.json may have, and that change nothing which a model computes from given tokens.
BOOKKEEPING = (
    *("model_type", "architectures", "transformers_version", "_name_or_path", "name", "language", "name_or_path"),
    *("id2label", "label2id", "num_labels", "_num_labels", "finetuning_task", "task_specific_params", "_commit_hash"),
    *("bos_token_id", "eos_token_id", "eos_token_ids", "pad_token_id", "sep_token_id", "mask_token_id"),
    *("dtype", "torch_dtype", "use_bfloat16", "torchscript", "gradient_checkpointing", "chunk_size_feed_forward"),
    *("use_cache", "output_past", "output_attentions", "output_hidden_states", "return_dict", "initializer_range"),
    *("attn_implementation", "_attn_implementation_autoset", "tokenizer_class", "transformers.js_config"),
    *("sbert_ce_default_activation_function", "sentence_transformers", "tf_legacy_loss", "prefix"),
    # Defaults for decoding.
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "num_beams", "num_beam_groups", "diversity_penalty"),
    *("max_length", "min_length", "length_penalty", "repetition_penalty", "early_stopping", "num_return_sequences"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "forced_bos_token_id", "output_scores"),
    *("forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens", "remove_invalid_values"),
    *("return_dict_in_generate", "exponential_decay_length_penalty"),
    *(PREPROCESSOR, GENERATION),
)
# Keys that any config.json may have, and that are supported at one value only.
FIXED_KEYS: HfConfig = {
    "add_cross_attention": False,
    "cross_attention_hidden_size": None,
    "decoder_start_token_id": None,
    "is_decoder": False,
    "is_encoder_decoder": False,
    "pruned_heads": {},
    "tie_encoder_decoder": False,
}
GELUS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu", "gelu": "gelu_exact"}
UNGATED = GELUS | {"relu": "relu", "relu2": "squared_relu"}


class Translation(Protocol):
    """Between some keys and some fields. What `write` cannot express shows when export reads it back."""

    @property
    def keys(self) -> tuple[str, ...]: ...

    def read(self, hf_config: HfConfig) -> Flat: ...

    def write(self, fields: Flat) -> HfConfig: ...


class ConfigKey(NamedTuple):
    """One key for one field under `model`."""

    key: str
    field: str
    default: Any  # What transformers takes if the key is absent.
    values: Mapping[Any, Any] | None = None  # The key's supported values, each with the field's. None: the same.

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key,)

    def read(self, hf_config: HfConfig) -> Flat:
        value = hf_config.get(self.key, self.default)
        if self.values and value not in list(self.values):
            raise unsupported(self.key, value, *self.values)
        return {self.field: self.values[value] if self.values else value}

    def write(self, fields: Flat) -> HfConfig:
        value = fields.get(self.field, self.default)
        if self.values:
            value = next((hf_value for hf_value, each in self.values.items() if each == value), self.default)
        return {self.key: value}


class EqualKeys(NamedTuple):
    """Two keys for one field, so their values must be equal."""

    keys: tuple[str, str]
    field: str
    default: Any

    def read(self, hf_config: HfConfig) -> Flat:
        first, second = (hf_config.get(key, self.default) for key in self.keys)
        if first != second:
            raise unsupported(f"{self.keys[0]}={first} with {self.keys[1]}", second)
        return {self.field: first}

    def write(self, fields: Flat) -> HfConfig:
        return dict.fromkeys(self.keys, fields[self.field])


class SubConfig(NamedTuple):
    """A config within the config, such as that of one of two encoders. Its attributes are as in `HfModel`."""

    key: str
    config_keys: tuple[Translation, ...]
    fixed_keys: HfConfig = {}
    ignored_keys: tuple[str, ...] = ()
    model_type: str | None = None  # The one that is supported, if transformers has a choice.

    @property
    def keys(self) -> tuple[str, ...]:
        return self.key, f"{self.key}_dict"

    def read(self, hf_config: HfConfig) -> Flat:
        if (inner := hf_config.get(self.keys[1])) is None:  # Where an old file has both, this one counts alone.
            inner = hf_config.get(self.key) or {}
        if self.model_type and inner.get("model_type", self.model_type) != self.model_type:
            raise unsupported(f"{self.key}.model_type", inner["model_type"], self.model_type)
        return read_keys(inner, self.config_keys, self.fixed_keys, self.ignored_keys)

    def write(self, fields: Flat) -> HfConfig:
        return {self.key: write_keys(fields, self.config_keys)}


def sizes(width: int, mlp_dim: int, num_layers: int, num_heads: int, under: str = "") -> tuple[ConfigKey, ...]:
    """The keys that most model types have for a stack's sizes, with these defaults."""
    return (
        ConfigKey("hidden_size", f"{under}width", width),
        ConfigKey("intermediate_size", f"{under}mlp_dim", mlp_dim),
        ConfigKey("num_hidden_layers", f"{under}num_layers", num_layers),
        ConfigKey("num_attention_heads", f"{under}num_heads", num_heads),
    )


def read_keys(hf_config: HfConfig, known: tuple[Translation, ...], fixed: HfConfig, ignored: tuple[str, ...]) -> Flat:
    """An unknown key is refused, since it may change what the model computes."""
    check_keys(hf_config, (*BOOKKEEPING, *ignored, *(key for each in known for key in each.keys)), FIXED_KEYS | fixed)
    return {path: value for each in known for path, value in each.read(hf_config).items()}


def write_keys(fields: Flat, known: tuple[Translation, ...]) -> HfConfig:
    return {key: value for each in known for key, value in each.write(fields).items()}


def check_keys(hf_config: HfConfig, known: Iterable[str], fixed: HfConfig, file: str = "config.json") -> None:
    for key in sorted(hf_config.keys() - set(known)):
        if key not in fixed:
            raise unsupported(key, hf_config[key], file=file)
        if hf_config[key] != fixed[key]:
            raise unsupported(key, hf_config[key], fixed[key], file=file)


def unsupported(key: str, value: Any, *supported: Any, file: str = "config.json") -> UserError:
    known = f" It supports {', '.join(map(repr, supported))}." if supported else ""
    return UserError(f"{file} has {key}={value!r}, which jaxformer does not support.{known}")
