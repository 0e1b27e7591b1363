"""The audit log, beside the index. Each use of it first deletes what is past the retention period."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.inference.loading import PathLike
from jaxformer.rag import permissions, store
from jaxformer.rag.database import Schema, transaction
from jaxformer.rag.settings import configured

_TABLES = """
CREATE TABLE entries (id INTEGER PRIMARY KEY, time REAL, user TEXT, json TEXT);
CREATE TABLE uses (entry INTEGER REFERENCES entries ON DELETE CASCADE, document TEXT);
CREATE INDEX entries_by_time ON entries (time);
CREATE INDEX uses_by_entry ON uses (entry)
"""
_CHOSEN = (
    "WHERE (:user IS NULL OR user = :user)"
    " AND (:document IS NULL OR id IN (SELECT entry FROM uses WHERE document = :document))"
)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[sqlite3.Connection]:
    facts = store.required_facts(folder)
    settings = configured(facts["settings"]).rag
    mode = permissions.MODES[settings.permissions][0]
    with transaction(folder / permissions.LOG, Schema(_TABLES, 1), writes=True, mode=mode) as database:
        if not facts.get("marked"):  # Format 1 left its files open to all.
            permissions.restrict(folder, settings.permissions)
        database.execute("DELETE FROM entries WHERE time < ?", [time.time() - settings.retention_days * 86400])
        yield database


def add(folder: Path, entry: dict[str, Any]) -> None:
    now = time.time()
    text = json.dumps({"time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))} | entry)
    names = {_key(passage[key]) for passage in entry["passages"] for key in ("document", "id")}
    with _opened(folder) as database:
        id_ = database.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?)", [now, _key(entry["user"]), text]).lastrowid
        database.executemany("INSERT INTO uses VALUES (?, ?)", [(id_, name) for name in names])


def _key(name: str | None) -> str | None:
    return name and name.strip().casefold().encode(errors="backslashreplace").decode()


def audit(index: PathLike, *, user: str | None = None, document: str | None = None) -> dict[str, Any]:
    """The entries, from the oldest. `document` is a file's name within the indexed folder, or an id."""
    with _opened(store.folder_of(index)) as database:
        rows = database.execute(f"SELECT json FROM entries {_CHOSEN} ORDER BY id", _of(user, document))
        return {"entries": [json.loads(text) for (text,) in rows]}


def purge(index: PathLike, *, user: str | None = None, document: str | None = None) -> dict[str, Any]:
    """Deletes a person's entries, or those with a passage of a document. With both, only those that have both."""
    if not (_key(user) or _key(document)):
        raise UserError("Name the --user or the --document whose entries are to be deleted.")
    with _opened(store.folder_of(index)) as database:
        return {"deleted": database.execute(f"DELETE FROM entries {_CHOSEN}", _of(user, document)).rowcount}


def _of(user: str | None, document: str | None) -> dict[str, str | None]:
    return {"user": _key(user), "document": _key(document)}
