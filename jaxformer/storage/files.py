"""Files that a killed process leaves either whole or as they were."""

import contextlib
import errno
import io
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxformer.core.errors import CannotWrite, UserError, remedy_for
from jaxformer.storage.lease import check_owned
from jaxformer.storage.paths import in_bucket, store_of


def reading(file: Path) -> io.BufferedReader:
    return io.BufferedReader(file.open("rb"), 2**20) if in_bucket(file) else file.open("rb")  # type: ignore[type-var]


def read_bytes(file: Path) -> bytes:
    """In a bucket this is one request, so it reads one version of a file that is being replaced."""
    return store_of(file).cat_file(str(file)) if in_bucket(file) else file.read_bytes()


def read_range(file: Path, start: int, stop: int) -> bytes:
    """Part of an object in a bucket."""
    return store_of(file).cat_file(str(file), start=start, end=stop)


def read_json(file: Path, kind: type = dict) -> Any:
    """The object or the list in a file, or None if there is no such file."""
    try:
        value = json.loads(read_bytes(file))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError, OSError) as error:
        raise UserError(f"{file} cannot be read: {error}. Restore it, or use another folder.") from None
    if not isinstance(value, kind):
        raise UserError(
            f"{file} holds no JSON {'object' if kind is dict else 'list'}. Restore it, or use another folder."
        )
    return value


@contextlib.contextmanager
def writing(place: Path, elsewhere: str = "Choose another folder.") -> Iterator[None]:
    """Names the place and the remedy if the disk refuses what the block writes."""
    try:
        yield
    except OSError as error:
        is_read_only = error.errno in (errno.EROFS, errno.EACCES, errno.EPERM)
        if not (error.errno and (remedy := elsewhere if is_read_only else remedy_for(error))):
            raise
        raise CannotWrite(f"{place} cannot be written: {error.strerror}. {remedy}") from None


def write_atomically(file: Path, content: bytes) -> None:
    if in_bucket(file):
        check_owned(file)
        store_of(file).pipe_file(str(file), content)  # An object appears whole or not at all.
        return
    with partial_of(file) as partial:
        with writing(file), synced(partial) as opened:
            opened.write(content)
        partial.replace(file)


@contextlib.contextmanager
def synced(file: Path) -> Iterator[IO[bytes]]:
    """A new file, whose content is on the disk once the block ends."""
    with file.open("wb") as opened:
        yield opened
        opened.flush()
        os.fsync(opened.fileno())


@contextlib.contextmanager
def partial_of(file: Path) -> Iterator[Path]:
    """A hidden name beside the file, to write under. Whatever still has it after the block is deleted."""
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        yield partial
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(file: Path, value: Any) -> None:
    write_atomically(file, to_json(value).encode())


def to_json(value: Any, indent: int | None = 2) -> str:
    """Strict JSON: NaN and the infinities become null."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(value), indent=indent) + "\n"


def upload(local: Path, file: Path) -> None:
    store_of(file).put_file(str(local), str(file))
