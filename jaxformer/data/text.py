"""Text shards: a part's documents end to end in UTF-8, with a table of where each ends and what it hashes to."""

import bisect
import hashlib
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxformer import storage
from jaxformer.data.cache import Facts
from jaxformer.data.records import Document, Keyed

DOCUMENT = np.dtype([("end", "<i8"), ("hash", "<u8")])
_TABLE_CHUNK = 2**16
_SEARCH_BYTES = 4096
# Just before a run of spaces no token is cut in two. Failing that, at least no character is.
_BOUNDARIES = re.compile(rb"(?<=\S)\s"), re.compile(rb"(?<=.)[^\x80-\xbf]", re.DOTALL)


def write_text(read: Callable[[], Iterator[Document]], folder: Path, prefix: str = "") -> Facts:
    content, documents, empty = hashlib.sha256(), 0, 0
    with (folder / f"{prefix}text.bin").open("wb") as text, (folder / f"{prefix}documents.bin").open("wb") as table:
        end = 0
        for document in read():
            key = None
            if isinstance(document, Keyed):
                key, document = hashlib.sha256(document.key.encode()), document.json
            size, is_empty, document_hash = 0, True, hashlib.sha256()
            for chunk in (document,) if isinstance(document, str) else document:
                encoded = chunk.encode()
                size += text.write(encoded)
                document_hash.update(encoded)
                is_empty = is_empty and not chunk.strip()
            if is_empty:
                text.seek(end)
                empty += 1
                continue
            end += size
            documents += 1
            content.update(document_hash.digest())
            table.write(struct.pack("<q8s", end, (key or document_hash).digest()))
        text.truncate(end)
    return {"size": end, "documents": documents, "empty": empty, "digest": content.hexdigest(), "prefix": prefix}


def hash_of(key: str) -> int:
    """What a shard's table holds for a text, or for a record with this key."""
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")


class TextWindow(NamedTuple):
    """A stretch of a shard's text, and the documents that reach into it. Offsets count from the shard's start."""

    start: int
    text: bytes
    starts: np.ndarray
    ends: np.ndarray
    hashes: np.ndarray


@dataclass(frozen=True)
class TextShard:
    folder: Path
    size: int
    documents: int
    empty: int
    digest: str
    prefix: str  # Of its files' names.

    def table(self, numbers: range | None = None) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each document's start, end and hash, a chunk of documents at a time."""
        first, stop = (0, self.documents) if numbers is None else (numbers.start, numbers.stop)
        with self._file("documents.bin").open("rb") as file:
            file.seek(max(first - 1, 0) * DOCUMENT.itemsize)
            previous = np.fromfile(file, DOCUMENT, 1)["end"][0] if first else 0
            for start in range(first, stop, _TABLE_CHUNK):
                chunk = np.fromfile(file, DOCUMENT, min(_TABLE_CHUNK, stop - start))
                yield np.append(previous, chunk["end"][:-1]), chunk["end"], chunk["hash"]
                previous = chunk["end"][-1]

    def whole_documents(self, numbers: range | None = None) -> Iterator[tuple[str, int]]:
        """The text and hash of each document, or of those with these consecutive numbers."""
        with self._file("text.bin").open("rb") as file:
            for starts, ends, hashes in self.table(numbers):
                file.seek(starts[0])
                for size, hash_ in zip((ends - starts).tolist(), hashes.tolist(), strict=True):
                    yield file.read(size).decode(), hash_

    def boundary(self, offset: int) -> int:
        """The first place from `offset` on where the text can be cut without harm."""
        if not 0 < offset < self.size:
            return min(max(offset, 0), self.size)
        ends = self._documents()["end"]
        end = int(ends[_bisect(ends, offset - 1)])
        ahead = self._read(offset - 1, min(end, offset + _SEARCH_BYTES))
        found = _BOUNDARIES[0].search(ahead) or (end > offset + _SEARCH_BYTES and _BOUNDARIES[1].search(ahead))
        return offset - 1 + found.start() if found else end

    def window(self, start: int, stop: int) -> TextWindow:
        """The text between the boundaries at `start` and at `stop`. Windows that meet tile the text exactly."""
        return self.between(self.boundary(start), self.boundary(stop))

    def between(self, start: int, stop: int) -> TextWindow:
        """Exactly these bytes of the text."""
        table = self._documents()
        first = _bisect(table["end"], start)
        chosen = np.array(table[first : _bisect(table["end"], stop - 1) + 1 if stop > start else first])
        starts = np.append(table["end"][first - 1] if first else 0, chosen["end"])[:-1]
        return TextWindow(start, self._read(start, stop), starts, chosen["end"], chosen["hash"])

    def character_boundary(self, offset: int) -> int:
        found = _BOUNDARIES[1].search(self._read(offset - 1, offset + 4))
        return offset - 1 + found.start() if found else self.size

    def _file(self, name: str) -> Path:
        return storage.fetched(self.folder / f"{self.prefix}{name}")

    def _documents(self) -> np.ndarray:
        return np.memmap(self._file("documents.bin"), DOCUMENT, "r")

    def _read(self, start: int, stop: int) -> bytes:
        with self._file("text.bin").open("rb") as file:
            file.seek(start)
            return file.read(stop - start)


def _bisect(ends: np.ndarray, offset: int) -> int:
    """The document that holds a byte. np.searchsorted would first copy the whole strided column."""
    return bisect.bisect_right(ends, offset)
