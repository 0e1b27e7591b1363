"""From a text or a conversation to the ids that a model reads, and from its ids back to text."""

import operator
from itertools import takewhile

from jaxformer.core.errors import UserError
from jaxformer.data.tokens import checked_ids
from jaxformer.inference.model import LoadedModel
from jaxformer.objectives.pieces import present
from jaxformer.objectives.seq2seq import Pair, framed_source
from jaxformer.tokenization.chat import generation_prompt
from jaxformer.tokenization.templates import DATE, USUAL_OPTIONS, ChatOptions, Messages, rendered
from jaxformer.tokenization.tokenizer import Ids


class Marked(str):
    """A text from a chat template. It spells its own special tokens, so none is added."""


def require_autoregressive(model: LoadedModel, what: str) -> None:
    if not model.is_autoregressive:
        has = f"a {model.config.head} head" if model.config.head != "vocabulary" else "an encoder that fills in masks"
        raise UserError(f"{what} needs an autoregressive language model, and {model.name} has {has}.")


def continues(model: LoadedModel) -> bool:
    """Whether it goes on with its prompt, as opposed to starting a text of its own."""
    return not (model.usage.ends_source or model.config.family.has_source)


def encode(model: LoadedModel, text: str) -> list[int]:
    return checked_ids(model.text.encode(text), model.text.vocab_size, "the text").tolist()


def prompt_ids(model: LoadedModel, text: str) -> list[int]:
    """A prompt's ids, with the special tokens that the model was trained to expect."""
    if isinstance(text, Marked):
        return model.text.encode_marked(text).tolist()
    ids = encode(model, text)
    return framed_source(ids, model.text) if model.usage.ends_source else [*model.text.template(False).before, *ids]


def pair_ids(model: LoadedModel, context: str, continuation: str) -> Pair:
    """Tokenises both as one text. A token that reaches across the join belongs to the continuation."""
    if not continues(model) or isinstance(context, Marked):
        return prompt_ids(model, context), encode(model, continuation)
    whole = prompt_ids(model, context + continuation)
    shared = sum(takewhile(bool, map(operator.eq, prompt_ids(model, context.rstrip()), whole)))
    return whole[:shared], whole[shared:]


def cut_prompt(model: LoadedModel, ids: Ids, room: int) -> Ids:
    """A source loses its end, as in training. A text that is to be continued loses its beginning."""
    if len(ids) <= room:
        return ids
    if continues(model):
        opening = [id_ for id_, given in zip(model.text.template(False).before, ids, strict=False) if id_ == given]
        opening = opening[: room - 1]
        return [*opening, *ids[len(ids) - room + len(opening) :]]
    closing = present(model.text.eos) if model.usage.ends_source else []
    return [*ids[: room - len(closing)], *closing]


def source_ids(model: LoadedModel, text: str, room: int | None) -> tuple[Ids, bool]:
    """A prompt's ids within `room`, and whether it was cut. A conversation loses its beginning, as in training."""
    ids = prompt_ids(model, text)
    if room is None or len(ids) <= room:
        return ids, False
    return ids[-room:] if isinstance(text, Marked) else cut_prompt(model, ids, room), True


def as_chat(
    model: LoadedModel, messages: Messages, open_reply: bool = True, options: ChatOptions = USUAL_OPTIONS
) -> Marked:
    """The conversation as the model's chat template renders it, up to the start of its reply."""
    if not model.text.chat_template:
        raise UserError(f"{model.name} has no chat template. Give it a plain prompt, without --chat or prompt.chat.")
    options = options._replace(date=options.date or model.usage.chat_date)
    if open_reply and model.usage.chats and not options.legacy:
        # It has not learnt to write a header that the template leaves out.
        return Marked(generation_prompt(model.text, messages, options))
    return Marked(rendered(model.text, messages, open_reply, options))


def date_used(model: LoadedModel, asked: str | None) -> dict[str, str]:
    """A result's entry for the day that `as_chat` gave the template, if a template of this model reads it."""
    templates = model.text.chat_template or "", *model.text.named_templates.values()
    reads_date = any("strftime_now" in template for template in templates)
    return {"chat_date": asked or model.usage.chat_date or DATE} if reads_date else {}


def conversation(system: str | None, *turns: str) -> list[dict[str, str]]:
    """The user's turns and the model's alternate."""
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages
