"""model.dtype and model.matmul_precision, whose "auto" is settled once and then stays with a run or a sweep."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxformer.config.model import ModelConfig
from jaxformer.config.schema import Config


class Precision(NamedTuple):
    dtype: str
    matmul_precision: str

    @classmethod
    def of(cls, model: ModelConfig) -> "Precision":
        return cls(model.dtype, model.matmul_precision)

    @classmethod
    def in_fields(cls, fields: Mapping[str, Any]) -> "Precision":
        return cls(*(fields[path] for path in PATHS))

    def as_fields(self) -> dict[str, str]:
        return dict(zip(PATHS, self, strict=True))


PATHS = tuple(f"model.{name}" for name in Precision._fields)
AUTO = Precision("auto", "auto")
FLOAT32 = Precision("float32", "highest")


def filled(model: ModelConfig, precision: Precision) -> ModelConfig:
    """The model with these values where it has "auto"."""
    changes: dict[str, Any] = {name: x for name, x in precision._asdict().items() if getattr(model, name) == "auto"}
    return dataclasses.replace(model, **changes) if changes else model


def left_to_auto(config: Config) -> tuple[str, ...]:
    """The fields that the user did not choose, whether or not they have been settled since."""
    return tuple(name for name in Precision._fields if name in config.settled or getattr(config.model, name) == "auto")


def settle(config: Config, precision: Precision) -> Config:
    """The config with these values in the fields that the user did not choose."""
    changes = {name: getattr(precision, name) for name in left_to_auto(config)}
    return dataclasses.replace(config, model=dataclasses.replace(config.model, **changes), settled=tuple(changes))


def describe_precision(config: Config) -> dict[str, Any]:
    """As a manifest records it."""
    return Precision.of(config.model)._asdict() | {"auto": list(left_to_auto(config))}


def recorded_precision(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What `describe_precision` wrote, or else what a run had that predates it."""
    if "precision" in manifest:
        return manifest["precision"]
    # float32 was the default then, and matmuls were left to JAX, whose default is exact only on a CPU.
    dtype = manifest["identity"].get("model.dtype", "float32")
    matmuls = "highest" if manifest["devices"]["kind"] == "cpu" else "default"
    return Precision(dtype, matmuls)._asdict() | {"auto": ["dtype"] * (dtype == "float32") + ["matmul_precision"]}
