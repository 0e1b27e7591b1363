"""Whether a result that an earlier release stored would come out the same today.

Since then, tokenizers are rebuilt as AutoTokenizer rebuilds them, and chat templates get all that transformers gives.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.registry import is_builtin
from jaxformer.data.messages import FOR_TEMPLATE
from jaxformer.evaluation.scoring import Evaluation
from jaxformer.evaluation.settings import EvalSettings
from jaxformer.inference.prompts import conversation
from jaxformer.inference.request import Request
from jaxformer.pretrained.configured import tokenizer_of
from jaxformer.pretrained.model import Pretrained
from jaxformer.pretrained.opening import open_model
from jaxformer.tokenization.chat import generation_prompt
from jaxformer.tokenization.rebuilding import as_in_file
from jaxformer.tokenization.templates import ChatOptions, rendered
from jaxformer.tokenization.tokenizer import PROBE

_AWKWARD = f" {PROBE}  1234 "  # Stands for text that is not at hand.
_MAKE_TEXTS = ("needle", "robustness", "canaries", "rated", "rag")  # Their models read more than the records hold.


def template_fields(evaluation: Evaluation) -> list[str]:
    """Those of tools and the like that some record gives the chat template. They used to be dropped."""
    if not evaluation.config.prompt.chat:
        return []
    items = evaluation.records.items[: evaluation.config.eval.limit]
    return [name for name in FOR_TEMPLATE if any(item.fields.get(name) for item in items)]


def chats_otherwise(request: Request[EvalSettings], evaluation: Evaluation) -> bool:
    """Whether the model's chat template now writes another prompt for plain messages."""
    settings = evaluation.config.prompt
    if not settings.chat:
        return False
    opened = request.opened()
    tokenizer = tokenizer_of(opened) if opened else request.model.tokenizer  # type: ignore[union-attr]
    if not (tokenizer and tokenizer.chat_template):
        return False
    usage = request.usage()
    messages = conversation(settings.system, *("(asked)", "(said)") * bool(settings.shots), "(asked)")
    options = ChatOptions(date=usage.chat_date)
    try:
        now = (
            generation_prompt(tokenizer, messages, options)
            if usage.chats
            else rendered(tokenizer, messages, True, options)
        )
        return now != rendered(tokenizer, messages, True, ChatOptions(legacy=True))
    except UserError:  # Then no earlier result can exist, or the task reports it.
        return False


def has_same_ids(request: Request[EvalSettings], evaluation: Evaluation, result: dict[str, Any]) -> bool:
    """Whether each model that made the `result` reads the evaluation's texts as it did without rebuilding."""
    read = [evaluation.records.items, evaluation.records.beside, evaluation.examples and evaluation.examples.items]
    texts = set(_texts_in([read, evaluation.settings()]))
    if evaluation.task.option_name in _MAKE_TEXTS or not is_builtin(type(evaluation.task)):
        texts.add(_AWKWARD)
    if "prompt." in evaluation.task.reads:  # A prompt puts them among other words, and may cut them anywhere.
        texts |= {f"Text: {text}\n\n{text}\nAnswer: A" for text in texts}
        texts |= {"cut "} if result.get("truncated") else set()
    others = map(open_model, evaluation.task.other_models(evaluation.config))
    chats = evaluation.config.prompt.chat
    opened = request.opened()
    # A judge reads what the model wrote, which could be any text.
    return (not opened or _reads_alike(opened, texts, chats)) and all(
        _reads_alike(other, texts | ({_AWKWARD} if other.head == "vocabulary" else set()), other.head == "vocabulary")
        for other in others
    )


def _reads_alike(model: Pretrained, texts: set[str], chats: bool) -> bool:
    if not model.tokenizer_model or (in_file := as_in_file(model.tokenizer_model)) == model.tokenizer_model:
        return True
    now, then = tokenizer_of(model), tokenizer_of(dataclasses.replace(model, tokenizer_model=in_file))
    assert now and then
    for pair in (False, True) if model.head in ("sequence", "span") else (False,):
        if now.template(pair) != then.template(pair) or [*now.template_types(pair)] != [*then.template_types(pair)]:
            return False
    if chats and now.chat_template:
        messages = conversation(None, "A question", "An answer", "A question")
        new_ids, old_ids = (each.encode_marked(rendered(each, messages, True)) for each in (now, then))
        if not np.array_equal(new_ids, old_ids):
            return False
    for text in texts:
        if not np.array_equal(ids := now.encode(text), then.encode(text)):
            return False
        if model.head == "vocabulary" and now.decode(ids) != then.decode(ids):
            return False
    return True


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)
    elif not isinstance(value, int | float | None):
        yield _AWKWARD
