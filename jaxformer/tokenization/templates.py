"""Runs a chat template, with all that transformers gives one."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, nodes, parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxformer.core.errors import UserError, warn_once
from jaxformer.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
# Fixed, so that no stored result depends on the day. Llama 3's templates fall back on this date without a clock.
DATE = "2024-07-26"
REASONING = ("reasoning_content", "thinking", "reasoning")  # A message's thinking, under the names that it may have.
_FAILURES = (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError)
_THINKING_TAGS = (
    *((f"<{name}>", f"</{name}>") for name in ("think", "thinking", "seed:think", "thought", "reasoning")),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)


class ChatOptions(NamedTuple):
    variables: Mapping[str, Any] = {}  # For the template: tools, documents, and others such as enable_thinking.
    date: str | None = None
    legacy: bool = False  # data.chat_rules=legacy


USUAL_OPTIONS = ChatOptions()


def check_date(date: str, field: str) -> None:
    try:
        datetime.fromisoformat(date)
    except ValueError:
        raise UserError(f"{field} must be a date such as 2025-03-31, not {date!r}.") from None


def template_of(tokenizer: Tokenizer, options: ChatOptions = USUAL_OPTIONS) -> str:
    """Of a model's several templates, a conversation with tools gets "tool_use"."""
    if options.variables.get("tools") and not tokenizer.given_template and "tool_use" in tokenizer.named_templates:
        return tokenizer.named_templates["tool_use"]
    return tokenizer.chat_template or ""


def thinking_tags(template: str) -> tuple[str, str] | None:
    """What opens and closes the thinking, if this is a reasoning model's template."""
    return next((tags for tags in _THINKING_TAGS if tags[0] in template or tags[1] in template), None)


def rendered(tokenizer: Tokenizer, messages: Messages, open_reply: bool, options: ChatOptions = USUAL_OPTIONS) -> str:
    """The text of apply_chat_template. A special token that the caller's texts spell stays text."""
    if not all(
        isinstance(each, Mapping) and "role" in each and each.keys() & {"content", "tool_calls", *REASONING}
        for each in messages
    ):
        raise UserError('A conversation is a list of messages such as {"role": "user", "content": "Hello"}.')
    template = template_of(tokenizer, options)
    variables = _special_tokens(tokenizer, options.legacy)
    if not options.legacy:
        now = datetime.fromisoformat(options.date or DATE)
        variables |= {"tools": None, "documents": None, "strftime_now": lambda format: now.strftime(format)}
    for name, value in options.variables.items():
        variables[name] = value if name.endswith("_token") else _unmarked(tokenizer, value)
        if name not in template:
            warn_once(logger, f"The chat template does not read `{name}`, so the model will not see what was given.")
    tags = None if options.legacy else thinking_tags(template)
    variables["messages"] = plain = [_message(tokenizer, each, tags) for each in messages]
    for each in plain if _reads_only_parts(template) else ():
        if isinstance(each.get("content"), str):
            each["content"] = [{"type": "text", "text": each["content"]}]
    try:
        return _compiled(template).render(variables, add_generation_prompt=open_reply)
    except _FAILURES as error:
        raise UserError(f"The chat template refuses this conversation: {error}") from None


@lru_cache(8)
def _reads_only_parts(template: str) -> bool:
    """A template for images may write a content only if it is a list of parts."""

    def writes(content: Any) -> bool:
        try:
            return "(asked)" in _compiled(template).render(messages=[{"role": "user", "content": content}])
        except _FAILURES:
            return False

    return not writes("(asked)") and writes([{"type": "text", "text": "(asked)"}])


def _special_tokens(tokenizer: Tokenizer, legacy: bool) -> dict[str, Any]:
    named = {name: value for name, value in tokenizer.settings.items() if name.endswith("_token")}
    roles = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    if tokenizer.settings and not (legacy or tokenizer.template(False).before):
        del roles["bos_token"]  # It is only our separator, of which transformers knows nothing.
    return {name: tokenizer.show([id_]) for name, id_ in roles.items() if id_ is not None} | named


def _message(tokenizer: Tokenizer, message: Mapping[str, Any], tags: tuple[str, str] | None) -> dict[str, Any]:
    plain = {key: _unmarked(tokenizer, value) for key, value in message.items() if value is not None}
    if isinstance(plain.get("content"), int | float):
        plain["content"] = str(plain["content"])
    if tags and plain["role"] == "assistant" and isinstance(plain.get("content"), str):
        for tag in tags:  # They are the model's own, and may be special tokens.
            plain["content"] = plain["content"].replace(tokenizer.unmarked(tag), tag)
    thinking = next((plain[key] for key in REASONING if key in plain), None)
    return plain if thinking is None else {"thinking": thinking} | plain | {"reasoning_content": thinking}


def _unmarked(tokenizer: Tokenizer, value: Any) -> Any:
    """Only JSON's types reach a template, since the sandbox would let it call the methods of any other."""
    if isinstance(value, Mapping):
        return {_unmarked(tokenizer, key): _unmarked(tokenizer, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_unmarked(tokenizer, each) for each in value]
    return value if type(value) in (int, float, bool, type(None)) else tokenizer.unmarked(str(value))


class _GenerationTag(ext.Extension):
    """{% generation %} only marks the model's turns, which `exchange` finds in any template."""

    tags = {"generation"}

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


@lru_cache(8)
def _compiled(template: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    # A template comes with a downloaded model, so it runs in a sandbox.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = refuse
    return environment.from_string(template)
