"""The frozen models that an objective consults, such as a teacher. They read the same features as the trained one."""

from jaxformer.core.errors import UserError
from jaxformer.models.config import ModelConfig
from jaxformer.objectives.task import Task
from jaxformer.parallel.config import Precision
from jaxformer.pretrained.configured import tokenizer_of
from jaxformer.pretrained.model import Pretrained
from jaxformer.pretrained.weight_matching import model_of
from jaxformer.tokenization.tokenizer import PROBE, Tokenizer


def other_model(name: str, other: Pretrained, task: Task, is_base: bool) -> ModelConfig:
    ours, said = task.model, f"The {name} {other.spec}"
    shared = (*Precision._fields, "attention_backend", "scan_layers")
    execution = {f"model.{field}": getattr(ours, field) for field in shared}
    # The trained model's own base is read as that reads it, so the two start equal and share their arrays.
    same = {"model.quantization": ours.quantization} if is_base else {}
    model = model_of(other, ours.head, execution | same)
    if ours.head != "embedding" and not other.has_head(ours.head, ours.labels):
        raise UserError(
            f"{said} has a {other.head} head{_with(other.labels)}, and this task has a {ours.head} head"
            f"{_with(ours.labels)}. Fine-tune it on the task first, or set model.labels to its labels."
        )
    if ours.head == "vocabulary" and _layout(model) != _layout(ours):
        families = f"model.family={model.family.option_name}, not {ours.family.option_name}"
        raise UserError(f"{said} has {families}, so it reads a row in another way.")
    theirs = tokenizer_of(other)
    if (model.vocab_size or 0) < task.tokenizer.vocab_size or (theirs and not _same_ids(theirs, task.tokenizer)):
        raise UserError(
            f"{said} has another tokenizer or lacks this one's special tokens, so ids mean other things to it."
        )
    return model


def _with(labels: tuple[str, ...]) -> str:
    return f" with the labels {', '.join(labels[:10])}" * bool(labels)


def _layout(model: ModelConfig) -> tuple[bool, ...]:
    return model.family.causal, model.family.has_source, model.family.has_prefix


def _same_ids(theirs: Tokenizer, ours: Tokenizer) -> bool:
    if theirs is ours:
        return True
    ids = range(ours.vocab_size)
    return (
        theirs.vocab_size >= ours.vocab_size
        and theirs.encode(PROBE).tolist() == ours.encode(PROBE).tolist()
        and theirs.pieces(ids) == ours.pieces(ids)
    )
