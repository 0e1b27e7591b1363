"""`rag index`. Everything slow happens first, and then one transaction stores what has changed."""

import dataclasses
import datetime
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
from jaxformer.rag import embedder_copy, freshness, holding, permissions, store
from jaxformer.rag.config import EVERYONE, RagSettings
from jaxformer.rag.database import transaction
from jaxformer.rag.documents import Passage, heading_of, read
from jaxformer.rag.marks import UNREADABLE
from jaxformer.rag.metadata import Metadata, successions
from jaxformer.rag.settings import Models, configured, kept, same_embedder
from jaxformer.rag.sources import DocumentFile, root_of, sources_of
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


class Stored(NamedTuple):
    keys: dict[str, str]
    documents: list[tuple[str, Metadata]]  # After their files' names.
    origins: dict[str, str | None]


def update(docs: str, folder: Path, models: Models) -> dict[str, Any]:
    config, today = models.config, datetime.date.today().isoformat()
    sources, skipped = sources_of(docs, config, folder)
    term_ids("", config.rag.language)  # Refuses an unknown language before any work.
    storage.make_folder(folder, "Choose another --index.")
    with filelock.FileLock(folder / store.LOCK):
        before = store.facts_of(folder)
        models = models.for_index(before["embedder"]) if before else models
        embedder = models.embedder()
        if embedder:
            models.search_settings()  # Refuses a similarity that the index could not record.
        same = bool(before and same_embedder(embedder, before["embedder"]))
        place = storage.path(public.locate(docs, config))
        facts = {"settings": kept(config), "embedder": before["embedder"] if before and same else embedder}
        facts |= {"docs": str(storage.absolute(place)), "marked": True}
        keys = {source.name: key_of(source.hashes, facts, config) for source in sources}
        old = stored(folder) if before else Stored({}, [], {})
        changed = [x for x in sources if old.keys.get(x.name) != keys[x.name] or not old.origins[x.name]]
        former = {name: each for name, each in old.documents if name == each.document}
        fresh = {source.name: list(read(source, config, former.get(source.name))) for source in changed}
        owned = [(name, each) for name, each in old.documents if name in keys and name not in fresh]
        owned += [(name, each) for name, listed in fresh.items() for each, _ in listed]
        documents, earlier = [each for _, each in owned], [each for _, each in old.documents]
        _check(documents, earlier)
        revived = holding.revived(earlier, documents, today)
        documents = [revived.get(each.document, each) for each in documents]
        vectors, missing = known_vectors(folder, fresh, config, same)
        new_vectors, cut = embedded(missing if embedder else {}, models)
        facts["revision"] = record.digest([keys, facts])
        facts |= freshness.whereabouts(storage.absolute(root_of(place)), folder)
        removed = sorted(old.keys.keys() - keys.keys())
        with transaction(folder / store.FILE, store.SCHEMA, writes=True) as database:
            permissions.restrict(folder, config.rag.permissions)
            store.migrate(database)
            database.executemany("DELETE FROM files WHERE name = ?", [(name,) for name in removed])
            vectors |= new_vectors
            for source in sources:
                if source.name in fresh:
                    insert(database, source, keys[source.name], fresh[source.name], vectors, config)
                elif (origin := _origin(source)) != old.origins[source.name]:  # It was touched or copied.
                    database.execute("UPDATE files SET origin = ? WHERE name = ?", [origin, source.name])
            for name, each in owned:
                if each.document in revived:
                    set_metadata(database, name, revived[each.document])
            database.execute("DELETE FROM facts")
            database.execute("INSERT INTO facts VALUES (?)", [json.dumps(facts)])
            passages = database.execute("SELECT count(*) FROM passages").fetchone()[0]
        if embedder:
            (folder / embedder_copy.FOLDER).mkdir(0o700, exist_ok=True)
            permissions.restrict(folder, config.rag.permissions)
        embedder_copy.keep(folder, facts, config)
    held = holding.listing(documents, [name for name, _ in owned], today)
    readable = [each for each in documents if not each.is_marked(UNREADABLE)]
    empty = [x.document for listed in fresh.values() for x, its in listed if not (its or x.is_marked(UNREADABLE))]
    return {
        "index": str(folder),
        "documents": len(readable),
        "passages": passages,
        "added": [name for name in fresh if name not in old.keys],
        "changed": [name for name in fresh if old.keys.get(name, keys[name]) != keys[name]],
        "removed": removed,
        "embedded": len(new_vectors),
        "held_back": held,
        "warnings": _warnings(readable, skipped, empty, held, cut, config),
    }


def key_of(hashes: list[str], facts: dict[str, Any], config: RagSettings) -> str:
    """Changes with whatever decides a file's passages and their embeddings."""
    how = [record.changed_fields(config, ("rag.chunk.", "rag.language", "rag.document_prefix", "data.encoding"))]
    return record.digest([hashes, how, facts["embedder"]])


def stored(folder: Path) -> Stored:
    with transaction(folder / store.FILE, store.SCHEMA) as database:
        listed = database.execute("SELECT file, json FROM documents")
        documents = [(name, Metadata.from_json(text)) for name, text in listed]
        return Stored(dict(database.execute("SELECT name, key FROM files")), documents, store.origins_in(database))


def _check(documents: list[Metadata], before: list[Metadata]) -> None:
    for name, count in Counter(each.document for each in documents).most_common(1):
        if count > 1:
            raise UserError(f"Two documents have the name {name}. Give each record its own _id.")
    successions(documents)
    limited = {name.casefold() for each in before if each.groups for name in (each.id, each.document)}
    former = {each.document: each for each in before}
    for each in documents:
        if (
            each.groups is None
            and not each.is_marked(UNREADABLE)
            and limited & {each.id.casefold(), each.document.casefold()}
        ):
            raise UserError(f"{each.document} had groups, and now names none. Name them, or write groups: {EVERYONE}.")
        old = former.get(each.document, each)
        is_wider = old.groups and EVERYONE not in old.groups and set(each.groups or ()) - set(old.groups)
        if is_wider and each.groups_level > old.groups_level:
            raise UserError(
                f"{each.document} was for {', '.join(old.groups or ())}, and would now take the groups of a folder"
                " above it. Name its groups where they were."
            )


def _embedded_texts(documents: Documents, config: RagSettings) -> Iterable[str]:
    rag = config.rag
    return (
        rag.document_prefix + heading_of(x.title, each, rag.chunk) + each.text
        for x, listed in documents
        for each in listed
    )


def _key(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def known_vectors(
    folder: Path, fresh: Mapping[str, Documents], config: RagSettings, reuse: bool
) -> tuple[dict[bytes, bytes], dict[bytes, str]]:
    """Stored embeddings, and the texts that have none. An edit to one paragraph leaves the others unchanged."""
    texts, vectors = {_key(text): text for listed in fresh.values() for text in _embedded_texts(listed, config)}, {}
    if reuse and texts:
        with transaction(folder / store.FILE, store.SCHEMA) as database:
            rows = database.execute("SELECT embedded, vector FROM passages")
            vectors = {key: row for key, row in rows if key in texts}
    return vectors, {
        key: text.removeprefix(config.rag.document_prefix) for key, text in texts.items() if key not in vectors
    }


def embedded(texts: Mapping[bytes, str], models: Models) -> tuple[dict[bytes, bytes], int]:
    """With the number of texts that were truncated."""
    keys, vectors, cut = list(texts), dict[bytes, bytes](), 0
    for start in range(0, len(keys), PASSAGES_AT_A_TIME):
        batch = keys[start : start + PASSAGES_AT_A_TIME]
        found, short = models.embed([texts[key] for key in batch], "document")
        vectors |= {key: row.tobytes() for key, row in zip(batch, found, strict=True)}
        cut += short
    return vectors, cut


def _origin(source: DocumentFile) -> str:
    return json.dumps([(level, file.stamp, file.sha256) for level, file in source.inputs.items()])


def set_metadata(database: Any, file: str, metadata: Metadata) -> None:
    database.execute(
        "UPDATE documents SET json = ? WHERE file = ? AND json_extract(json, '$.document') = ?",
        [json.dumps(dataclasses.asdict(metadata)), file, metadata.document],
    )


def insert(
    database: Any,
    source: DocumentFile,
    key: str,
    documents: Documents,
    vectors: Mapping[bytes, bytes],
    config: RagSettings,
) -> None:
    database.execute("DELETE FROM files WHERE name = ?", [source.name])
    database.execute("INSERT INTO files VALUES (?, ?, ?, ?)", [source.name, key, source.file.sha256, _origin(source)])
    for metadata, passages in documents:
        described = json.dumps(dataclasses.asdict(metadata))
        owner = database.execute("INSERT INTO documents VALUES (NULL, ?, ?)", [source.name, described]).lastrowid
        for passage, text in zip(passages, _embedded_texts([(metadata, passages)], config), strict=True):
            terms = term_ids(text.removeprefix(config.rag.document_prefix), config.rag.language).tobytes()
            row = [owner, store.as_json(passage), terms, _key(text), vectors.get(_key(text), b"")]
            database.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?)", row)


def _warnings(
    documents: list[Metadata],
    skipped: list[str],
    empty: list[str],
    held: list[dict[str, Any]],
    cut: int,
    config: RagSettings,
) -> list[str]:
    unlimited = [each.document for each in documents if each.groups is None and not each.marks]
    versioned = {(each.title, each.id) for each in documents if each.version or each.effective}
    twins = [title for title, count in Counter(title for title, _ in versioned).items() if title and count > 1]
    mixed = any(each.groups for each in documents) and EVERYONE in config.rag.default_groups
    listed = {
        "These cannot be read, and are left out": [each["document"] for each in held if each["kind"] == UNREADABLE],
        "These mark themselves as restricted or not in force, and are held back": list(
            dict.fromkeys(each["document"] for each in held if each["kind"] != UNREADABLE)
        ),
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
