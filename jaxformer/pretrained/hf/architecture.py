"""How a model type of transformers is described: its settings and its weights, each beside ours."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from jaxformer.core.errors import UserError
from jaxformer.core.validate import Flat
from jaxformer.models.config import Head, ModelConfig
from jaxformer.tokenization.tokenizer import Tokenizer

HfConfig = dict[str, Any]  # A config.json. A key that ends in .json holds that file, from beside it.
PREPROCESSOR, GENERATION = "preprocessor_config.json", "generation_config.json"

# Keys that any config.json may have, and that change nothing which a model computes from given tokens.
BOOKKEEPING = (
    *(
        "model_type",
        "architectures",
        "transformers_version",
        "_name_or_path",
        "name",
        "language",
        "name_or_path",
        "_commit_hash",
    ),
    *("id2label", "label2id", "num_labels", "_num_labels", "finetuning_task", "task_specific_params"),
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
# Keys that are understood with one value alone.
USUAL: HfConfig = {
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
    """Some keys of theirs and some fields of ours. What `write` cannot express shows when it is read back."""

    @property
    def keys(self) -> tuple[str, ...]: ...

    def read(self, theirs: HfConfig) -> Flat: ...

    def write(self, ours: Flat) -> HfConfig: ...


class Setting(NamedTuple):
    """One key for one field under `model`."""

    key: str
    field: str
    default: Any  # What transformers takes if the key is absent.
    names: Mapping[Any, Any] | None = None  # Their values, each with ours.

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key,)

    def read(self, theirs: HfConfig) -> Flat:
        value = theirs.get(self.key, self.default)
        if self.names and value not in list(self.names):
            raise not_understood(self.key, value, *self.names)
        return {self.field: self.names[value] if self.names else value}

    def write(self, ours: Flat) -> HfConfig:
        value = ours.get(self.field, self.default)
        return {self.key: next((k for k, v in self.names.items() if v == value), self.default) if self.names else value}


def not_understood(key: str, value: Any, *understood: Any, file: str = "config.json") -> UserError:
    known = f" It supports {', '.join(map(repr, understood))}." * bool(understood)
    return UserError(f"{file} has {key}={value!r}, which jaxformer does not support.{known}")


def check_keys(theirs: HfConfig, known: Iterable[str], usual: HfConfig, file: str = "config.json") -> None:
    for key in sorted(theirs.keys() - set(known)):
        if key not in usual or theirs[key] != usual[key]:
            raise not_understood(key, theirs[key], *[usual.get(key)] * (key in usual), file=file)


def _read(theirs: HfConfig, settings: tuple[Translation, ...], usual: HfConfig, inert: tuple[str, ...]) -> Flat:
    check_keys(theirs, (*BOOKKEEPING, *inert, *(key for setting in settings for key in setting.keys)), USUAL | usual)
    return {path: value for setting in settings for path, value in setting.read(theirs).items()}


class Inner(NamedTuple):
    """A config within the config, such as that of one of two encoders."""

    key: str
    settings: tuple[Translation, ...]
    usual: HfConfig = {}
    inert: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()  # Its possible model types, if it has a choice.

    @property
    def keys(self) -> tuple[str, ...]:
        return self.key, f"{self.key}_dict"

    def read(self, theirs: HfConfig) -> Flat:
        if (own := theirs.get(self.keys[1])) is None:  # Where an old file has both, this one counts alone.
            own = theirs.get(self.key) or {}
        if self.kinds and own.get("model_type", self.kinds[0]) not in self.kinds:
            raise not_understood(f"{self.key}.model_type", own["model_type"], *self.kinds)
        return _read(own, self.settings, self.usual, self.inert)

    def write(self, ours: Flat) -> HfConfig:
        return {self.key: {key: value for setting in self.settings for key, value in setting.write(ours).items()}}


class Whole(str):
    """The name of a single array, where it does not end in .weight or .bias."""


class Part(NamedTuple):
    """One of several projections that they keep side by side in one matrix."""

    name: str
    number: int
    of: int


class Tensor(NamedTuple):
    """Where an array of ours is among theirs."""

    names: tuple[str, ...]  # One, or one for each expert.
    stacked: bool = False
    transposed: bool = False
    part: tuple[int, int] = (0, 1)  # Of our last axis.
    skipped: int = 0  # Rows before ours.


Table = Mapping[str, str | Part]  # Ours to theirs: modules, or single arrays. {i} is a layer and {e} an expert.
# {up} is T5's name for the widening projection, which depends on whether a gate is beside it.


@dataclass(frozen=True)
class Architecture:
    model_type: str
    prefix: str  # Of the body's names, in a model with a head.
    classes: Mapping[str, Head]  # In transformers. The first of a head is the one that is written.
    fixed: Flat  # Our fields that all these models share.
    settings: tuple[Translation, ...]
    body: Table
    heads: Mapping[Head, Table]
    usual: HfConfig = field(default_factory=dict)
    inert: tuple[str, ...] = ()  # Keys that transformers does not compute with, or only in training.
    unused: tuple[str, ...] = ()  # Patterns of stored buffers, and of weights that none of the classes computes with.
    copies: Mapping[str, str] = field(default_factory=dict)  # Other names of one tensor.
    readout: str = "lm_head.weight"  # A copy of the embedding, if the two are tied.
    inputs_first: bool = False  # The body's matrices lie as ours do.
    other_prefixes: Mapping[Head, str] = field(default_factory=dict)
    head_activation: str | None = None  # Of the vocabulary's head, if it does not follow the blocks'.
    positions_after_pad: bool = False  # The table of positions starts after the row of the padding token's id.
    # Of an array by our path, given the shape that it has as a matrix or a vector. A convolution has more axes.
    stored_shape: Callable[[str, tuple[int, ...], ModelConfig], tuple[int, ...]] = lambda path, shape, model: shape
    # More to write, which follows from the tokenizer.
    of_tokenizer: Callable[[ModelConfig, Tokenizer | None, HfConfig], HfConfig] = lambda model, tokenizer, theirs: {}

    def read(self, theirs: HfConfig) -> Flat:
        """Our fields, by their paths under `model`."""
        ours: Flat = {"init": "normal", "normal.std": theirs.get("initializer_range") or 0.02} | self.fixed
        ours |= _read(theirs, self.settings, self.usual, self.inert)
        if self.positions_after_pad:
            ours["max_positions"] -= self.skipped_positions(theirs)
        return ours

    def write(self, ours: Flat, pad: int | None) -> HfConfig:
        theirs: HfConfig = {"model_type": self.model_type, "pad_token_id": pad}
        for setting in self.settings:
            theirs |= setting.write(ours)
        if self.positions_after_pad:
            theirs["max_position_embeddings"] += self.skipped_positions(theirs)
        return theirs

    def prefix_under(self, head: Head) -> str:
        return self.other_prefixes.get(head, "" if head == "embedding" else f"{self.prefix}.")

    def skipped_positions(self, theirs: HfConfig) -> int:
        return (theirs.get("pad_token_id", 1) or 0) + 1 if self.positions_after_pad else 0

    def places(self, model: ModelConfig, theirs: HfConfig) -> dict[str, tuple[str, Tensor]]:
        """Every array that the model may have under its own head, with the prefix of its names."""
        tables = (self.prefix_under(model.head), self.body), ("", self.heads.get(model.head, {}))
        return {path: (prefix, own) for prefix, table in tables for path, own in self.tensors(table, model, theirs)}

    def tensors(self, table: Table, model: ModelConfig, theirs: HfConfig) -> Iterator[tuple[str, Tensor]]:
        """Every array that a model of this size may have, by our path."""
        layers = range(
            max(model.num_layers, model.encoder_layers or 0, (model.family.tower(model) or model).num_layers)
        )
        for (path, place), layer in itertools.product(table.items(), layers):
            name, *part = place if isinstance(place, Part) else (place, 0, 1)
            if layer and "{i}" not in path:
                continue
            stacked = "{e}" in name
            up = "wi_1" if model.activation.gated else "wi"
            names = [name.format(i=layer, e=expert, up=up) for expert in range(model.num_experts if stacked else 1)]
            if isinstance(name, Whole) or name.endswith((".weight", ".bias")):
                skipped = self.skipped_positions(theirs) * path.endswith("position/table")
                yield path.format(i=layer), Tensor(tuple(names), skipped=skipped)
                continue
            turned = not path.endswith("norm") and not (self.inputs_first and table is self.body)
            for ours, ending in (("scale" if path.endswith("norm") else "kernel", "weight"), ("bias", "bias")):
                tensor = Tensor(tuple(f"{each}.{ending}" for each in names), stacked, turned and ours == "kernel")
                yield f"{path.format(i=layer)}/{ours}", tensor._replace(part=(part[0], part[1]))


def in_layers(ours: str, theirs: str, table: Table) -> Table:
    """A block's table, for every layer of a stack."""

    def placed(place: str | Part) -> str | Part:
        return (
            place._replace(name=f"{theirs}.{{i}}.{place.name}")
            if isinstance(place, Part)
            else f"{theirs}.{{i}}.{place}"
        )

    return {f"{ours}/layer_{{i}}/{path}": placed(place) for path, place in table.items()}


def classes_of(name: str, language_model: str) -> dict[str, Head]:
    return {
        f"{name}{language_model}": "vocabulary",
        f"{name}ForSequenceClassification": "sequence",
        f"{name}ForTokenClassification": "token",
        f"{name}ForQuestionAnswering": "span",
        f"{name}Model": "embedding",
    }
