"""A conversation as data sets spell it, in the one form that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.core.values import literal
from jaxformer.data.cells import spelt
from jaxformer.tokenization.templates import REASONING

Message = dict[str, Any]
UNLEARNT = {"weight": 0}  # OpenAI's mark of a reply that is only context.
ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool", "ipython")}
ROLES |= {"human": "user", "gpt": "assistant"}
FOR_TEMPLATE = ("tools", "documents", "chat_template_kwargs")  # A record's fields that the chat template is given.
WHOLE = "whole record"  # The role that holds every field of a record, for rewards to read.
_READ_HERE = ("role", "from", "content", "value", "weight")


def messages_of(value: Any) -> list[Message]:
    """From `role` and `content`, or ShareGPT's `from` and `value`. Raises ValueError with the rest of a sentence."""
    if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
        raise ValueError(f'must hold a list such as [{{"role": "user", "content": "Hello"}}], not {str(value)[:40]!r}.')
    messages = []
    for number, each in enumerate(value, 1):
        fields = {name.casefold(): value for name, value in each.items()}
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
        if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        if str(role).strip().casefold() not in ROLES:
            raise ValueError(f"has the role {role!r} in message {number}. The roles are: {', '.join(ROLES)}.")
        message: Message = {"role": ROLES[str(role).strip().casefold()]}
        # Any other key is the template's to read. A table fills in those that a message lacks with nulls.
        rest = {name: x for name, x in each.items() if name.casefold() not in _READ_HERE and x not in (None, "", [])}
        if "tool_calls" in rest:
            rest["tool_calls"] = _objects(rest["tool_calls"], f"has tool_calls in message {number} that")
        only_calls = content is None and "tool_calls" in rest
        is_result = message["role"] in ("tool", "ipython") and content is not None
        if not (isinstance(content, str) or only_calls or is_result):
            raise ValueError(f"has something other than text in message {number}. Write it out as its content.")
        message |= ({} if only_calls else {"content": content}) | rest
        messages.append(message | (UNLEARNT if literal(str(fields.get("weight"))) == 0 else {}))
    return messages


def text_of(message: Mapping[str, Any]) -> str:
    """All that a message says: its thinking, its content and its calls."""
    thinking = next((message[key] for key in REASONING if message.get(key)), None)
    parts = filter(None, (thinking, message.get("content"), message.get("tool_calls")))
    return "\n".join(x if isinstance(x, str) else json.dumps(x, ensure_ascii=False, default=str) for x in parts)


def template_variables(record: Mapping[str, Any]) -> dict[str, Any]:
    """What a record gives the chat template beside its messages. Each field may be JSON text."""
    variables = _parsed(record.get("chat_template_kwargs")) or {}
    if not isinstance(variables, Mapping) or variables.keys() & {"messages", "add_generation_prompt"}:
        raise UserError(f'chat_template_kwargs must be like {{"enable_thinking": false}}, not {str(variables)[:40]!r}.')
    variables = {name: value for name, value in variables.items() if value is not None}
    for name in ("tools", "documents"):
        # Some templates announce tools even for an empty list.
        if value := _parsed(variables.pop(name, None) or record.get(name)):
            if name == "documents" and isinstance(value, list):
                value = [{"text": each} if isinstance(each, str) else each for each in value]
            try:
                variables[name] = _objects(value, name)
            except ValueError as error:
                raise UserError(f"{error} To leave a file's out, set --config.data.fields.{name}=-.") from None
    return variables


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return spelt(value.strip())


def _objects(value: Any, subject: str) -> list[Any]:
    value = _parsed(value)
    objects = [_parsed(each) for each in (value if isinstance(value, list | tuple) else [value])]
    if not all(isinstance(each, Mapping) for each in objects):
        raise ValueError(f"{subject} must be a list of JSON objects, not {str(value)[:40]!r}.")
    return objects


def _bare(message: Message) -> Message:
    return {key: value for key, value in message.items() if key in _READ_HERE}


def turns_of(value: Any) -> str | list[Message]:
    """A text or a conversation, which a table's cell spells as a list."""
    if isinstance(value, str) and value.startswith("[{") and isinstance(listed := spelt(value), list):
        value = (
            listed if all(isinstance(each, Mapping) and {"role", "from"} & each.keys() for each in listed) else value
        )
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, list) and any(isinstance(each, Mapping) for each in value):
        return messages_of(value)
    if type(value) not in (str, int, float, type(None)) and not isinstance(value, str):
        raise ValueError(f"must hold one text or a list of messages, but it holds {str(value)[:40]!r}.")
    return "" if value is None else str(value)


def as_conversation(record: dict[str, Any], legacy: bool = False) -> dict[str, Any]:
    """Any form as "messages", with their "opening", and with "chosen" and "rejected" as texts that may follow them.

    "replies" has those two as messages, if they are more than content. "variables" are for the chat template.
    """
    if legacy:
        record = {
            name: list(map(_bare, value)) if isinstance(value, list) and name != "history" else value
            for name, value in record.items()
            if name not in FOR_TEMPLATE
        }
    whole, prompt = record.get("messages"), record.get("prompt", "")
    if not (whole or "response" in record or "chosen" in record):
        return record
    asked = "\n\n".join(part for part in (prompt, record.get("context")) if isinstance(part, str) and part.strip())
    messages = whole or [
        *_history(record.get("history")),
        *([each | UNLEARNT for each in prompt] if isinstance(prompt, list) else []),
        *([{"role": "user", "content": asked}] if asked else []),
    ]
    replies: dict[str, Any] = {}
    if "chosen" in record:
        before = messages[:-1] if whole and whole[-1]["role"] == "assistant" else messages
        (*messages, chosen), (*other, rejected) = (_with(before, record[side]) for side in ("chosen", "rejected"))
        if not messages:
            raise UserError("the record has no prompt. Name one with --config.data.fields.prompt=NAME.")
        if list(map(_bare, messages)) != list(map(_bare, other)) or {chosen["role"], rejected["role"]} != {"assistant"}:
            raise UserError("chosen and rejected must each end with the assistant's reply, after the same messages.")
        replies = {"chosen": text_of(chosen), "rejected": text_of(rejected)}
        if chosen != _bare(chosen) or rejected != _bare(rejected):
            replies["replies"] = {"chosen": chosen, "rejected": rejected}
    elif whole and whole[-1]["role"] == "assistant":
        if record.get("response") not in (None, "", whole[-1].get("content"), whole[-1:], [_bare(whole[-1])]):
            raise UserError(
                "its messages end with one reply, and its response is another. Leave one out with"
                " --config.data.fields.messages=- or --config.data.fields.response=-."
            )
    elif record.get("response"):
        messages = _with(messages, record["response"])
    if record.get("system", "").strip() and [each["role"] for each in messages[:1]] != ["system"]:
        messages = [{"role": "system", "content": record["system"]}, *messages]
    opening = next((each.get("content", "") for each in messages if each["role"] == "user"), "")
    variables = template_variables(record)
    return {"opening": opening, "messages": messages} | replies | ({"variables": variables} if variables else {})


def as_prompt(record: dict[str, Any], whole: Mapping[str, Any]) -> dict[str, Any]:
    """A request to reply to, with the file's `whole` record. A closing reply is no part of it, and is its answer."""
    conversation, given = as_conversation(record | {"response": ""}), record.get("answers")
    *earlier, last = conversation["messages"] or [{"role": "assistant"}]
    messages = earlier if last["role"] == "assistant" else [*earlier, last]
    if not messages or messages[-1]["role"] in ("system", "assistant"):
        raise UserError("the record has no request to reply to. Name one with --config.data.fields.prompt=NAME.")
    if given in (None, "") and last["role"] == "assistant":
        given = last.get("content")
    found = {"messages": messages, "prompt": text_of(messages[-1]), "answers": _answers(given), WHOLE: dict(whole)}
    return record | {"variables": {}} | conversation | found


def _answers(value: Any) -> list[str]:
    """A list of texts gives several right answers, as SQuAD does. Anything else is one."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*['"]""", value):  # Such a list in a table's cell.
        value = spelt(value)
    if isinstance(value, Mapping):
        value = value.get("text", value)
    elif isinstance(value, list) and value and all(isinstance(each, Mapping) and "content" in each for each in value):
        value = value[-1]["content"]
    is_several = isinstance(value, list) and all(isinstance(each, str) for each in value)
    texts = value if is_several else [] if value is None else [value]
    texts = [x if isinstance(x, str) else json.dumps(x, ensure_ascii=False, default=str) for x in texts]
    return [str(text) for text in texts if text.strip()]


def _with(before: list[Message], reply: str | list[Message]) -> list[Message]:
    """A reply that is itself a conversation either continues the prompt or includes it."""
    if isinstance(reply, str):
        return [*before, {"role": "assistant", "content": reply}]
    said, replied = ([text_of(each) for each in turns if each["role"] != "system"] for turns in (before, reply))
    repeats = reply[0]["role"] != "assistant" and (len(said) < 2 or replied[: len(said)] == said)
    return reply if repeats else before + reply


def _history(pairs: Any) -> list[Message]:
    """Alpaca's earlier turns."""
    pairs = literal(pairs) if isinstance(pairs := spelt(pairs), str) else pairs
    if pairs and not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise UserError(f'its history must be like [["a request", "its reply"]], but it is {str(pairs)[:40]!r}.')
    return [
        {"role": role, "content": str(text)}
        for pair in pairs or ()
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
