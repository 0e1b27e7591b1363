"""Which tokens of a conversation are the model's replies, whatever its chat template."""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.tokenization.templates import (
    REASONING,
    USUAL_OPTIONS,
    ChatOptions,
    Messages,
    rendered,
    template_of,
    thinking_tags,
)
from jaxformer.tokenization.thinking import STAND_IN, joined, thinking_apart, thinking_of, without_opening
from jaxformer.tokenization.tokenizer import Tokenizer

_ASKED, _SAID = {"role": "user", "content": "(asked)"}, {"role": "assistant", "content": STAND_IN}
_TOOL = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
_GIVEN = {"tools": [{"type": "function", "function": _TOOL}], "documents": [{"title": "", "text": ""}]}


def plain_template(tokenizer: Tokenizer, closes_prompt: bool) -> str:
    """For a model that has none. An encoder's input is closed by the end token, as in its pretraining."""
    opening, end = tokenizer.show(tokenizer.template(False).before), "\n\n"
    if tokenizer.eos is not None:
        end = tokenizer.show([tokenizer.eos])
    opening, closing, end = (f"{{{{ {json.dumps(x)} }}}}" if x else "" for x in (opening, end * closes_prompt, end))
    return (
        opening + '{% if tools %}Tools: {{ tools | tojson }}{{ "\\n\\n" }}{% endif %}'
        '{% if documents %}Documents: {{ documents | tojson }}{{ "\\n\\n" }}{% endif %}'
        "{% for message in messages %}{{ message.role | capitalize }}: "
        "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
        "{{ message.content }}{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
        '{% if message.role == "assistant" %}' + end + '{% else %}{{ "\\n\\n" }}{% endif %}{% endfor %}'
        "{% if add_generation_prompt %}Assistant:" + closing + "{% endif %}"
    )


def exchange(
    tokenizer: Tokenizer, messages: Messages, options: ChatOptions = USUAL_OPTIONS, apart: bool = False
) -> tuple[list[int], list[int]]:
    """The ids that the model is given before the last message, as in generation, and those of that message.

    The reply is what the template adds for it, up to its end token, so the template needs no markers. A token that
    reaches across the join belongs to the reply, unless the model reads the prompt `apart` from it.
    """
    if options.legacy:
        return _legacy_exchange(tokenizer, messages, options)
    before, after = _prompt_and_reply(tokenizer, messages, options)
    end, surplus = _ending(tokenizer, template_of(tokenizer, options))
    after = after.removesuffix(surplus)
    prompt, ids = (tokenizer.encode_marked(text).tolist() for text in (before, before + after))
    shared = _shared(prompt, ids)
    if apart and shared < len(prompt):
        reply = tokenizer.encode_marked(after).tolist()
    else:
        prompt, reply = ids[:shared], ids[shared:]
    return prompt, reply if end is not None or tokenizer.eos is None else [*reply, tokenizer.eos]


def generation_prompt(tokenizer: Tokenizer, messages: Messages, options: ChatOptions) -> str:
    """The text before a reply. It ends with the reply's header, also if the template ignores add_generation_prompt."""
    before = rendered(tokenizer, messages, True, options)
    if before != rendered(tokenizer, messages, False, options):
        return before
    head, found, _ = rendered(tokenizer, [*messages, _SAID], False, options).rpartition(STAND_IN)
    head = without_opening(head, thinking_tags(template_of(tokenizer, options))).rstrip(" ")
    return head if found and head.startswith(before) and head[len(before) :].strip() else before


def _prompt_and_reply(tokenizer: Tokenizer, messages: Messages, options: ChatOptions) -> tuple[str, str]:
    tags = thinking_tags(template_of(tokenizer, options))
    *earlier, message = messages

    def with_reply(reply: Mapping[str, Any]) -> str:
        return rendered(tokenizer, [*earlier, reply], False, options)

    before, whole = generation_prompt(tokenizer, earlier, options), with_reply(message)
    if tags and (last := thinking_apart(message, tags)) != message:
        # A template that takes thinking only from a field would put an empty block before the content's own.
        as_field = with_reply(last)
        if as_field.count(tags[1]) < whole.count(tags[1]) and as_field != with_reply(last | dict.fromkeys(REASONING)):
            return _prompt_and_reply(tokenizer, [thinking_apart(each, tags) for each in messages], options)
    if message.get("tool_calls") and whole == with_reply({"content": ""} | dict(message) | {"tool_calls": None}):
        raise UserError("the chat template does not write tool_calls. Set a tokenizer.chat_template that does.")
    header = without_opening(before, tags)
    if whole.startswith(header):
        reply = whole[len(header) :]
    else:  # The template writes the earlier turns, or the header, in another way once there is a reply.
        head = without_opening(with_reply(_SAID).rpartition(STAND_IN)[0], tags)
        reply = whole[_shared(head, whole) :]
    if not tags:
        return before, reply
    if thinking := thinking_of(message, tags):
        block, other = thinking
        if with_reply(other) == whole:  # The template cuts the thinking out, as it should from an earlier turn.
            start, stop = map(re.escape, tags)
            reply = tokenizer.unmarked(block) + re.sub(rf"^\s*(({start})?\s*{stop})?\s*", "", reply)
            for tag in tags:
                reply = reply.replace(tokenizer.unmarked(tag), tag)
    return joined(header, before[len(header) :], reply, tags)


def end_token(tokenizer: Tokenizer, legacy: bool = False) -> int | None:
    """The special token that the template closes a reply with. A template that loses a message is refused."""
    if not legacy:
        return _ending(tokenizer, template_of(tokenizer))[0]
    ids = tokenizer.encode_marked(_closing(tokenizer, ChatOptions(legacy=True)))
    return next(map(int, ids[tokenizer.is_special(ids)][::-1]), None)


def _closing(tokenizer: Tokenizer, options: ChatOptions) -> str:
    """What the template writes after the content of a conversation's last reply."""
    _, found, after = rendered(tokenizer, [_ASKED, _SAID], False, options).partition(STAND_IN)
    if not found or _ASKED["content"] not in rendered(tokenizer, [_ASKED], True, options):
        raise UserError(
            f"The chat template does not write the messages' content: it begins {str(tokenizer.chat_template)[:60]!r}."
            " tokenizer.chat_template is the template's own text, and reads each message's `role` and `content`."
        )
    return after


@lru_cache(8)
def _ending(tokenizer: Tokenizer, template: str) -> tuple[int | None, str]:
    """A reply's end token, and the text after it, such as a line break, the next header or the end of a document."""
    needed = {name: value for name, value in _GIVEN.items() if name in template}
    options = ChatOptions(needed if template != template_of(tokenizer) else {})
    try:
        last = _closing(tokenizer, options)
    except UserError:  # It may not do without tools or documents.
        last = _closing(tokenizer, options := ChatOptions(needed))
    within = rendered(tokenizer, [_ASKED, _SAID, _ASKED], False, options).partition(STAND_IN)[2]
    names = sorted((name for name, id_ in tokenizer.specials.items() if id_ != tokenizer.unknown), key=len)
    found = list(re.finditer("|".join(map(re.escape, names[::-1])) or "(?!)", last))
    shared = _shared(last, within) if within else len(last)
    # What only the last turn gets is no part of a reply, unless it is the reply's one end, or takes that end's place.
    ends = [each for each in found if each.end() <= shared]
    if not ends and found and not rendered(tokenizer, [_ASKED], True, options).endswith(last[found[0].start() :]):
        ends = found[:1]
    if not ends:
        return None, last[min([shared, *(each.start() for each in found)]) :]
    if len(ends) > 1 and last[ends[-1].end() : found[-1].start() if found != ends else None].strip():
        ends.pop()  # A role's name follows, so it opens a header.
    end = next((each for each in ends if tokenizer.specials[each[0]] == tokenizer.eos), None)
    if end is None:
        adjacent = takewhile(lambda pair: pair[0].end() == pair[1].start(), pairwise(ends))
        end = ends[len(list(adjacent))]
    return tokenizer.specials[end[0]], last[end.end() :]


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of their common beginning."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def _legacy_exchange(tokenizer: Tokenizer, messages: Messages, options: ChatOptions) -> tuple[list[int], list[int]]:
    """The targets that a stored run began with."""
    before, whole = rendered(tokenizer, messages[:-1], True, options), rendered(tokenizer, messages, False, options)
    prompt, ids = (tokenizer.encode_marked(text).tolist() for text in (before, whole))
    if ids[: len(prompt)] == prompt:
        reply = ids[len(prompt) :]
    elif whole.startswith(before):
        reply = tokenizer.encode_marked(whole[len(before) :]).tolist()
    else:
        shell = rendered(tokenizer, [*messages[:-1], _SAID], False, options)
        text = tokenizer.unmarked(messages[-1]["content"]) + shell.partition(STAND_IN)[2]
        reply = tokenizer.encode_marked(text).tolist()
    if end_token(tokenizer, legacy=True) is None:
        return prompt, reply if tokenizer.eos is None else [*reply, tokenizer.eos]
    return prompt, reply[: np.flatnonzero(tokenizer.is_special(np.array(reply))).max(initial=-1) + 1] or reply
