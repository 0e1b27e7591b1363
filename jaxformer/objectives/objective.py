"""The base class of objectives. kinds.py adds what only some of them have."""

from collections.abc import Iterable
from typing import Any, ClassVar

import flax.linen as nn
import numpy as np

from jaxformer.core.registry import Option
from jaxformer.core.settings import fields_of
from jaxformer.data.examples import Example
from jaxformer.data.records import TEXT, Record, Role
from jaxformer.layers.scores import Scores
from jaxformer.models.config import Head, ModelConfig
from jaxformer.models.family import Lengths
from jaxformer.objectives.model import Features, Model
from jaxformer.objectives.task import RunSections, Task


class Objective(Option):
    """`features` turns a batch into arrays on the host, and `__call__` turns those into loss terms on the device.

    The batch is `Rows` of a token stream. If the objective has `keys`, it is a `Batch` of what `examples` made.
    """

    head: ClassVar[Head] = "vocabulary"  # The output layer that the model gets.
    keys: ClassVar[tuple[str, ...]] = ()  # Records that agree in these roles stay on one side of a split.
    couples_examples: ClassVar[bool] = False  # A row's loss depends on the other rows of its batch.
    sees_targets: ClassVar[bool] = False  # The model is meant to read what it predicts, so that is no leak.
    drops: ClassVar[bool] = True  # Training uses the model's dropout.
    sampler: ClassVar[str | None] = None  # The sampler that its models generate with, if they need a special one.
    regularisers: ClassVar[tuple[str, ...]] = ()  # Settings that the held-out metrics do not depend on.
    scales: ClassVar[tuple[str, ...]] = ()  # Settings that the loss depends on, and the other metrics do not.

    def features(self, batch: Any, task: Task) -> Features:
        """Runs on the host, in NumPy. Padding must get no weight."""
        raise NotImplementedError

    def __call__(self, model: Model, features: Features) -> Scores:
        """Runs in the compiled step."""
        raise NotImplementedError

    @property
    def roles(self) -> tuple[Role, ...]:
        """The fields that it reads from a record."""
        return (TEXT,)

    def examples(self, record: Record, task: Task) -> Iterable[Example]:
        """With `keys`, this runs once for each record, and the result is cached."""
        raise NotImplementedError

    def extra_head(self, config: ModelConfig) -> nn.Module | None:
        """A module whose weights only this objective needs. `__call__` applies it as `model.extra_head(...)`.

        They are trained and checkpointed with the model's, and left out when the run is loaded or exported.
        """
        return None

    def extra_head_inputs(self, config: ModelConfig) -> tuple[Any, ...]:
        """Example arguments of that module, from which its weights are made. By default one token's last state."""
        return (np.zeros((1, 1, config.width), np.float32),)

    def other_models(self, config: RunSections) -> dict[str, str]:
        """Frozen models to load, each named as in model.pretrained."""
        return {"teacher": config.objective.teacher} if config.objective.teacher else {}

    def specials(self, config: RunSections) -> tuple[str, ...]:
        """Special tokens to add to a tokenizer that lacks them."""
        return ()

    def lengths(self, config: RunSections) -> Lengths:
        """The lengths of the rows that the model reads."""
        return Lengths(config.data.seq_len)

    def isolates(self, config: RunSections) -> bool:
        """Whether a row may hold several documents that must not see each other."""
        packed = not self.keys and self.head == "vocabulary" and config.data.packing != "none"
        return packed and config.data.mask_documents

    @property
    def per_token(self) -> bool:
        """Whether its loss is in nats for each token."""
        return self.head == "vocabulary"

    def comparability_key(self, config: RunSections) -> dict[str, Any]:
        """What two runs must share, beside data and tokenizer, for their held-out losses to be on one scale."""
        names = [each.name for each in fields_of(type(self)) if each.name not in self.regularisers]
        return {name: getattr(self, name) for name in names}

    def describe(self, row: Features, task: Task) -> dict[str, str]:
        """One row's features as a person would read them."""
        masks = {"source": "source_padding_mask", "inputs": "padding_mask"}
        return {
            name: task.tokenizer.show(row[name][row.get(mask, slice(None))])
            for name, mask in masks.items()
            if name in row
        }

    def check_config(self, config: RunSections) -> None:
        """Raises UserError if the other fields do not suit this objective."""
