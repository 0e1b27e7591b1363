"""The model as an objective sees it: a function of a batch, with its weights bound."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from typing import Any

from jaxformer.models.config import ModelConfig
from jaxformer.models.heads import ModelOutput
from jaxformer.models.network import Network

Features = dict[str, Any]  # Arrays whose first axis is the batch.


@dataclass(frozen=True)
class Model:
    """A forward pass with its weights bound. Each call draws its own dropout."""

    forward: Callable[..., ModelOutput]
    frozen_models: Mapping[str, "Model"] = field(default_factory=dict)  # From `other_models`. No dropout.
    extra_head: Callable[..., Any] | None = None  # The objective's own module, with its weights bound.
    config: ModelConfig | None = None

    @classmethod
    def of(cls, config: ModelConfig, params: Any) -> "Model":
        """The model with these weights, and no dropout."""
        return cls(partial(Network(config).apply, {"params": params}), config=config)  # type: ignore[arg-type]

    def __call__(self, inputs: Any = None, **features: Any) -> ModelOutput:
        """On tokens, with any other features by name."""
        return self.forward({"inputs": inputs} | features)

    def read(self, features: Features) -> ModelOutput:
        """On a whole batch. Every feature reaches the model, in `context.features`."""
        return self.forward(features)

    def sharing_a_pass(self, features: Features) -> "Model":
        """The same model, whose first two readings of these features are one pass. For an objective around another."""
        first, readings = cache(lambda: self.read(features)), count()
        return replace(self, forward=lambda x: first() if x is features and next(readings) < 2 else self.forward(x))
