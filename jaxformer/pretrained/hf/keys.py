"""Translating between the keys of a config.json and the fields under `model`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from jaxformer.core.errors import UserError
from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.common_keys import COMMON_KEYS, FIXED_KEYS, REMEDIES

HfConfig = dict[str, Any]  # A config.json. A key that ends in .json holds that file, from beside it.
PREPROCESSOR, GENERATION = "preprocessor_config.json", "generation_config.json"

ADD_YOUR_OWN = (
    "Register an hf_model that reads it in a file of yours (see docs/pretrained.md), and name that file in"
    " --config.imports."
)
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
    """Several keys for one field, so their values must be equal."""

    keys: tuple[str, ...]
    field: str
    default: Any

    def read(self, hf_config: HfConfig) -> Flat:
        first = hf_config.get(self.keys[0], self.default)
        for key in self.keys:
            if (value := hf_config.get(key, self.default)) != first:
                raise unsupported(f"{self.keys[0]}={first} with {key}", value)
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
    read_here = (PREPROCESSOR, GENERATION, *(key for each in known for key in each.keys))
    check_keys(hf_config, (*COMMON_KEYS, *ignored, *read_here), FIXED_KEYS | fixed)
    fields: Flat = {}
    for each in known:
        read = each.read(hf_config)
        if earlier := fields.get("layer_overrides"):  # Several translations may change one layer.
            later = read.get("layer_overrides") or {}
            read["layer_overrides"] = {at: earlier.get(at, {}) | later.get(at, {}) for at in earlier | later}
        fields |= read
    return fields


def write_keys(fields: Flat, known: tuple[Translation, ...]) -> HfConfig:
    return {key: value for each in known for key, value in each.write(fields).items()}


def check_keys(hf_config: HfConfig, known: Iterable[str], fixed: HfConfig, file: str = "config.json") -> None:
    for key in sorted(hf_config.keys() - set(known)):
        if key not in fixed:
            raise UserError(
                f"{unsupported(key, hf_config[key], file=file)} If it changes nothing, delete it from a copy of the"
                f" model. If it does, give the copy a model_type of your own. {ADD_YOUR_OWN}"
            )
        if hf_config[key] != fixed[key]:
            raise unsupported(key, hf_config[key], fixed[key], file=file)


def unsupported(key: str, value: Any, *supported: Any, file: str = "config.json", beside: str = "") -> UserError:
    known = f" It supports {', '.join(map(repr, supported))}." if supported else ""
    advice = f" {REMEDIES[key]}" if key in REMEDIES and supported in ((), (None,)) else known
    beside = beside and f" with {beside}"
    return UserError(f"{file} has {key}={value!r}{beside}, which jaxformer does not support.{advice}")
