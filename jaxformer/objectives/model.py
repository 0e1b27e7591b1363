"""The model as an objective sees it: a function of a batch, with its weights bound."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jaxformer.models.config import ModelConfig
from jaxformer.models.family import Network
from jaxformer.models.heads import ModelOutput

Features = dict[str, Any]  # Arrays whose first axis is the batch.


# Features of these names are the model's arguments, beside "inputs", its tokens.
ARGUMENTS = (
    *(
        "segment_ids",
        "positions",
        "padding_mask",
        "types",
        "prefix",
        "source",
        "source_padding_mask",
        "output_positions",
        "texts",
    ),
    *("pixels", "frames"),
)


@dataclass(frozen=True)
class Model:
    """A forward pass with its weights bound. Each call draws its own dropout."""

    forward: Callable[..., ModelOutput]
    others: Mapping[str, "Model"] = field(default_factory=dict)  # Those of `other_models`: frozen, with no dropout.

    @classmethod
    def of(cls, config: ModelConfig, params: Any) -> "Model":
        """With no dropout."""
        return cls(partial(Network(config).apply, {"params": params}))  # type: ignore[arg-type]

    def __call__(self, *inputs: Any, **options: Any) -> ModelOutput:
        return self.forward(*inputs, **options)

    def read(self, features: Features) -> ModelOutput:
        return self(features.get("inputs"), **{name: features[name] for name in ARGUMENTS if name in features})
