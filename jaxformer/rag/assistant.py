"""Answering questions from an index, as `rag ask` does."""

import dataclasses
import datetime
import getpass
from collections.abc import Mapping, Sequence
from typing import Any

from jaxformer.checkpoints.manifest import code_version
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.inference.loading import PathLike
from jaxformer.inference.model import LoadedModel
from jaxformer.rag import embedder_copy, log, store
from jaxformer.rag.config import RagSettings
from jaxformer.rag.freshness import NOTICE, Freshness
from jaxformer.rag.metadata import date_of, group_names
from jaxformer.rag.pipeline import answer, checked_question
from jaxformer.rag.retrieval import Hit, Retriever
from jaxformer.rag.settings import MODELS, OF_INDEXING, Models, configured, kept
from jaxformer.rag.upgrading import upgrade

Groups = str | Sequence[str] | None
Day = str | datetime.date | None


def settings_for(facts: dict[str, Any], overrides: Mapping[str, Any] | None) -> RagSettings:
    """The index's settings with a question's own, which can add high-stakes topics and drop none."""
    stored, config = configured(facts["settings"]), configured(facts["settings"], overrides)
    if fixed := [path for path in record.changes(record.to_flat(stored), config) if path.startswith(OF_INDEXING)]:
        raise UserError(f"{fixed[0]} belongs to the index. Give it to `rag index`.")
    topics = tuple(dict.fromkeys(stored.rag.high_stakes + config.rag.high_stakes))
    return dataclasses.replace(config, rag=dataclasses.replace(config.rag, high_stakes=topics))


class Assistant:
    """Keeps an index and its models in memory for many questions, from one thread. It follows a new `rag index`."""

    def __init__(self, index: PathLike, overrides: Mapping[str, Any] | None = None) -> None:
        self._folder, self._overrides, self._loaded = store.folder_of(index), overrides, dict[str, LoadedModel]()
        self._retriever = self._opened()

    def _opened(self) -> Retriever:
        content = store.Content.read(self._folder)
        settings = settings_for(content.facts, self._overrides)
        copies = embedder_copy.addresses(self._folder, content.facts)
        models = Models(settings, loaded=self._loaded, serving=True, copies=copies)
        if None in content.origins.values():
            upgrade(self._folder, models)
            content = store.Content.read(self._folder)
        self._freshness = Freshness(self._folder, content)
        return Retriever(content, models)

    def _current(self) -> Retriever:
        facts, known = store.required_facts(self._folder), self._retriever.content.facts
        if facts["revision"] != known["revision"]:
            if facts["embedder"] != known["embedder"]:
                self._loaded.clear()
            self._retriever = self._opened()
        if self._retriever.settings.check_files:
            self._retriever.access.stale = self._freshness.stale()
        return self._retriever

    def ask(
        self, question: str, *, groups: Groups = None, as_of: Day = None, user: str | None = None
    ) -> dict[str, Any]:
        """The caller vouches for `groups` and `user`. Nothing is answered that could not be logged."""
        question, names = checked_question(question), group_names(() if groups is None else groups)
        day, retriever = date_of(datetime.date.today() if as_of is None else as_of, "as_of"), self._current()
        models, settings = retriever.models, retriever.settings
        found = retriever.search(question, names, day, max(settings.candidates, settings.top_k))
        reply = answer(question, hits := retriever.rerank(question, found), models)
        result, draft = reply.result() | {"as_of": day}, reply.draft
        # It names no file and does not depend on the question: the asker may have lost the right to read one.
        missed = retriever.access.stale & retriever.access.usable(names, day)
        result |= {"stale": bool(missed.any())} | ({"answer": f"{reply.answer}\n{NOTICE}"} if missed.any() else {})
        used = {role: self._loaded.get(getattr(settings, role)) for role in MODELS}
        versions = {
            "jaxformer": code_version(),
            "index": retriever.content.facts["revision"],
            "settings": kept(models.config),
            "models": {role: {"name": x.name, "sha256": models.weights_of(x)} for role, x in used.items() if x},
        }
        asker = getpass.getuser() if user is None else str(user)
        entry: dict[str, Any] = {"user": asker, "groups": names, "question": question}
        entry |= result | {"passages": list(map(_logged, hits)), "versions": versions}
        entry |= {"draft": [claim.text for claim in draft.claims], "prompt": draft.prompt} if draft else {}
        entry["answerability"] = reply.answerability
        entry["stale_files"] = sorted({retriever.content.files[place] for place in missed.nonzero()[0]})[:100]
        log.add(self._folder, entry)
        return result


def _logged(hit: Hit) -> dict[str, Any]:
    return hit.place() | {"sha256": hit.sha256, "relevance": hit.relevance, "text": hit.passage.text}


def ask(
    question: str,
    index: PathLike,
    *,
    groups: Groups = None,
    as_of: Day = None,
    user: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """An answer with citations from what `groups` may read and is in force on `as_of`, or else whom to ask."""
    return Assistant(index, overrides).ask(question, groups=groups, as_of=as_of, user=user)
