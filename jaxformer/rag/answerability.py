"""Whether a sentence answers this very question, and not one that differs from it in a detail.

A verifier and a reader can each say "no answer", the question's words are looked for in the evidence, and a logistic
regression joins these signals.
"""

import re
from typing import NamedTuple

import numpy as np
import scipy

from jaxformer.core.errors import UserError
from jaxformer.inference.prompts import as_chat, continues, conversation, pair_ids
from jaxformer.inference.scoring import likelihoods
from jaxformer.inference.texts import window_outputs
from jaxformer.inference.windows import MAX_ANSWER, best_span
from jaxformer.objectives.span_qa import SpanQa, token_span
from jaxformer.rag.exceptions import first_needed
from jaxformer.rag.retrieval import Hit
from jaxformer.rag.settings import Models
from jaxformer.rag.terms import terms_of
from jaxformer.tokenization.words import words_of

NO_SPAN = -30.0  # The margin of a sentence that the reader has no token of.
MOST_MISSING = 3
_ASKING = "how|what|when|where|who|whom|whose|which|why"
_AUXILIARIES = "do|does|did|can|could|may|might|must|shall|should|will|would|is|are|am|was|were|have|has"
_NO_DETAIL = frozenset(
    f"{_ASKING}|{_AUXILIARIES}".split("|")
    + "i me my mine we us our you your he she him her his its them done been being had having get gets got getting go"
    " goes going much many long often soon far most more least any some all each every per from about after before up"
    " out off over under back than so also still just only ever here m s t ve re ll d don doesn need allowed able take"
    " use make give given put".split()
)
_STORY = re.compile(r"\b(i|my|mine|me|we|our)\b|^\W*(hi|hello|please)\W*$", re.IGNORECASE)
_POLITE = re.compile(
    r"^\W*((can|could|would|will) you( please)? (tell|remind|show) me|(do|does) (you|anyone) know)"
    r"(?P<whether> if\b| whether\b)?",
    re.IGNORECASE,
)
_UNANSWERABLE = 'Read this and answer the question. If the question is unanswerable, say "unanswerable".\n\n{}\n\n{}'


class Signals(NamedTuple):
    """The models' are log-odds."""

    in_passage: float  # The reader's best span in the sentence against "no answer", as it reads the whole passage.
    answerable: float | None  # That the verifier, if there is one, does not reply "unanswerable".
    is_yes_or_no: float  # Such a question has no span to point at, so the models underrate its evidence.
    has_all_words: float  # The sentence, its row and its headings have every name, number and qualifier that is asked.
    missing_share: float  # Of those words, the share that the whole passage lacks. At most MOST_MISSING count.


# `benchmarks/grounding.py fit` gives these weights and biases for the default models, from the development questions.
WITH_VERIFIER = [0.076, 0.776, 2.386, 1.671, -1.551], -1.051
WITHOUT_VERIFIER = [0.256, 1.374, 1.926, -1.169], -0.211


def chance_of(signals: Signals) -> float:
    weights, bias = WITHOUT_VERIFIER if signals.answerable is None else WITH_VERIFIER
    return float(scipy.special.expit(np.dot(weights, [each for each in signals if each is not None]) + bias))


class Answerability:
    """For one question. The reader reads each passage once."""

    def __init__(self, question: str, models: Models) -> None:
        reader = models.get("reader")
        assert reader
        if reader.config.head != "span":
            raise UserError(f"rag.reader must point at spans, and {reader.name} has a {reader.config.head} head.")
        self._question, self._models, self._reader, self._margins = question, models, reader, dict[str, np.ndarray]()

    def margins(self, hit: Hit) -> np.ndarray:
        """For each sentence of the passage, by how much the reader prefers a span of it to no answer."""
        if hit.text in self._margins:
            return self._margins[hit.text]
        heading, sentences = hit.heading, [each.text for each in hit.passage.sentences]
        reader, context = self._reader, heading + " ".join(sentences)
        record = {"question": self._question, "context": context, "answers": []}
        offsets, starts = reader.text.offsets(context), np.cumsum([len(heading), *(len(x) + 1 for x in sentences)])
        margins = np.full(len(sentences), NO_SPAN)
        for arrays, logits in window_outputs(reader, reader.framing(), SpanQa(), [record], 1)[0][0]:
            opens, closes = arrays["window"]
            for place in range(len(sentences)):
                first, last = token_span(offsets, starts[place], starts[place + 1] - 1) or (0, -1)
                window = np.clip(np.array([first, last + 1]) + opens - arrays["skipped"], opens, closes)
                if window[0] < window[1]:
                    margin = best_span({"window": window, "skipped": 0}, logits, MAX_ANSWER)[0] - logits[0].sum()
                    margins[place] = max(margins[place], margin)
        return self._margins.setdefault(hit.text, margins)

    def signals(self, hit: Hit, at: int) -> Signals:
        sentences, language = hit.passage.sentences, self._models.config.rag.language
        said = " ".join(each.said for each in sentences[first_needed(sentences, at) : at + 1])
        heading = f"{hit.heading.strip()}: " if hit.heading else ""
        asked = _asked(self._question)
        details = [term for word in words_of(asked) if word not in _NO_DETAIL for term in terms_of(word, language)]
        of_evidence, of_passage = (set(terms_of(text, language)) for text in (heading + said, f"{hit.text} {said}"))
        return Signals(
            float(self.margins(hit)[at]),
            self._verified(heading + said),
            float(bool(re.match(rf"\W*({_AUXILIARIES})\b", asked, re.IGNORECASE))),
            float(of_evidence.issuperset(details)),
            min(sum(term not in of_passage for term in details), MOST_MISSING) / max(len(details), 1),
        )

    def _verified(self, evidence: str) -> float | None:
        if (model := self._models.get("verifier")) is None:
            return None
        prompt, reply = _UNANSWERABLE.format(evidence, self._question), "unanswerable"
        if model.text.chat_template:
            prompt = as_chat(model, conversation(None, prompt))
        elif continues(model):
            prompt, reply = f"{prompt}\nAnswer:", f" {reply}"
        unanswerable = likelihoods(model, [pair_ids(model, prompt, reply)], 1)[0].total
        return float(np.log(max(-np.expm1(unanswerable), 1e-7)) - unanswerable)


def _asked(question: str) -> str:
    """Without a "Can you tell me", and without the asker's own story, as in "I lost my badge, what does one cost?"."""
    *before, last = re.split(rf"[,.;:!] +(?=(?:{_ASKING}|{_AUXILIARIES})\b)", question, flags=re.IGNORECASE)
    last = _POLITE.sub(lambda found: "Is " * bool(found["whether"]), last)
    return " ".join([last, *(part for part in before if not _STORY.search(part))])
