"""Image and audio files. A record holds a file's hash, and the file is read where it lies whenever it is needed."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.data.files import File

T = TypeVar("T")

MAX_BYTES = 2**31
HASH_WORDS = 8

_by_hash: dict[str, File] = {}  # Each source adds its files whenever it is opened.


def remember(files: Iterable[File]) -> None:
    _by_hash.update({file.sha256: file._replace(path=storage.absolute(file.path)) for file in files})


def file_of(hash_: str | np.ndarray) -> File:
    """From a record's field, or from the same as `as_numbers` gives it."""
    return _by_hash[hash_ if isinstance(hash_, str) else hash_.astype("<i4").tobytes().hex()]


def as_numbers(hash_: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(hash_), "<i4")


def stamp_of(path: Path) -> storage.Stamp:
    try:
        stamp = storage.stamp_of(path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or 'it does not exist'}.") from None
    if not path.is_file():
        raise UserError(f"{path} is a folder, a pipe or a device, and a file is needed.")
    if stamp[0] > MAX_BYTES:
        raise UserError(f"{path} has {stamp[0]:,} bytes, past the limit of {MAX_BYTES:,}.")
    return stamp


def named(paths: Any) -> list[File]:
    """The file or the files that a user names."""
    listed = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
        raise UserError("An image or a clip is given as its file's path.")
    return [File(path, stamp_of(path), hashlib.sha256(_bytes(path)).hexdigest()) for path in map(storage.path, listed)]


def opened(file: File) -> io.BytesIO:
    content = _bytes(file.path)
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise UserError(f"{file.path} has changed since this command started. Start again once it is complete.")
    return io.BytesIO(content)


def _bytes(path: Path) -> bytes:
    try:
        return storage.read_bytes(path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None


def each(function: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
    """A parallel `map` in threads, which use all cores because the decoders release the GIL."""
    return list(_pool().map(function, *arguments))


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "media")
