"""From a question to the passages that may answer it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxformer.core.errors import UserError
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.texts import pooled_outputs
from jaxformer.rag import search
from jaxformer.rag.access import Access
from jaxformer.rag.documents import Passage, heading_of
from jaxformer.rag.markup import Sentence
from jaxformer.rag.metadata import Metadata
from jaxformer.rag.settings import Models, same_embedder
from jaxformer.rag.store import Content
from jaxformer.rag.terms import term_ids

ROWS = 2  # A question has few passages, of unlike lengths. Larger batches would be mostly padding.


class Hit(NamedTuple):
    """A retrieved passage."""

    source: Metadata
    sha256: str  # Of its file.
    heading: str
    passage: Passage
    relevance: float | None = None  # The reranker's.
    after: tuple[Sentence, ...] = ()  # How its section goes on in the next passage.

    @property
    def continued(self) -> "Hit":
        """With those sentences, since a rule's exception may lie beyond the passage's end."""
        return self._replace(passage=self.passage._replace(sentences=[*self.passage.sentences, *self.after]), after=())

    @property
    def text(self) -> str:
        return self.heading + self.passage.text

    def citation(self, sentence: int) -> dict[str, Any]:
        cited = self.passage.sentences[sentence]
        return self.place() | {"quote": cited.quote, "lead": cited.lead or None}

    def place(self) -> dict[str, Any]:
        source, passage = self.source, self.passage
        named = {"document": source.document, "id": source.id, "title": source.title}
        return named | {
            "section": passage.section or source.title,
            "page": passage.page,
            "version": source.version,
            "effective": source.effective,
        }


def pair_scores(model: LoadedModel, question: str, texts: Sequence[str]) -> np.ndarray:
    """A cross-encoder's logits."""
    if model.config.head != "sequence" or model.labels:
        raise UserError(f"{model.name} gives no score to a pair of texts. Name a cross-encoder with one output.")
    return pooled_outputs(model, model.framing(), [(question, text) for text in texts], ROWS)[0][:, 0]


class Retriever:
    """Searches an index by BM25, by embeddings or by both, among the passages that the asker may read."""

    def __init__(self, content: Content, models: Models) -> None:
        self.content, self.models, self.settings = content, models, models.config.rag
        self.access = Access(content, self.settings)

    @cached_property
    def _bm25(self) -> search.Bm25:
        return search.Bm25(self.content.terms, self.settings)

    @cached_property
    def _embedding(self) -> Models:
        return self.models.for_index(self.content.facts["embedder"])

    @cached_property
    def _dense(self) -> search.Dense:
        current, stored = self._embedding.embedder(), self.content.facts["embedder"]
        if not same_embedder(current, stored):
            made, now = (f"{x['name']} ({x['sha256'][:8]})" if x else "no embedder" for x in (stored, current))
            raise UserError(
                f"The index was made with {made}, and the embedder is now {now}. Their embeddings cannot be compared."
                " Run `rag index` again with the one that you want."
            )
        return search.Dense(self.content.vectors, self._embedding.search_settings())

    def search(self, question: str, groups: Sequence[str], day: str, count: int) -> list[Hit]:
        settings, allowed = self.settings, self.access.allowed(groups, day)
        if not allowed.any():
            return []
        depth, rankings = max(count, search.FUSED_DEPTH) if settings.retriever == "hybrid" else count, []
        if settings.retriever != "dense":
            rankings.append(self._bm25.search(term_ids(question, settings.language), allowed, depth))
        if settings.retriever != "bm25":
            dense = self._dense
            rankings.append(dense.search(self._embedding.embed([question], "query")[0][0], allowed, depth))
        places = search.fused(rankings[0], rankings[1], settings.dense_weight, count) if rankings[1:] else rankings[0]
        return list(map(self._hit, places))

    def _hit(self, place: int) -> Hit:
        content, passage = self.content, self.content.passage(place)
        source = content.documents[owner := content.owners[place]]
        hit = Hit(source, content.hashes[owner], heading_of(source.title, passage, self.settings.chunk), passage)
        if (
            owner not in content.owners[place + 1 : place + 2]
            or (later := content.passage(place + 1)).section != passage.section
        ):
            return hit
        return hit._replace(after=tuple(each for each in later.sentences if each not in passage.sentences))

    def rerank(self, question: str, hits: list[Hit]) -> list[Hit]:
        """Those after rag.candidates keep their order, and get no score."""
        if not hits or (model := self.models.get("reranker")) is None:
            return hits
        read = hits[: self.settings.candidates]
        logits = pair_scores(model, question, [hit.text for hit in read])
        order = np.argsort(-logits, kind="stable")
        return [read[at]._replace(relevance=float(scipy.special.expit(logits[at]))) for at in order] + hits[len(read) :]
