"""`rag index`. Everything slow happens first, and then one transaction stores what has changed."""

import dataclasses
import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from jaxformer import storage
from jaxformer.checkpoints import trust
from jaxformer.core import record
from jaxformer.core.common import run_imports_in
from jaxformer.core.errors import UserError
from jaxformer.core.load import ConfigLike, from_file
from jaxformer.core.settings import all_fields, needs_user_code
from jaxformer.core.validate import Flat, build, flatten, typed_fields
from jaxformer.core.values import literal
from jaxformer.data import public
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.loading import PathLike
from jaxformer.rag import embedder_copy, store
from jaxformer.rag.config import EVERYONE, RagSettings
from jaxformer.rag.database import transaction
from jaxformer.rag.documents import DocumentFile, Passage, heading_of, read, sources_of
from jaxformer.rag.metadata import Metadata
from jaxformer.rag.settings import Models, configured, kept, same_embedder
from jaxformer.rag.terms import term_ids

logger = logging.getLogger(__name__)

PASSAGES_AT_A_TIME = 8192
Documents = list[tuple[Metadata, list[Passage]]]


def index(
    docs: PathLike, index: PathLike, *, config: ConfigLike | None = None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Makes a folder the index of these documents, or brings it up to date.

    It keeps its settings. `overrides` change them, and so does a `config`, such as the best trial's config.json.
    """
    folder, taken = store.folder_of(index), {} if config is None else _taken_from(config)
    settings = configured((store.facts_of(folder) or {}).get("settings"), taken, overrides)
    result = update(os.fspath(docs), folder, Models(settings))
    for warning in result["warnings"]:
        logger.warning("%s", warning)
    return result


def _taken_from(config: ConfigLike) -> Flat:
    """A training config's fields under `rag` and `decode`. If it scores the task rag, its model is the embedder."""
    spec = os.fspath(config) if isinstance(config, str | os.PathLike) else ""
    flat = from_file(spec, lambda fields, more: flatten(fields) | dict(more), _checked) if spec else flatten(config)
    # A misspelt section is taken along, to be refused. The other sections are of no use here.
    fields = {path: x for path, x in flat.items() if get_close_matches(path.partition(".")[0], ("rag", "decode"))}
    run_imports_in(flat)
    settings = build(RagSettings, typed_fields(fields, dict(all_fields(RagSettings))))
    taken = record.changed_fields(settings, ("rag.", "decode."))
    if flat.get("eval.task") != "rag":
        return taken
    if literal(str(flat.get("train.steps"))) == 0:
        return taken | {"rag.embedder": flat.get("model.pretrained")}
    if Path(spec).name != "config.json":
        raise UserError("This config trains its embedder. Train it, and give the config.json of that run.")
    return taken | {"rag.embedder": str(Path(spec).parent)}


def _checked(file: Path, fields: Flat, overrides: Flat) -> Flat:
    """Of a run's own options, an index can use only a sampler."""
    needed = needs_user_code(lambda: [build(DecodeConfig, fields, "decode.")])
    return trust.checked_config(file, fields | {"cache_dir": None} | ({} if needed else {"imports": ()}), overrides)


class _Stored(NamedTuple):
    keys: dict[str, str]
    documents: list[tuple[str, Metadata]]


def update(docs: str, folder: Path, models: Models) -> dict[str, Any]:
    config = models.config
    sources, skipped = sources_of(docs, config, folder)
    term_ids("", config.rag.language)  # Refuses an unknown language before any work.
    storage.make_folder(folder, "Choose another --index.")
    with filelock.FileLock(folder / ".lock"):
        facts = store.facts_of(folder)
        models = models.for_index(facts["embedder"]) if facts else models
        embedder = models.embedder()
        if embedder:
            models.search_settings()  # Refuses a similarity that the index could not record.
        same = bool(facts and same_embedder(embedder, facts["embedder"]))
        embedder = facts["embedder"] if facts and same else embedder
        how = [record.changed_fields(config, ("rag.chunk.", "rag.language", "rag.document_prefix", "data.encoding"))]
        keys = {source.name: record.digest([source.hashes, how, embedder]) for source in sources}
        old = _stored(folder) if facts else _Stored({}, [])
        changed = [source for source in sources if old.keys.get(source.name) != keys[source.name]]
        fresh = {source.name: list(read(source, config)) for source in changed}
        documents = [each for name, each in old.documents if name in keys and name not in fresh]
        documents += [each for listed in fresh.values() for each, _ in listed]
        _check(documents, [each for _, each in old.documents])
        texts = {_key(text): text for listed in fresh.values() for text in _embedded_texts(listed, config)}
        vectors = _vectors(folder, texts) if same and texts else {}
        missing, cut = [key for key in texts if embedder and key not in vectors], 0
        for start in range(0, len(missing), PASSAGES_AT_A_TIME):
            batch = missing[start : start + PASSAGES_AT_A_TIME]
            found, short = models.embed(
                [texts[key].removeprefix(config.rag.document_prefix) for key in batch], "document"
            )
            vectors |= {key: row.tobytes() for key, row in zip(batch, found, strict=True)}
            cut += short
        place = public.locate(docs, config)
        facts = {"settings": kept(config), "embedder": embedder, "docs": str(storage.absolute(storage.path(place)))}
        facts["revision"] = record.digest([keys, facts])
        removed = sorted(old.keys.keys() - keys.keys())
        with transaction(folder / store.FILE, store.SCHEMA, writes=True) as database:
            database.executemany("DELETE FROM files WHERE name = ?", [(name,) for name in (*removed, *fresh)])
            for source in changed:
                _insert(database, source, keys[source.name], fresh[source.name], vectors, config)
            database.execute("DELETE FROM facts")
            database.execute("INSERT INTO facts VALUES (?)", [json.dumps(facts)])
            passages = database.execute("SELECT count(*) FROM passages").fetchone()[0]
        embedder_copy.keep(folder, facts, config)
    empty = [each.document for listed in fresh.values() for each, its_passages in listed if not its_passages]
    return {
        "index": str(folder),
        "documents": len(documents),
        "passages": passages,
        "added": [name for name in fresh if name not in old.keys],
        "changed": [name for name in fresh if name in old.keys],
        "removed": removed,
        "embedded": len(missing),
        "warnings": _warnings(documents, skipped, empty, cut, config),
    }


def _stored(folder: Path) -> _Stored:
    with transaction(folder / store.FILE, store.SCHEMA) as database:
        listed = database.execute("SELECT file, json FROM documents")
        documents = [(name, Metadata(**json.loads(text))) for name, text in listed]
        return _Stored(dict(database.execute("SELECT name, key FROM files")), documents)


def _check(documents: list[Metadata], before: list[Metadata]) -> None:
    for name, count in Counter(each.document for each in documents).most_common(1):
        if count > 1:
            raise UserError(f"Two documents have the name {name}. Give each record its own _id.")
    store.successions(documents)
    limited = {name.casefold() for each in before if each.groups for name in (each.id, each.document)}
    for each in documents:
        if each.groups is None and limited & {each.id.casefold(), each.document.casefold()}:
            raise UserError(f"{each.document} had groups, and now names none. Name them, or write groups: {EVERYONE}.")


def _embedded_texts(documents: Documents, config: RagSettings) -> Iterable[str]:
    rag = config.rag
    return (
        rag.document_prefix + heading_of(x.title, each, rag.chunk) + each.text
        for x, listed in documents
        for each in listed
    )


def _key(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _vectors(folder: Path, texts: Mapping[bytes, str]) -> dict[bytes, bytes]:
    """The stored embeddings of these texts, which are reused: an edit to one paragraph leaves the others unchanged."""
    with transaction(folder / store.FILE, store.SCHEMA) as database:
        return {key: row for key, row in database.execute("SELECT embedded, vector FROM passages") if key in texts}


def _insert(
    database: Any,
    source: DocumentFile,
    key: str,
    documents: Documents,
    vectors: Mapping[bytes, bytes],
    config: RagSettings,
) -> None:
    database.execute("INSERT INTO files VALUES (?, ?, ?)", [source.name, key, source.file.sha256])
    for metadata, passages in documents:
        described = json.dumps(dataclasses.asdict(metadata))
        owner = database.execute("INSERT INTO documents VALUES (NULL, ?, ?)", [source.name, described]).lastrowid
        for passage, text in zip(passages, _embedded_texts([(metadata, passages)], config), strict=True):
            terms = term_ids(text.removeprefix(config.rag.document_prefix), config.rag.language).tobytes()
            row = [owner, store.as_json(passage), terms, _key(text), vectors.get(_key(text), b"")]
            database.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?)", row)


def _warnings(
    documents: list[Metadata], skipped: list[str], empty: list[str], cut: int, config: RagSettings
) -> list[str]:
    unlimited = [each.document for each in documents if each.groups is None]
    versioned = {(each.title, each.id) for each in documents if each.version or each.effective}
    twins = [title for title, count in Counter(title for title, _ in versioned).items() if title and count > 1]
    mixed = len(unlimited) < len(documents) and EVERYONE in config.rag.default_groups
    listed = {
        "Files of other kinds are left out": skipped,
        "These have no text, and a scan needs OCR first": empty,
        "These name no groups, so everyone may read them": unlimited if mixed else [],
        "These fields are kept for rag.where, and limit neither access nor dates": sorted(
            {key for each in documents for key in each.other}
        ),
        "Versions with these titles share no id, so all are in force": sorted(twins),
    }
    warnings = [
        f"{what} ({len(names):,}): {', '.join(names[:5])}{', ...' if names[5:] else ''}"
        for what, names in listed.items()
        if names
    ]
    if cut:
        warnings.append(f"{cut:,} passages are longer than the embedder reads, and it missed their ends.")
    return warnings
