"""SQLite files. A transaction is whole or absent after a kill, and what is deleted is overwritten."""

import contextlib
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxformer.core.errors import UserError


class Schema(NamedTuple):
    tables: str
    format: int


@contextlib.contextmanager
def transaction(path: Path, schema: Schema, writes: bool = False, mode: int = 0o600) -> Iterator[sqlite3.Connection]:
    """One that `writes` makes the schema's tables if the file is new. A database of other tables is refused.

    A new file has this `mode` before it has any content, and so has its journal.
    """
    address = f"{path.resolve().as_uri()}?mode=rw"
    try:
        with contextlib.suppress(FileExistsError):
            if writes:
                path.touch(mode, exist_ok=False)
                path.chmod(mode)  # Whatever the umask.
        with contextlib.closing(sqlite3.connect(address, timeout=120, isolation_level=None, uri=True)) as database:
            database.execute("PRAGMA secure_delete = ON")
            database.execute("PRAGMA foreign_keys = ON")
            database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            if (version := format_of(database)) > schema.format:
                raise UserError(
                    f"{path} has format {version}, and this jaxformer reads up to {schema.format}. Upgrade it."
                )
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            if tables and not (version and tables.issuperset(re.findall(r"CREATE \w+ (\w+)", schema.tables))):
                raise UserError(f"{path} is a database that jaxformer did not make. Choose another --index.")
            if writes and not version:
                for statement in (*schema.tables.split(";"), f"PRAGMA user_version = {schema.format}"):
                    database.execute(statement)
            yield database
            database.execute("COMMIT")
    except (sqlite3.Error, PermissionError) as error:
        raise UserError(f"{path} cannot be {'written' if writes else 'read'}: {error}.") from None


def format_of(database: sqlite3.Connection) -> int:
    """0 until the first transaction has ended."""
    return database.execute("PRAGMA user_version").fetchone()[0]
