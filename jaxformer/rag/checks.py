"""What a draft must pass: support by its passages, no conflict among them, and no high-stakes topic."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxformer.core.errors import UserError
from jaxformer.rag.answerers import Claim
from jaxformer.rag.config import RagConfig
from jaxformer.rag.retrieval import Hit
from jaxformer.rag.terms import terms_of

ALIKE = 0.7  # The share of words that two statements of one rule have in common.
_NEGATION = re.compile(r"\b(?:no|not|never|cannot|none|neither|nor)\b|n['\u2019]t\b", re.IGNORECASE)
_AUXILIARIES = {"do", "doe", "does", "did"}  # A negation brings them along.
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()
_NUMBER = re.compile(rf"\d+(?:[.,]\d+)*|\b(?:{'|'.join(_NUMBER_WORDS)})\b")


class Support(NamedTuple):
    passage: int
    sentence: int


def _figures(text: str) -> set[str]:
    found = _NUMBER.findall(text.lower())
    return {str(_NUMBER_WORDS.index(each)) if each.isalpha() else each.replace(",", "") for each in found}


def _words(text: str, settings: RagConfig) -> set[str]:
    return set(terms_of(_NUMBER.sub(" ", _NEGATION.sub(" ", text.lower())), settings.language)) - _AUXILIARIES


def support(claim: Claim, passage: int, shown: Sequence[Hit], settings: RagConfig) -> Support | None:
    """The passage's sentence that has the claim's words and all its numbers, and is negated if the claim is."""
    if not 0 <= passage < len(shown):
        return None
    if claim.sentence is not None:
        return Support(passage, claim.sentence)
    words, figures, shares = _words(claim.text, settings), _figures(claim.text), {}
    for place, sentence in enumerate(shown[passage].passage.sentences):
        agrees = bool(_NEGATION.search(claim.text)) == bool(_NEGATION.search(sentence.said))
        if agrees and (words or figures) and figures <= _figures(sentence.said):
            known = _words(shown[passage].heading + sentence.said, settings)
            shares[place] = len(words & known) / len(words) if words else 1
    best = max(shares, key=lambda place: shares[place], default=None)
    return None if best is None or shares[best] < settings.min_support else Support(passage, best)


def supports(claim: Claim, shown: Sequence[Hit], settings: RagConfig) -> list[Support | None]:
    """One for each citation. A claim with none gets the first passage that supports it, if any does."""
    if claim.cited:
        return [support(claim, passage, shown, settings) for passage in dict.fromkeys(claim.cited)]
    return [next(filter(None, (support(claim, passage, shown, settings) for passage in range(len(shown)))), None)]


def rival(question: str, hit: Hit, sentence: int, hits: Sequence[Hit], settings: RagConfig) -> Hit | None:
    """Finds a document that states the same rule differently, unless the question's words single out this one."""
    text = hit.passage.sentences[sentence].said
    words, asked = _words(text, settings), _words(question, settings)
    singled_out = asked & _words(hit.heading + text, settings)
    for other in (each for each in hits if each.source.document != hit.source.document):
        for statement in (each.said for each in other.passage.sentences):
            their_words, figures = _words(statement, settings), (_figures(text), _figures(statement))
            differs = all(figures) and not (figures[0] <= figures[1] or figures[1] <= figures[0])
            differs = differs or bool(_NEGATION.search(text)) != bool(_NEGATION.search(statement))
            alike = 2 * len(words & their_words) >= ALIKE * (len(words) + len(their_words)) > 0
            if differs and alike and singled_out <= _words(other.heading + statement, settings):
                return other
    return None


def high_stakes(text: str, settings: RagConfig) -> str | None:
    """Whom to ask, if a topic's words are in the text."""
    terms = set(terms_of(text, settings.language))
    for topic, _, contact in (each.partition("=") for each in settings.high_stakes):
        if not (topic_terms := set(terms_of(topic, settings.language))):
            raise UserError(f"rag.high_stakes has {topic!r}, which has no word to look for.")
        if topic_terms <= terms:
            return contact.strip() or settings.contact
    return None
