"""One question through every stage. `rag ask` and `rag eval` both run this."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.rag import checks
from jaxformer.rag.answerers import AnswerDraft, draft
from jaxformer.rag.retrieval import Hit
from jaxformer.rag.settings import Models

MAX_QUESTION = 2000
# One message serves for no passage and for weak ones, so that it does not tell whether there are any.
_NOT_FOUND = "I found no answer in the documents that you may read."
_MESSAGES = {
    "no_evidence": _NOT_FOUND,
    "unsure": _NOT_FOUND,
    "unsupported": "I have no answer that the documents bear out.",
    "conflict": "The documents differ on this: {}.",
    "high_stakes": "This is a matter for a person.",
}


@dataclass(frozen=True)
class Reply:
    """An answer with its citations, or a refusal with whom to ask."""

    answer: str
    reason: str | None = None  # Why it declined.
    contact: str | None = None
    citations: list[dict[str, Any]] = field(default_factory=list)
    draft: AnswerDraft | None = None
    supports: list[list[checks.Support | None]] = field(default_factory=list)  # For each claim of the draft.

    def result(self) -> dict[str, Any]:
        """What the asker may see. A draft that failed is no part of it."""
        said = {"answer": self.answer, "abstained": self.reason is not None, "citations": self.citations}
        return said | {"reason": self.reason, "contact": self.contact}


def checked_question(question: Any) -> str:
    if not isinstance(question, str) or not question.strip():
        raise UserError("The question is empty, or no text.")
    if len(question) > MAX_QUESTION:
        raise UserError(f"The question is longer than the limit of {MAX_QUESTION:,} characters.")
    if re.search("[\ud800-\udfff]", question):
        raise UserError("The question holds bytes that are not UTF-8.")
    return question


def answer(question: str, hits: Sequence[Hit], models: Models) -> Reply:
    """`hits` are reranked, if there is a reranker."""
    settings = models.config.rag

    def declined(reason: str, contact: str = settings.contact, detail: str = "") -> Reply:
        return Reply(f"{_MESSAGES[reason].format(detail)} Please ask {contact}.", reason, contact)

    if contact := checks.high_stakes(question, settings):
        return declined("high_stakes", contact)
    scored = [hit for hit in hits if hit.relevance is not None]
    usable = [hit for hit in scored or hits if hit.relevance is None or hit.relevance >= settings.min_relevance]
    if not usable:
        return declined("no_evidence")
    written = draft(question, usable[: settings.top_k], models.get("answerer"), models.config)
    supports = [checks.supports(claim, written.shown, settings) for claim in written.claims]
    cited = list(dict.fromkeys(each for of_claim in supports for each in of_claim if each))
    evidence = [(written.shown[passage], sentence) for passage, sentence in cited]
    about = [
        hit.source.title + " " + hit.passage.section + " " + hit.passage.sentences[at].said for hit, at in evidence
    ]
    compared = usable[: max(settings.candidates, settings.top_k)] if settings.conflicts else []
    rivals = [(hit, other) for hit, at in evidence if (other := checks.rival(question, hit, at, compared, settings))]
    if not written.claims or written.confidence < settings.min_confidence:
        reply = declined("unsure")
    elif contact := next(filter(None, (checks.high_stakes(text, settings) for text in about)), None):
        reply = declined("high_stakes", contact)
    elif not all(each for of_claim in supports for each in of_claim):
        reply = declined("unsupported")
    elif rivals:
        reply = declined("conflict", detail=" and ".join(f"{x.source.title} ({x.source.document})" for x in rivals[0]))
    else:
        marks = ["".join(f"[{cited.index(each) + 1}]" for each in of_claim if each) for of_claim in supports]
        text = " ".join(f"{claim.text} {mark}" for claim, mark in zip(written.claims, marks, strict=True))
        reply = Reply(text, citations=[hit.citation(at) for hit, at in evidence])
    return dataclasses.replace(reply, draft=written, supports=supports)
