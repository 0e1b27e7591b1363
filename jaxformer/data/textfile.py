"""Opening a file as text, with errors that name the file and the line."""

import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxformer import storage
from jaxformer.core.errors import UserError

MAX_RECORD = 2**25  # Characters in a line, a paragraph or a cell. A whole text file has no limit.

Placed = Iterator[tuple[str, Any]]  # Records as a file has them, each after words that say where, such as "line 3".


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    try:
        with _open(path, encoding, "strict") as file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path}{_undecodable_line(path, encoding)} is not valid {encoding.removesuffix('-sig').upper()}"
            f" ({getattr(error, 'reason', error)}). If it is text, save it as UTF-8 or set --config.data.encoding,"
            " for example to utf-16 or cp1252. If not, leave it out with a glob."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}.") from None


def lines_of(file: IO[str], path: Path) -> Iterator[str]:
    for number in itertools.count(1):
        line = file.readline(MAX_RECORD + 1)
        if not line:
            return
        if len(line) > MAX_RECORD:
            raise UserError(f"{path}, line {number} is longer than the limit of {MAX_RECORD:,} characters.")
        yield without_nul(line, path)


def without_nul(text: str, path: Path) -> str:
    # Archives, arrays and UTF-16 can all be valid UTF-8 by chance, and would train a model on nonsense.
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, so it is not text, or needs --config.data.encoding=utf-16-le.")
    return text


@contextlib.contextmanager
def _open(path: Path, encoding: str, errors: str) -> Iterator[IO[str]]:
    with storage.reading(path) as file:
        content: Any = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
        with io.TextIOWrapper(content, encoding, errors) as text:
            yield text


def _undecodable_line(path: Path, encoding: str) -> str:
    line = 1
    with contextlib.suppress(UnicodeError), _open(path, encoding, "surrogateescape") as file:
        while chunk := file.read(2**20):
            bad = re.search("[\udc80-\udcff]", chunk)
            line += chunk.count("\n", 0, bad.start() if bad else None)
            if bad:
                return f", line {line}"
    return ""
