"""The fields in which a record may give a request and its replies. `data.messages` makes one form of them."""

from jaxformer.data.messages import FOR_TEMPLATE
from jaxformer.data.records import Record, Role
from jaxformer.objectives.task import Task
from jaxformer.tokenization.chat import exchange
from jaxformer.tokenization.templates import ChatOptions, Messages

_CHATS = ("messages", "conversations", "conversation")
# Beside an instruction, a field called "prompt" has usually been through another project's template.
PROMPT = Role("prompt", ("instruction", "prompt", "question", "query"), "turns", unless=("input", *_CHATS))
TEMPLATE_ROLES = tuple(Role(name, (name,), "any", required=False) for name in FOR_TEMPLATE)
BESIDE_PROMPT = (
    Role("context", ("input", "context"), required=False),
    Role("system", ("system", "system_prompt"), required=False),
    Role("history", ("history",), "any", required=False),
    Role("messages", _CHATS, "chat", required=False),
    *TEMPLATE_ROLES,
)
OF_DEMONSTRATIONS = (
    PROMPT,
    *BESIDE_PROMPT,
    Role("response", ("response", "output", "completion", "answer"), "turns", unless=_CHATS),
)
OF_PREFERENCES = (
    PROMPT._replace(unless=(*PROMPT.unless, "chosen")),
    *BESIDE_PROMPT,
    Role("chosen", ("chosen",), "turns"),
    Role("rejected", ("rejected",), "turns"),
)


def exchange_in(task: Task, record: Record, messages: Messages) -> tuple[list[int], list[int]]:
    """The ids before the last of these messages and those of it, with the record's tools and the run's date."""
    data = task.config.data
    options = ChatOptions(record.get("variables", {}), data.chat_date, data.chat_rules == "legacy")
    return exchange(task.tokenizer, messages, options, apart=task.config.model.family.has_source)
