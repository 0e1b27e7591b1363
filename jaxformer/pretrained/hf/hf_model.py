"""The base class of a Hugging Face model type: its config keys and its weight names, each beside ours."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from jaxformer.core import registry
from jaxformer.core.errors import UserError
from jaxformer.core.validate import Flat
from jaxformer.models.config import Head, ModelConfig
from jaxformer.pretrained.hf.keys import ADD_YOUR_OWN, HfConfig, Translation, read_keys, write_keys
from jaxformer.pretrained.hf.names import WHOLE, Exact, Fused, HfTensor, Table
from jaxformer.tokenization.tokenizer import Tokenizer

USUAL_STD = 0.02


class HfModel(registry.Option):
    """A Hugging Face architecture, registered under its `model_type`. Import and export read the same attributes."""

    # The classes in transformers, each with its head. Export names the first one that has the model's head.
    classes: ClassVar[Mapping[str, Head]] = {}

    config_keys: ClassVar[tuple[Translation, ...]] = ()
    fixed_fields: ClassVar[Flat] = {}  # Fields under `model` that every model of this type has.
    fixed_keys: ClassVar[HfConfig] = {}  # Keys that are supported at one value only, which is their default.
    ignored_keys: ClassVar[tuple[str, ...]] = ()  # Keys that transformers does not compute with, or only in training.

    weights: ClassVar[Table] = {}  # Of the body, without `prefix`.
    head_weights: ClassVar[Mapping[Head, Table]] = {"vocabulary": {"readout": "lm_head"}}
    ignored_weights: ClassVar[tuple[str, ...]] = ()  # Patterns of stored buffers, and of weights that no class uses.
    prefix: ClassVar[str] = "model"  # Of the body's names, in a model with a head.
    other_prefixes: ClassVar[Mapping[Head, str]] = {}  # For the heads under which the body has another.
    copies: ClassVar[Mapping[str, str]] = {}  # Names that repeat a tensor, each with the name of the original.
    # Tensors under `experts` that may hold all of them, each with the matrices that it has one above the other.
    stacked_experts: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    readout: ClassVar[str] = "lm_head.weight"  # It repeats the embedding, if the two are tied.
    peft_refuses: ClassVar[tuple[str, ...]] = ()  # Modules on which PEFT takes no low-rank update in this type.
    inputs_first: ClassVar[bool] = False  # The body's matrices are [inputs, outputs], as ours are.
    head_activation: ClassVar[str | None] = None  # Of the vocabulary's head, if it does not follow the blocks'.
    has_spare_tokens: ClassVar[bool] = False  # Its tokenizer may end in added tokens that have no embedding.
    exported_as: ClassVar[str | None] = None  # If only a part of the model is read, the type of that part.
    bias_buffer: ClassVar[str | None] = None  # A readout's bias that is stored as [1, vocab], and is zero if absent.
    resizes_positions: ClassVar[bool] = False  # transformers adapts its table to an image's size, as we do.

    def check(self) -> None:
        for name in ("classes", "config_keys", "weights"):
            if not getattr(self, name):
                raise UserError(f"The hf_model {self.option_name!r} has no `{name}`. Set that attribute in its class.")

    def class_with(self, head: Head) -> str:
        return next(name for name, its_head in self.classes.items() if its_head == head)

    def read(self, hf_config: HfConfig) -> Flat:
        """The fields that a config.json means, by their paths under `model`."""
        fields = {"init": "normal", "normal.std": hf_config.get("initializer_range") or USUAL_STD} | self.fixed_fields
        return fields | read_keys(hf_config, self.config_keys, self.fixed_keys, self.ignored_keys)

    def write(self, fields: Flat, pad: int | None) -> HfConfig:
        """The config.json that comes nearest to these fields. Export reads it back to see whether it is exact."""
        written = {"model_type": self.option_name, "pad_token_id": pad} | write_keys(fields, self.config_keys)
        # transformers draws a new head's weights with it. The types that lack the key never read another value.
        if (std := fields.get("normal.std", USUAL_STD)) != USUAL_STD and "init_std" not in written:
            written["initializer_range"] = std
        return written

    def extra_config(self, model: ModelConfig, tokenizer: Tokenizer | None, hf_config: HfConfig) -> HfConfig:
        """More keys and files for export to write, which follow from the tokenizer."""
        return {}

    def decoding(self, hf_config: HfConfig) -> Flat:
        """The fields under `decode` that the model needs to generate as it was meant to."""
        return {}

    def stored_shape(self, path: str, shape: tuple[int, ...], model: ModelConfig) -> tuple[int, ...]:
        """The shape in which export stores a matrix or a vector. A convolution, for instance, has more axes."""
        return shape

    def skipped_positions(self, hf_config: HfConfig) -> int:
        """Rows at the start of the table of positions that no token uses."""
        return 0

    def placeholders(self, model: ModelConfig) -> dict[str, str]:
        """What the tables' names hold in braces, beside {i} and {e}."""
        return {}

    def layer_weights(self, layer: ModelConfig) -> Table:
        """More entries for one layer, made with `in_layers`: those that depend on its sizes or on its kind."""
        return {}

    def renamed_weights(self, model: ModelConfig) -> Table:
        """Entries for the modules that transformers renames as it loads a file. PEFT goes by those names."""
        return {}

    def prefix_under(self, head: Head) -> str:
        return self.other_prefixes.get(head, "" if head == "embedding" else f"{self.prefix}.")

    def places(self, model: ModelConfig, hf_config: HfConfig, renamed: bool = False) -> dict[str, tuple[str, HfTensor]]:
        """By path, every array that the model may have under its head, with the prefix of its names."""
        of_body, of_head = self.prefix_under(model.head), self.head_weights.get(model.head, {})
        tables = (of_body, self.weights), (of_body, self.renamed_weights(model) if renamed else {}), ("", of_head)
        return {
            path: (prefix, tensor) for prefix, table in tables for path, tensor in self.tensors(table, model, hf_config)
        }

    def tensors(self, table: Table, model: ModelConfig, hf_config: HfConfig) -> Iterator[tuple[str, HfTensor]]:
        """A table written out for a model of this size: every array that it may have, with its path."""
        most_experts = max(layer.num_experts for layer in model.layers)
        for layer, pattern, entry in self._entries(table, model):
            name, part = (entry.name, entry) if isinstance(entry, Fused) else (entry, WHOLE)
            path, stacked = pattern.format(i=layer), "{e}" in name
            experts = range(most_experts if stacked else 1)
            names = tuple(name.format(i=layer, e=expert, **self.placeholders(model)) for expert in experts)
            if isinstance(name, Exact) or name.endswith((".weight", ".bias")):
                skipped = self.skipped_positions(hf_config) if path.endswith("position/table") else 0
                yield path, HfTensor(names, part=part, skipped=skipped)
                continue
            weights, biases = (tuple(f"{each}.{ending}" for each in names) for ending in ("weight", "bias"))
            if path.endswith("norm"):
                yield f"{path}/{model.norm.weight_name}", HfTensor(weights, stacked, False, part)
            else:
                transposed = not (self.inputs_first and table is self.weights)
                yield f"{path}/kernel", HfTensor(weights, stacked, transposed, part)
            yield f"{path}/bias", HfTensor(biases, stacked, False, part)

    def _entries(self, table: Table, model: ModelConfig) -> Iterator[tuple[int, str, str | Fused]]:
        depth = max(model.num_layers, model.encoder_layers or 0, (model.family.tower(model) or model).num_layers)
        layers = dict(enumerate(model.layers))
        for index in range(depth):
            more = self.layer_weights(layers.get(index, model)) if table is self.weights else {}
            for pattern, entry in {**table, **more}.items():
                if not index or "{i}" in pattern:
                    yield index, pattern, entry


def hf_model_of(model_type: object) -> HfModel:
    known = registry.options("hf_model")
    if model_type not in list(known):
        raise UserError(
            f"config.json has model_type={model_type!r}, which jaxformer does not support. It supports"
            f" {', '.join(known)}. {ADD_YOUR_OWN}"
        )
    hf_model = known[str(model_type)]()
    hf_model.check()
    return hf_model


def classes_of(name: str, language_model: str = "ForCausalLM", without: tuple[Head, ...] = ()) -> dict[str, Head]:
    """The five classes that transformers has for most text models, but for those of the heads in `without`."""
    classes: dict[str, Head] = {
        f"{name}{language_model}": "vocabulary",
        f"{name}ForSequenceClassification": "sequence",
        f"{name}ForTokenClassification": "token",
        f"{name}ForQuestionAnswering": "span",
        f"{name}Model": "embedding",
    }
    return {hf_class: head for hf_class, head in classes.items() if head not in without}
