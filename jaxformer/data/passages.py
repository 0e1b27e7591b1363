"""Sentences, and the prompt that shows passages to a model. Training on citations and answering share them."""

import html
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

DECLINED = "I do not know."
CITATION = re.compile(r"\[(\d{1,4}(?:, ?\d{1,4})*)\]")
_END = re.compile(r"[.!?][\"'\u201d\u2019)*_]*\s+(?=[^a-z\s\d$\u00a3\u20ac])|[\u3002\uff01\uff1f]")
_SHORTENED = re.compile(r"(?:(?:^|[\s.(])(?:[A-Za-z]|Mr|Mrs|Ms|Dr|No|St|Inc|vs|approx)|^\d+)$")


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """Spans that cover the text. None ends at an initial or a common abbreviation, or before a number ("max. 40")."""
    ends = [
        found.end()
        for found in _END.finditer(text)
        if found[0][0] != "." or not _SHORTENED.search(text, max(found.start() - 8, 0), found.start())
    ]
    return [(start, stop) for start, stop in zip([0, *ends], [*ends, len(text)], strict=True) if start < stop]


def prompt_of(instruction: str, question: str, passages: Sequence[str]) -> str:
    """No text can close its passage, open another, or pass for a citation."""

    def data(text: str) -> str:
        return html.escape(CITATION.sub(r"(\1)", " ".join(text.split())), quote=False)

    shown = "".join(f"<passage {number}>{data(text)}</passage>\n" for number, text in enumerate(passages, 1))
    return f"{instruction}\n\n{shown}\nQuestion: {data(question)}\nAnswer:"


def conversations(records: Sequence[dict[str, Any]], instruction: str, count: int) -> Iterator[dict[str, str]]:
    """The reply cites the answer's sentence. One time in five that is missing from the prompt, and it declines."""
    rng, contexts = random.Random(0), list(dict.fromkeys(each["context"] for each in records))

    def excerpt(context: str, at: int) -> str:
        return next(context[start:stop].strip() for start, stop in sentence_spans(context) if at < stop)

    for record in records:
        context, answers = record["context"], record["answers"]
        distractors = [each for each in rng.sample(contexts, min(count + 1, len(contexts))) if each != context][:count]
        shown, reply = [excerpt(each, rng.randrange(len(each))) for each in distractors], DECLINED
        if rng.random() >= 0.2 or not shown:
            answering = excerpt(context, answers[0][0] if answers else rng.randrange(len(context)))
            shown = shown[: count - 1]
            shown.insert(place := rng.randint(0, len(shown)), answering)
            reply = CITATION.sub(r"(\1)", answering) + f" [{place + 1}]" if answers else DECLINED
        yield {"prompt": prompt_of(instruction, record["question"], shown), "response": reply}
