"""A reasoning model's thinking, which templates cut from replies, open in prompts, or take from a field."""

from collections.abc import Mapping
from typing import Any

from jaxformer.tokenization.templates import REASONING

STAND_IN = "\N{OBJECT REPLACEMENT CHARACTER}"  # In place of a text, to see what a template does with it.


def without_opening(text: str, tags: tuple[str, str] | None) -> str:
    """Without the thinking that a template opens at the end of a header, or opens and closes."""
    if not tags:
        return text
    for tag in tags[::-1]:
        text = text.rstrip().removesuffix(tag) if text.rstrip().endswith(tag) else text
    return text


def thinking_of(message: Mapping[str, Any], tags: tuple[str, str]) -> tuple[str, dict[str, Any]] | None:
    """A reply's thinking between its tags, and the same reply with other thinking."""
    (start, stop), content = tags, message.get("content")
    if apart := next((message[key] for key in REASONING if message.get(key)), None):
        return f"{start}\n{str(apart).strip()}\n{stop}\n\n", dict(message) | dict.fromkeys(REASONING, STAND_IN)
    if not (isinstance(content, str) and stop in content):
        return None
    thought, _, answer = content.rpartition(stop)
    block = content[: len(content) - len(answer.lstrip())].lstrip()
    other = dict(message) | {"content": thought + STAND_IN + stop + answer}
    return block if start in thought else f"{start}\n{block}", other


def thinking_apart(message: Mapping[str, Any], tags: tuple[str, str]) -> dict[str, Any]:
    """A reply with the thinking that its content begins with as its reasoning_content."""
    thought, found, answer = str(message.get("content")).partition(tags[1])
    if not found or message["role"] != "assistant" or any(message.get(key) for key in REASONING):
        return dict(message)
    thought = thought.strip().removeprefix(tags[0]).strip()
    return dict(message) | {"reasoning_content": thought, "content": answer.lstrip()}


def joined(header: str, opening: str, reply: str, tags: tuple[str, str]) -> tuple[str, str]:
    """The prompt and the reply, such that the thinking is opened once. `opening` is what generation puts between."""
    start, stop = tags
    if reply.startswith(opening):
        return header + opening, reply[len(opening) :]
    thought, found, answer = reply.partition(stop)
    thinks = found and thought.strip().removeprefix(start)
    if stop in opening:  # The prompt asks for no thinking, and holds unless the reply has some.
        return (header, reply) if thinks else (header + opening, answer.lstrip() if found else reply)
    if thinks or (found and start not in thought):
        return header + opening, reply.lstrip().removeprefix(start).lstrip()
    if found:  # As the template asks for a reply with no thinking.
        return header + thought + stop, answer
    return header, reply  # An answer with no thinking must not be learnt as if it were thinking.
