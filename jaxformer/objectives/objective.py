"""The contract between an objective, the data and the step."""

from collections.abc import Iterable
from typing import Any, ClassVar

import flax.linen as nn
import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.registry import Option
from jaxformer.core.settings import fields_of
from jaxformer.data.examples import Example
from jaxformer.data.modalities import AugmentConfig
from jaxformer.data.records import TEXT, Record, Role
from jaxformer.data.task import Task
from jaxformer.layers.scores import Scores
from jaxformer.models.config import Head, ModelConfig
from jaxformer.models.family import Lengths
from jaxformer.objectives.model import Features, Model
from jaxformer.training.config import Config


class Objective(Option):
    """It learns from rows of a token stream or, if it has `keys`, from one example for each record."""

    head: ClassVar[Head] = "vocabulary"
    lookahead: ClassVar[int] = 0  # Tokens that a row needs beyond `row_tokens`. Rows overlap by as many.
    keys: ClassVar[tuple[str, ...]] = ()  # Records that agree in these roles stay on one side of a split.
    has_labels: ClassVar[bool] = False  # The data decides the labels, through `labels_of`.
    labels: ClassVar[tuple[str, ...]] = ()  # Or they are always these.
    couples_examples: ClassVar[bool] = False  # A row's loss depends on the other rows.
    covers_text: ClassVar[bool] = False  # Each token is predicted once, so the loss converts to bits per byte.
    reads_source: ClassVar[bool] = False  # The model reads one text and writes another.
    ends_source: ClassVar[bool] = False  # A separator closes what the model reads, so prompts need it too.
    chats: ClassVar[bool] = False  # Its rows are written by the chat template, or by a plain one if there is none.
    drops: ClassVar[bool] = True  # Training uses the model's dropout.
    needs_others: ClassVar[bool] = False  # Its own loss takes one of `other_models`.
    replays_text: ClassVar[bool] = False  # Among replayed records, `examples` takes those with just a text too.
    modality: ClassVar[str | None] = None  # "image" or "audio", if each record has one as its first role.
    sampler: ClassVar[str | None] = None  # The sampler that its models generate with, if they need a special one.
    brings: ClassVar[tuple[str, ...]] = ()  # Patterns of the weights that `changes` adds to a pretrained model.
    regularisers: ClassVar[tuple[str, ...]] = ()  # Settings that the held-out metrics do not depend on.
    scales: ClassVar[tuple[str, ...]] = ()  # Settings that the loss depends on, and the other metrics do not.

    @property
    def roles(self) -> tuple[Role, ...]:
        """The fields that it reads from a record."""
        return (TEXT,)

    @property
    def per_token(self) -> bool:
        """Whether its loss is in nats for each token."""
        return self.head == "vocabulary"

    def features(self, batch: Any, task: Task) -> Features:
        """From `Rows` or a `Batch` of examples. It runs on the host, in NumPy, and gives padding no weight."""
        raise NotImplementedError

    def __call__(self, model: Model, features: Features) -> Scores:
        """Runs in the compiled step."""
        raise NotImplementedError

    def extra_head(self, config: ModelConfig) -> nn.Module | None:
        """A module whose weights only this objective needs. `__call__` applies it as `model.extra_head(...)`.

        They are trained and checkpointed with the model's, and left out when the run is loaded or exported.
        """
        return None

    def extra_head_inputs(self, config: ModelConfig) -> tuple[Any, ...]:
        """Example arguments of that module, from which its weights are made. By default one token's last state."""
        return (np.zeros((1, 1, config.width), np.float32),)

    def examples(self, record: Record, task: Task) -> Iterable[Example]:
        """Runs once for each record, and the result is cached."""
        raise NotImplementedError

    def making(self, task: Task) -> Any:
        """What its examples depend on beside its settings, the tokenizer and data.seq_len, as JSON can hold it."""
        return None

    def changes(self, config: Config) -> dict[str, Any]:
        """The config fields that it sets, by dotted path."""
        return {}

    def dropped_if(self, config: Config) -> str:
        """What is true of a record that gives no example."""
        return "gives the objective no example"

    def packed_size(self, config: Config) -> int | None:
        """Tokens of a row that several examples share, each with one entry of every array for each token."""
        return None

    def isolates(self, config: Config) -> bool:
        """Whether a row may hold several documents that must not see each other."""
        of_stream = not self.keys and self.head == "vocabulary" and not self.reads_source
        shared = config.data.packing != "none" if of_stream else self.packed_size(config)
        return bool(shared) and config.data.mask_documents

    def labels_of(self, record: Record) -> Iterable[str]:
        return [record["label"]]

    def row_tokens(self, config: Config) -> int:
        """Tokens of the stream that go into a row, which may need room for more."""
        return config.data.seq_len

    def lengths(self, config: Config) -> Lengths:
        return Lengths(config.data.seq_len)

    def specials(self, config: Config) -> tuple[str, ...]:
        """Special tokens to add to a tokenizer that lacks them."""
        return ()

    def other_models(self, config: Config) -> dict[str, str]:
        """Frozen models to load, each named as in model.pretrained."""
        return {"teacher": config.objective.teacher} if config.objective.teacher else {}

    def comparability_key(self, config: Config) -> dict[str, Any]:
        """What two runs must share, beside data and tokenizer, for their held-out losses to be on one scale."""
        names = [each.name for each in fields_of(type(self)) if each.name not in self.regularisers]
        return {name: getattr(self, name) for name in names}

    def describe(self, row: Features, task: Task) -> dict[str, str]:
        """One row's features as a person would read them."""
        texts = {"source": ("source", "source_padding_mask"), "inputs": ("inputs", "padding_mask")}
        return {
            name: task.tokenizer.show(row[ids][row.get(real, slice(None))])
            for name, (ids, real) in texts.items()
            if ids in row
        }

    def check_config(self, config: Config) -> None:
        """Raises UserError if the other fields do not suit this objective."""
        name = f"objective.name={self.option_name}"
        family = config.model.family
        if self.modality != family.modality and (self.modality or not family.takes_text_alone):
            raise UserError(
                f"{name} reads {self.modality or 'text'}, and model.family={family.option_name} reads"
                f" {family.modality or 'text'}. classify_image is for a vit, align for a dual_encoder, caption for a"
                " vision_language model, and transcribe for speech."
            )
        if self.modality != "image" and config.data.augment != AugmentConfig():
            raise UserError(f"{name} reads no images, so data.augment would have no effect.")
        if self.couples_examples and config.train.microbatches > 1:
            raise UserError(
                f"{name} compares the rows of a batch, so micro-batches would change its loss."
                " Set train.microbatches=1, and save memory with model.remat=full."
            )
        if config.model.labels and not self.has_labels:
            raise UserError(f"{name} reads no labels, so model.labels would have no effect.")
        if config.objective.teacher and not hasattr(self, "predict"):
            raise UserError(f"{name} predicts no distribution, so objective.teacher has none to pass on.")
        if self.row_tokens(config) < 1:
            raise UserError(f"data.seq_len={config.data.seq_len} leaves {name} no room beside its special tokens.")

    def require_family(self, config: Config, suits: bool, needs: str, instead: str) -> None:
        if not suits:
            raise UserError(
                f"objective.name={self.option_name} needs {needs}, and model.family={config.model.family.option_name}"
                f" is not one. Use {instead}."
            )
