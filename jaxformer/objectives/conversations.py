"""The fields in which a record may give a request and its replies. `data.messages` makes one form of them."""

from jaxformer.data.records import Role

_CHATS = ("messages", "conversations", "conversation")
# Beside an instruction, a field called "prompt" has usually been through another project's template.
_PROMPT = Role("prompt", ("instruction", "prompt", "question", "query"), "turns", unless=("input", *_CHATS))
_BESIDE = (
    Role("context", ("input", "context"), required=False),
    Role("system", ("system", "system_prompt"), required=False),
    Role("history", ("history",), "any", required=False),
    Role("messages", _CHATS, "chat", required=False),
)
OF_DEMONSTRATIONS = (
    _PROMPT,
    *_BESIDE,
    Role("response", ("response", "output", "completion", "answer"), "turns", unless=_CHATS),
)
OF_PREFERENCES = (
    _PROMPT._replace(unless=(*_PROMPT.unless, "chosen")),
    *_BESIDE,
    Role("chosen", ("chosen",), "turns"),
    Role("rejected", ("rejected",), "turns"),
)
