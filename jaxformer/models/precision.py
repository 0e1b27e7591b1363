"""What "auto" means in model.dtype and model.matmul_precision."""

import dataclasses
from typing import Any

from jaxformer.models.config import ModelConfig
from jaxformer.parallel.config import Precision
from jaxformer.parallel.precision import precision_on
from jaxformer.parallel.target import Target, target


def filled(model: ModelConfig, precision: Precision) -> ModelConfig:
    """The model with these values where it has "auto"."""
    changes: dict[str, Any] = {name: x for name, x in precision._asdict().items() if getattr(model, name) == "auto"}
    return dataclasses.replace(model, **changes) if changes else model


def resolved(model: ModelConfig, device: Target | None = None) -> ModelConfig:
    """The model with no "auto" left, for this device or else for the one that code is being traced for."""
    return filled(model, precision_on(device or target())) if "auto" in Precision.of(model) else model
