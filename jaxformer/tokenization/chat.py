"""Conversations as a chat template writes them, and which of their tokens are the model's replies."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxformer.core.errors import UserError
from jaxformer.tokenization.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
_STAND_IN = "\N{OBJECT REPLACEMENT CHARACTER}"


def plain_template(tokenizer: Tokenizer, closes_prompt: bool) -> str:
    """For a model that has none. An encoder's input is closed by the end token, as in its pretraining."""
    opening, end = tokenizer.show(tokenizer.template(False).before), "\n\n"
    if tokenizer.eos is not None:
        end = tokenizer.show([tokenizer.eos])
    opening, closing, end = (f"{{{{ {json.dumps(x)} }}}}" if x else "" for x in (opening, end * closes_prompt, end))
    return (
        opening + "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
        '{% if message.role == "assistant" %}' + end + '{% else %}{{ "\\n\\n" }}{% endif %}{% endfor %}'
        "{% if add_generation_prompt %}Assistant:" + closing + "{% endif %}"
    )


def rendered(tokenizer: Tokenizer, messages: Messages, open_reply: bool) -> str:
    if not all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages):
        raise UserError('A conversation is a list of messages such as {"role": "user", "content": "Hello"}.')
    plain = [{**each, "content": _unmarked(tokenizer, each["content"])} for each in messages]
    roles = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    names = {name: tokenizer.show([id_]) for name, id_ in roles.items() if id_ is not None}
    names |= {name: value for name, value in tokenizer.settings.items() if name.endswith("_token")}
    try:
        return _compiled(tokenizer.chat_template or "").render(
            messages=plain, add_generation_prompt=open_reply, **names
        )
    except jinja2.TemplateError as error:
        raise UserError(f"The chat template refuses this conversation: {error}") from None


def _unmarked(tokenizer: Tokenizer, content: Any) -> Any:
    """A message is a text, or a list of parts such as an image and a text."""
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        return [{key: tokenizer.unmarked(str(value)) for key, value in part.items()} for part in content]
    return tokenizer.unmarked(str(content))


def exchange(tokenizer: Tokenizer, messages: Messages) -> tuple[list[int], list[int]]:
    """The ids that the model is given before the last message, exactly as in generation, and those of that message.

    The reply is what the template adds for it, up to its end token, so the template needs no markers.
    """
    before, whole = rendered(tokenizer, messages[:-1], True), rendered(tokenizer, messages, False)
    prompt, ids = (tokenizer.encode_marked(text).tolist() for text in (before, whole))
    if ids[: len(prompt)] == prompt:
        reply = ids[len(prompt) :]
    elif whole.startswith(before):  # A token reaches across the join.
        reply = tokenizer.encode_marked(whole[len(before) :]).tolist()
    else:  # The template writes a past reply in another way than it asks for one.
        shell = rendered(tokenizer, [*messages[:-1], {"role": "assistant", "content": _STAND_IN}], False)
        text = tokenizer.unmarked(messages[-1]["content"]) + shell.partition(_STAND_IN)[2]
        reply = tokenizer.encode_marked(text).tolist()
    if end_token(tokenizer) is None:
        return prompt, reply if tokenizer.eos is None else [*reply, tokenizer.eos]
    return prompt, reply[: np.flatnonzero(tokenizer.is_special(np.array(reply))).max(initial=-1) + 1] or reply


@lru_cache(8)
def end_token(tokenizer: Tokenizer) -> int | None:
    """The special token that the template closes a reply with. A template that loses a message is refused."""
    asked, said = {"role": "user", "content": "(asked)"}, {"role": "assistant", "content": "(said)"}
    _, found, after = rendered(tokenizer, [asked, said], False).partition(said["content"])
    if not found or asked["content"] not in rendered(tokenizer, [asked], True):
        raise UserError(
            f"The chat template does not write the messages' content: it begins {str(tokenizer.chat_template)[:60]!r}."
            " tokenizer.chat_template is the template's own text, and reads each message's `role` and `content`."
        )
    ids = tokenizer.encode_marked(after)
    return next(map(int, ids[tokenizer.is_special(ids)][::-1]), None)


@lru_cache(8)
def _compiled(template: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # A template comes with a downloaded model, so it runs in a sandbox. It is given no date, which would vary.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals["raise_exception"] = refuse
    for tag in ("generation", "endgeneration"):  # They only mark the model's turns.
        for spelling in (f"{{% {tag} %}}", f"{{%- {tag} %}}", f"{{% {tag} -%}}", f"{{%- {tag} -%}}"):
            template = template.replace(spelling, spelling.replace(tag, "if true" if tag == "generation" else "endif"))
    return environment.from_string(template)
