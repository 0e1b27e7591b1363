"""The kinds of objective, by what they read: a token stream, records, labels, or images and audio.

An objective may be of several kinds. It may also be of none, and then `as_kind` gives it each kind's defaults.
"""

from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar, cast

from jaxformer.core.errors import UserError
from jaxformer.data.modalities import AugmentConfig
from jaxformer.data.records import Record
from jaxformer.objectives.objective import Objective
from jaxformer.objectives.task import RunSections

Kind = TypeVar("Kind", bound=Objective)


class StreamObjective(Objective):
    """An objective that learns from rows that are cut from a stream of tokens."""

    lookahead: ClassVar[int] = 0  # Tokens that a row needs beyond `row_tokens`. Rows overlap by as many.
    covers_text: ClassVar[bool] = False  # Each token is predicted once, so the loss converts to bits per byte.

    def row_tokens(self, config: RunSections) -> int:
        """Tokens of the stream that go into a row. Fewer than data.seq_len leave room for special tokens."""
        return config.data.seq_len


class RecordObjective(Objective):
    """An objective that learns from examples made of each record. It has `keys`, `roles` and `examples`."""

    # Its rows are written by the chat template, or by a plain one if there is none. None: as prompt.chat says.
    chats: ClassVar[bool | None] = False
    replays_text: ClassVar[bool] = False  # Among replayed records, `examples` takes those with just a text too.

    def packed_size(self, config: RunSections) -> int | None:
        """Tokens of a row, if several examples share one. Each array of an example then has one entry a token."""
        return None

    def isolates(self, config: RunSections) -> bool:
        return bool(self.packed_size(config)) and config.data.mask_documents

    def dropped_if(self, config: RunSections) -> str:
        """Completes the warning "each of these records ...", about those that give no example."""
        return "gives the objective no example"


class LabelObjective(Objective):
    """An objective that predicts labels, and finds them in `task.labels`."""

    labels: ClassVar[tuple[str, ...]] = ()  # Empty: those that `labels_of` finds in the training records.
    takes_multi_label: ClassVar[bool] = False  # Under model.multi_label, a record's label is a list.

    def labels_of(self, record: Record) -> Iterable[str]:
        return record["label"] if isinstance(record["label"], list) else [record["label"]]


class MediaObjective(RecordObjective):
    """Each record has an image or an audio clip as its first role."""

    modality: ClassVar[str | None] = None  # "image" or "audio".
    brings: ClassVar[tuple[str, ...]] = ()  # Patterns of the weights that `changes` adds to a pretrained model.

    def changes(self, config: RunSections) -> dict[str, Any]:
        """The fields of the model's family that it sets, by dotted path."""
        return {}


class _WithDefaults:
    def __init__(self, objective: Objective, defaults: Objective) -> None:
        self._objective, self._defaults = objective, defaults

    def __getattr__(self, name: str) -> Any:
        return getattr(self._objective if hasattr(self._objective, name) else self._defaults, name)


def as_kind(objective: Objective, kind: type[Kind]) -> Kind:
    """The objective, with the kind's default for each member that it lacks."""
    return cast(Kind, _WithDefaults(objective, kind()))


def chats(config: Any) -> bool:
    """Whether the chat template writes the run's rows."""
    choice = as_kind(config.objective.name, RecordObjective).chats
    return config.prompt.chat if choice is None else choice


def reads_labels(objective: Objective) -> bool:
    """Whether the training data decides its labels."""
    return hasattr(objective, "labels_of") and not as_kind(objective, LabelObjective).labels


def check_objective(config: RunSections) -> None:
    """Raises UserError if the config does not suit its objective: first by its kinds, then by its `check_config`."""
    objective, family = config.objective.name, config.model.family
    name, modality = f"objective.name={objective.option_name}", as_kind(objective, MediaObjective).modality
    if modality != family.modality and (modality or not family.takes_text_alone):
        raise UserError(
            f"{name} reads {modality or 'text'}, and model.family={family.option_name} reads"
            f" {family.modality or 'text'}. classify_image is for a vit, align for a dual_encoder, caption for a"
            " vision_language model, and transcribe for speech."
        )
    if modality != "image" and config.data.augment != AugmentConfig():
        raise UserError(f"{name} reads no images, so data.augment would have no effect.")
    if objective.couples_examples and config.train.microbatches > 1:
        raise UserError(
            f"{name} compares the rows of a batch, so micro-batches would change its loss."
            " Set train.microbatches=1, and save memory with model.remat=full."
        )
    if config.model.labels and not reads_labels(objective):
        raise UserError(f"{name} reads no labels, so model.labels would have no effect.")
    if config.model.multi_label and not as_kind(objective, LabelObjective).takes_multi_label:
        raise UserError(f"model.multi_label is for classify and classify_image, and not for {name}.")
    if config.objective.teacher and not hasattr(objective, "predict"):
        raise UserError(f"{name} predicts no distribution, so objective.teacher has none to pass on.")
    if as_kind(objective, StreamObjective).row_tokens(config) < 1:
        raise UserError(f"data.seq_len={config.data.seq_len} leaves {name} no room beside its special tokens.")
    objective.check_config(config)


def require_family(config: RunSections, suits: bool, needs: str, instead: str) -> None:
    """For `check_config`. `needs` describes the families that suit the objective, and `instead` is the remedy."""
    if not suits:
        raise UserError(
            f"objective.name={config.objective.name.option_name} needs {needs}, and"
            f" model.family={config.model.family.option_name} is not one. Use {instead}."
        )
