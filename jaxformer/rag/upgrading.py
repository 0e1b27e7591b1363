"""An index of format 1 was read without regard to marks, and may hold hidden text. Opening it reads its files again.

Only files that are still as they were indexed are read, so that a question never adds a document to an index.
"""

import contextlib
import json
import logging
from pathlib import Path

import filelock

from jaxformer import storage
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.rag import freshness, holding, indexing, permissions, store
from jaxformer.rag.config import RagSettings
from jaxformer.rag.database import transaction
from jaxformer.rag.documents import read
from jaxformer.rag.markup import OPENING_LINES, Outline
from jaxformer.rag.metadata import Metadata
from jaxformer.rag.settings import Models, configured, same_embedder
from jaxformer.rag.sources import DocumentFile, described

logger = logging.getLogger(__name__)


def upgrade(folder: Path, models: Models) -> None:
    with storage.writing(folder), filelock.FileLock(folder / store.LOCK):
        content = store.Content.read(folder)
        facts, config = content.facts, configured(content.facts["settings"])
        permissions.restrict(folder, config.rag.permissions)
        root = freshness.root_of(folder, facts, content.origins)
        fresh = _read_again(root, content, indexing.stored(folder).keys, config)
        if facts.get("marked") and not fresh:
            return
        documents = {source.name: listed for source, listed in fresh}
        vectors, missing = indexing.known_vectors(folder, documents, config, reuse=True)
        if missing and facts["embedder"]:
            models = models.for_index(facts["embedder"])
            if not same_embedder(models.embedder(), facts["embedder"]):
                raise UserError(f"{folder} has to be read again, and its embedder has changed. Run `rag index` again.")
            vectors |= indexing.embedded(missing, models)[0]
        facts = facts | {"marked": True, "revision": record.digest([facts["revision"], sorted(documents)])}
        with transaction(folder / store.FILE, store.SCHEMA, writes=True) as database:
            store.migrate(database)
            for place, name in enumerate(content.files):
                if content.origins[name] is None and name not in documents:
                    marked = _marked_by_its_passages(content, place, root.name)
                    if marked.marks:
                        indexing.set_metadata(database, name, marked)
            for source, listed in fresh:
                indexing.insert(
                    database, source, indexing.key_of(source.hashes, facts, config), listed, vectors, config
                )
            database.execute("UPDATE facts SET json = ?", [json.dumps(facts)])
    logger.warning(
        "%s was made by an earlier version, and is now upgraded. `rag index` lists what it holds back.", folder
    )


def _read_again(
    root: Path, content: store.Content, keys: dict[str, str], config: RagSettings
) -> list[tuple[DocumentFile, indexing.Documents]]:
    stamps, fresh = {}, []
    for name in (name for name, origin in content.origins.items() if origin is None):
        with contextlib.suppress(OSError):
            stamps[name] = storage.stamp_of(root / name)
    for source in described(root, stamps, config):
        if indexing.key_of(source.own_hashes, content.facts, config) == keys[source.name]:
            with contextlib.suppress(UserError):  # It stays out of date, and `rag index` says what is wrong.
                fresh.append((source, list(read(source, config))))
    return fresh


def _marked_by_its_passages(content: store.Content, place: int, top: str) -> Metadata:
    """All that can be done without the file, for `rag.check_files=False`."""
    document, (start, stop) = content.documents[place], content.owners.searchsorted([place, place + 1])
    passages = map(content.passage, range(start, min(stop, start + OPENING_LINES)))
    lines = [line for passage in passages for each in passage.sentences for line in each.quote.splitlines()]
    outline = Outline(title=document.title, openings=[lines[:OPENING_LINES]])
    return holding.settled(document, list(holding.marks_in(outline)), f"{top}/{content.files[place]}", {})
