"""The sentences that must be quoted with one: the exceptions that follow a rule, and what a sentence leans on."""

import re
from collections.abc import Sequence

from jaxformer.rag.markup import Sentence
from jaxformer.rag.terms import terms_of

LOOKAHEAD = 3  # Sentences after a rule that may be its exception.
_OPENS_EXCEPTION = re.compile(
    r"\W*(however|but|except\w*|unless|otherwise|nevertheless|even so|that said|after that|beyond that|thereafter"
    r"|the (one|only|sole) exception|(this|that|it|these|they) (\w+ ){0,2}(rises?|falls?|drops?|increases?|doubles?"
    r"|(is|are) (raised|reduced|lowered|extended|halved|doubled)))\b",
    re.IGNORECASE,
)
_EXCEPTS = re.compile(
    r"\b(exempt\w*|exceptions?|waived?|lifted|excluded|ineligible"
    r"|(not|\w+n['\u2019]t) (apply|applicable|eligible|qualify|count|covered))\b|, (however|though|instead)[,.]",
    re.IGNORECASE,
)
_DENIES_IF = re.compile(r"\b(no|not|nothing|never|cannot|only)\b.*\b(if|when|where|unless|while)\b", re.IGNORECASE)
_POINTS_BACK = re.compile(
    r"\W*(it|its|they|their|he|she|his|her|these|those|that|such|this(?! (policy|document|handbook|guide|page)))\b",
    re.IGNORECASE,
)


def with_its_conditions(sentences: Sequence[Sentence], at: int, language: str) -> list[int]:
    """The places to quote, in order. The cues are English words."""
    places = list(range(first_needed(sentences, at), at + 1))
    words = {word for place in places for word in terms_of(sentences[place].text, language) if len(word) > 3}
    previous = at  # The last sentence that is still about the rule.
    for place in range(at + 1, min(at + 1 + LOOKAHEAD + _items_after(sentences, at), len(sentences))):
        text, follows = sentences[place].text, place == previous + 1
        shares_words = bool(words & set(terms_of(text, language)))
        excepts = _OPENS_EXCEPTION.match(text) or _EXCEPTS.search(text)
        if (excepts and (follows or shares_words)) or (shares_words and _DENIES_IF.search(text)):
            places, previous = [*places, place], place
        elif follows and (_POINTS_BACK.match(text) or place <= at + _items_after(sentences, at)):
            previous = place
    return places


def first_needed(sentences: Sequence[Sentence], at: int) -> int:
    """A sentence such as "It must be returned" or "However, ..." needs the one before it, which may do so too."""
    first = at
    while first > max(at - 2, 0) and any(cue.match(sentences[first].text) for cue in (_POINTS_BACK, _OPENS_EXCEPTION)):
        first -= 1
    return first


def _items_after(sentences: Sequence[Sentence], at: int) -> int:
    """The rest of the sentence's list or table, whose exception comes after all of it."""

    def frame(sentence: Sentence) -> str:
        column, colon, rest = sentence.text.partition(": ")
        return sentence.lead or (column if colon and ": " in rest else "")

    same = [bool(frame(each)) and frame(each) == frame(sentences[at]) for each in sentences[at + 1 :]]
    return [*same, False].index(False)
