"""An index's tables, and its content in memory."""

import json
import os
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.core.record import digest
from jaxformer.rag.database import Schema, format_of, transaction
from jaxformer.rag.documents import Passage
from jaxformer.rag.markup import Sentence
from jaxformer.rag.metadata import Metadata

FILE, LOCK = "index.sqlite", ".lock"
KEPT = ("rag.", "decode.", "data.encoding")  # The fields that an index stores.
FORMAT = 2
_TABLES = """
CREATE TABLE facts (json TEXT);
CREATE TABLE files (name TEXT PRIMARY KEY, key TEXT, sha256 TEXT, origin TEXT);
CREATE TABLE documents (id INTEGER PRIMARY KEY, file TEXT REFERENCES files ON DELETE CASCADE, json TEXT);
CREATE TABLE passages (
    id INTEGER PRIMARY KEY, document INTEGER REFERENCES documents ON DELETE CASCADE,
    json TEXT, terms BLOB, embedded BLOB, vector BLOB
);
CREATE INDEX documents_by_file ON documents (file);
CREATE INDEX passages_by_document ON passages (document)
"""
SCHEMA = Schema(_TABLES, FORMAT)
Origin = dict[
    int, tuple[storage.Stamp, str]
]  # The stamp and the hash of a file and of each YAML file that describes it.


def folder_of(index: Any) -> Path:
    if storage.in_bucket(index):
        raise UserError(f"An index is a folder on this machine's disk, and {index} is in a bucket.")
    return storage.path(index)


def facts_of(folder: Path) -> dict[str, Any] | None:
    """An index's "settings", "embedder", "docs" and "revision". None if no indexing has finished there."""
    if folder.is_dir() and not os.access(folder, os.X_OK):
        raise UserError(f"{folder} is closed to this account. Its owner can index with --config.rag.permissions=group.")
    if not (folder / FILE).exists():
        return None
    with transaction(folder / FILE, SCHEMA) as database:
        return _facts(database) if format_of(database) else None


def required_facts(folder: Path) -> dict[str, Any]:
    if (facts := facts_of(folder)) is None:
        raise UserError(f"{folder} holds no index. Make one with: jaxformer rag index DOCS --index={folder}")
    return facts


def keep_setting(folder: Path, path: str, value: Any) -> None:
    """One that does not decide what is stored. Assistants that are running take it up."""
    with (
        storage.writing(folder),
        filelock.FileLock(folder / LOCK),
        transaction(folder / FILE, SCHEMA, writes=True) as database,
    ):
        facts = _facts(database)
        facts |= {"settings": facts["settings"] | {path: value}, "revision": digest([facts["revision"], path, value])}
        database.execute("UPDATE facts SET json = ?", [json.dumps(facts)])


def _facts(database: sqlite3.Connection) -> dict[str, Any]:
    facts = json.loads(database.execute("SELECT json FROM facts").fetchone()[0])
    # Someone else's index could hold other fields, such as `imports`.
    return facts | {"settings": {path: value for path, value in facts["settings"].items() if path.startswith(KEPT)}}


def migrate(database: sqlite3.Connection) -> None:
    """Format 2 has each file's origin. Earlier versions must refuse it, since they would ignore its marks."""
    if format_of(database) < FORMAT:
        database.execute("ALTER TABLE files ADD COLUMN origin TEXT")
        database.execute(f"PRAGMA user_version = {FORMAT}")


def origins_in(database: sqlite3.Connection) -> dict[str, str | None]:
    return dict(database.execute(f"SELECT name, {'origin' if format_of(database) > 1 else 'NULL'} FROM files"))


@dataclass(frozen=True)
class Content:
    """An index in memory, sorted by file name so that no result depends on the order of indexing."""

    facts: dict[str, Any]
    documents: list[Metadata]
    hashes: list[str]  # Of each document's file.
    owners: np.ndarray  # Each passage's document.
    passages: Sequence[str]  # As JSON.
    terms: Sequence[bytes]
    vectors: np.ndarray
    files: Sequence[str] = ()  # Of each document.
    origins: dict[str, Origin | None] = field(default_factory=dict)  # By file. None: as format 1 read it.

    @classmethod
    def read(cls, folder: Path) -> "Content":
        required_facts(folder)
        with transaction(folder / FILE, SCHEMA) as database:
            facts = _facts(database)
            listed = database.execute(
                "SELECT id, json, sha256, file FROM documents JOIN files ON file = name ORDER BY file, id"
            ).fetchall()
            origins = origins_in(database).items()
            rows = database.execute("SELECT document, json, terms, vector FROM passages ORDER BY id").fetchall()
        places = {id_: place for place, (id_, *_) in enumerate(listed)}
        rows.sort(key=lambda row: places[row[0]])
        owners, passages, terms, vectors = ([row[at] for row in rows] for at in range(4))
        return cls(
            facts,
            [Metadata.from_json(text) for _, text, _, _ in listed],
            [sha256 for _, _, sha256, _ in listed],
            np.array([places[id_] for id_ in owners], int),
            passages,
            terms,
            np.frombuffer(b"".join(vectors), "<f4").reshape(len(rows), len(vectors[0]) // 4 if rows else 0),
            [file for *_, file in listed],
            {
                name: {level: (stamp, sha) for level, stamp, sha in json.loads(text)} if text else None
                for name, text in origins
            },
        )

    def passage(self, place: int) -> Passage:
        section, page, sentences = json.loads(self.passages[place])
        return Passage(section, page, [Sentence(text, quote or text, lead) for text, quote, lead in sentences])


def as_json(passage: Passage) -> str:
    sentences = [(text, None if quote == text else quote, lead) for text, quote, lead in passage.sentences]
    return json.dumps([passage.section, passage.page, sentences], ensure_ascii=False)
