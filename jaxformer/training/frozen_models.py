"""The frozen models that an objective consults, such as a teacher. They read the same features as the trained one."""

import dataclasses

from jaxformer.core.errors import UserError
from jaxformer.models.config import ModelConfig
from jaxformer.objectives.task import Task
from jaxformer.parallel.config import Precision
from jaxformer.pretrained.configured import tokenizer_of
from jaxformer.pretrained.model import Pretrained
from jaxformer.pretrained.weight_matching import model_of
from jaxformer.tokenization.tokenizer import keeps_ids


def other_model(name: str, other: Pretrained, task: Task, is_base: bool) -> ModelConfig:
    trained, subject = task.model, f"The {name} {other.spec}"
    shared = (*Precision._fields, "attention_backend", "scan_layers")
    execution = {f"model.{field}": getattr(trained, field) for field in shared}
    # The trained model's own base is read as that reads it, so the two start equal and share their arrays.
    same = {"model.quantization": trained.quantization} if is_base else {}
    model = model_of(other, trained.head, execution | same)
    if trained.head != "embedding" and not other.has_head(trained.head, trained.labels):
        raise UserError(
            f"{subject} has a {other.head} head{_with(other.labels)}, and this task has a {trained.head} head"
            f"{_with(trained.labels)}. Fine-tune it on the task first, or set model.labels to its labels."
        )
    if trained.head == "sequence" and model.multi_label != trained.multi_label:
        raise UserError(f"{subject} has model.multi_label={model.multi_label}, so its logits mean something else.")
    if trained.head == "vocabulary" and _layout(model) != _layout(trained):
        families = f"model.family={model.family.option_name}, not {trained.family.option_name}"
        raise UserError(f"{subject} has {families}, so it reads a row in another way.")
    chosen = other.tokenizer_model and task.config.tokenizer.kind.as_chosen(other.tokenizer_model)
    tokenizer = tokenizer_of(other if other.hashes else dataclasses.replace(other, tokenizer_model=chosen))
    if (model.vocab_size or 0) < task.tokenizer.vocab_size or (tokenizer and not keeps_ids(tokenizer, task.tokenizer)):
        raise UserError(
            f"{subject} has another tokenizer or lacks this one's special tokens, so ids mean other things to it."
        )
    return model


def _with(labels: tuple[str, ...]) -> str:
    return f" with the labels {', '.join(labels[:10])}" if labels else ""


def _layout(model: ModelConfig) -> tuple[bool, ...]:
    return model.family.causal, model.family.has_source, model.family.has_prefix
