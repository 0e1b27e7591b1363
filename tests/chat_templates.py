"""Chat templates of the kinds that models come with, each with a record and the replies that should carry loss."""

from typing import NamedTuple

SPECIALS = ["<s>", "</s>", "<|open|>", "<|close|>", "<|ask|>", "<|say|>", "<|call|>", "<|done|>", "<pad>"]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water <é>", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


CHAT = turns("Hello", "the cat", "And you?", "the dog")
BRIEFED = [{"role": "system", "content": "Be brief."}, *CHAT]
THOUGHT = turns("3+4?", "<think>\nAdd.\n</think>\n\nSeven.", "Twice?", "<think>\nDouble.\n</think>\n\nFourteen.")
THOUGHT_APART = turns("3+4?", "Seven.", "Twice?", "Fourteen.")
THOUGHT_APART[1]["reasoning_content"], THOUGHT_APART[3]["thinking"] = "Add.", "Double."
CALLED = [
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "name": "tide", "content": "6:10"},
    {"role": "assistant", "content": "At ten past six."},
]


def tagged(body="{{ m.content }}", before="", opening="", after=""):
    return (
        before + "{% for m in messages %}<|open|>{{ m.role }}{{ '\\n' }}" + body + "<|close|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant{{ '\\n' }}" + opening + "{% endif %}" + after
    )


class Case(NamedTuple):
    template: str | dict[str, str]
    record: dict
    replies: list[str]
    cuts_thinking: bool = False  # Then transformers gives the prompt, and has no way to give the whole row.


CLOSED = ["the cat<|close|>", "the dog<|close|>"]
ENDED = ["the cat</s>", "the dog</s>"]
THINKING = ["<think>\nAdd.\n</think>\n\nSeven.<|close|>", "<think>\nDouble.\n</think>\n\nFourteen.<|close|>"]
OPENED = [reply.removeprefix("<think>\n") for reply in THINKING]
ANSWER = "{{ m.content.split('</think>')[-1].lstrip() }}"
OPENS = "{{ '<think>\\n' }}"
WITH_TOOLS = tagged(
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    "{% if m.role == 'tool' %}{{ m.name }}={% endif %}{{ m.content }}",
    "{% if tools is not none %}{{ tools | tojson(indent=1, sort_keys=true) }}{% endif %}",
)
CALLS = ['{"name": "tide", "arguments": {"port": "Brest"}}<|close|>', "At ten past six.<|close|>"]

CASES = {
    "tools": Case(WITH_TOOLS, {"messages": CALLED, "tools": TOOLS}, CALLS),
    "named": Case({"default": tagged(), "tool_use": WITH_TOOLS}, {"messages": CALLED, "tools": TOOLS}, CALLS),
    "tools before the last request": Case(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
        "{% if loop.revindex < 3 %}{{ tools | tojson }}{% endif %}<|ask|>{{ m.content }}<|say|>"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}",
        {"messages": CHAT, "tools": TOOLS},
        ENDED,
    ),
    "an end for calls and one for the last turn": Case(
        "{% for m in messages %}<|open|>{{ m.role }}:{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}<|call|>"
        "{% else %}{{ m.content }}{{ '<|done|>' if loop.last and m.role == 'assistant' else '<|close|>' }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|open|>assistant:{% endif %}",
        {"messages": CALLED},
        ["tide<|call|>", "At ten past six.<|done|>"],
    ),
    "documents": Case(
        tagged(before="{% for d in documents %}{% if loop.index > 1 %}{% break %}{% endif %}{{ d.text }}{% endfor %}"),
        {"messages": CHAT, "documents": [{"title": "A", "text": "Cats."}, {"title": "B", "text": "Dogs."}]},
        CLOSED,
    ),
    "date": Case(
        tagged(before="{{ bos_token }}{{ strftime_now('%d %b %Y') }}{{ pad_token }}"), {"messages": CHAT}, CLOSED
    ),
    "thinking only in the last turn": Case(
        tagged("{% if loop.last %}{{ m.content }}{% else %}" + ANSWER + "{% endif %}"), {"messages": THOUGHT}, THINKING
    ),
    "thinking cut": Case(tagged(ANSWER), {"messages": THOUGHT}, THINKING, True),
    "thinking cut and opened": Case(tagged(ANSWER, opening=OPENS), {"messages": THOUGHT}, OPENED, True),
    "thinking cut, from a field": Case(tagged(ANSWER, opening=OPENS), {"messages": THOUGHT_APART}, OPENED, True),
    "thinking opened, and none given": Case(tagged(ANSWER, opening=OPENS), {"messages": CHAT}, CLOSED),
    "thinking in a field": Case(
        field := tagged(
            "{% if loop.last and m.role == 'assistant' %}{{ '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' }}"
            "{% endif %}{{ m.content }}",
            opening=OPENS,
        ),
        {"messages": THOUGHT_APART},
        OPENED,
    ),
    "thinking in the content, for a field": Case(field, {"messages": THOUGHT[:2]}, OPENED[:1], True),
    "thinking turned off": Case(
        tagged(
            "{% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}",
            opening="{% if enable_thinking is false %}<think></think>{% endif %}",
        ),
        {"messages": CHAT, "chat_template_kwargs": {"enable_thinking": False}},
        CLOSED,
    ),
    "system merged, and trimming": Case(
        "{% set ns = namespace(system='') %}{% for m in messages %}\n  {% if m.role == 'system' %}\n"
        "{% set ns.system = m.content ~ ' ' %}{% elif m.role == 'user' %}"
        "<|ask|>{{ ns.system ~ m.content | trim }}<|say|>"
        "{% set ns.system = '' %}{% else %}{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
        {"messages": [BRIEFED[0], *turns(" Hello\n", "\nthe cat ", "And you? ", " the dog\n")]},
        ENDED,
    ),
    "system refused": Case(
        tagged(before="{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"),
        {"messages": CHAT},
        CLOSED,
    ),
    "generation tag": Case(
        tagged("{%-  generation  -%}\n {% set seen = 1 %}{{ m.content }}\n{%- endgeneration %}{{ seen }}"),
        {"messages": BRIEFED},
        CLOSED,
    ),
    "a document's end after the last turn": Case(
        tagged(after="{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"), {"messages": BRIEFED}, CLOSED
    ),
    "no generation prompt": Case(
        "{% for m in messages %}<|open|>{{ m.role }}:{{ m.content }}<|close|>{% endfor %}", {"messages": CHAT}, CLOSED
    ),
    "always a generation prompt": Case(
        "{% for m in messages %}<|open|>{{ m.role }}:{{ m.content }}<|close|>{% endfor %}<|open|>assistant:",
        {"messages": CHAT},
        CLOSED,
    ),
    "always a header of one token": Case(
        "{% for m in messages %}{{ '<|ask|>' if m.role == 'user' else '<|say|>' }}{{ m.content }}<|close|>"
        "{% endfor %}<|say|>",
        {"messages": CHAT},
        CLOSED,
    ),
    "a token across the join": Case(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}",
        {"messages": CHAT},
        [f" {reply}" for reply in ENDED],
    ),
}
