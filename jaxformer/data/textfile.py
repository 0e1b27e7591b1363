"""Opening a file as text, with errors that name the file and the line."""

import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from jaxformer import storage
from jaxformer.core.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD = 2**25  # Characters in a line, a paragraph or a cell. A whole text file has no limit.
HEAD_BYTES = 2**16
JSON_LINES = (".jsonl", ".ndjson")
_OTHER_SPELLINGS = dict.fromkeys((".jl", ".jsonlines", ".ldjson"), ".jsonl")
# Large dumps are made with `zstd --long=31`, whose window a decoder refuses by default.
_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((".zst", ".zstd"), _open_zstd),
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_UNPACK = "Unpack it, and name the files or their folder"
_CONVERT = "Save its records as JSON lines, CSV or Parquet"
# How a file starts that is no text, what it is, and the remedy. A PDF or an RTF file can be valid UTF-8.
_SIGNATURES = (
    (rb"PK\x03\x04", "a ZIP archive or an Office file", f"{_UNPACK}. A workbook's name must end in .xlsx or .ods"),
    (rb".{257}ustar[\0 ][0 ][0\0]|7z\xbc\xaf|Rar!\x1a", "an archive", _UNPACK),
    (
        rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18",
        "compressed",
        "Unpack it, or end its name in .gz, .bz2, .xz or .zst, whichever it is",
    ),
    (rb"%PDF-\d|\{\\rtf\d|\xd0\xcf\x11\xe0", "a PDF, RTF or Office document", "Save its text as a .txt file"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....W[AE]|fLaC\0|OggS\0", "an image or a clip", "Check objective.name"),
    (rb"SQLite format 3\0|\x93NUMPY|\x89HDF|\x80[\x02-\x05]|Obj\x01", "a database, an array or a pickle", _CONVERT),
    (rb"PAR1\x15|ARROW1\0|\xff{4}..\0\0", "Parquet or Arrow", "End its name in .parquet or .arrow"),
)
_STRAY = "If it is a stray file in a folder, name the others with a glob."

Placed = Iterator[tuple[str, Any]]  # Records as a file has them, each after words that say where, such as "line 3".


class Undecodable(UserError):
    """A file is not in the encoding that it was read with."""

    def __init__(self, fault: str, encoding: str) -> None:
        super().__init__(fault, encoding)
        self.fault, self.encoding = fault, encoding

    def __str__(self) -> str:
        return f"{self.fault} Save it as UTF-8, or set --config.data.encoding, such as to utf-16 or cp1252. {_STRAY}"


def format_of(path: Path) -> str:
    """The name's ending, before that of its compression."""
    ending = Path(path.stem if path.suffix.lower() in _DECOMPRESSORS else path.name).suffix.lower()
    return _OTHER_SPELLINGS.get(ending, ending)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's content, decompressed."""
    try:
        with storage.reading(path) as file, _DECOMPRESSORS.get(path.suffix.lower(), contextlib.nullcontext)(file) as x:
            yield x
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from None


def head_of(path: Path) -> bytes:
    with open_bytes(path) as file:
        return _fetched(file.read(HEAD_BYTES), path)


def _fetched(head: bytes, path: Path) -> bytes:
    if re.match(rb"version https://git-lfs\S+\s+oid sha256:", head):
        raise UserError(f"{path} is only a pointer to a file in Git LFS. Fetch that with `git lfs pull`.")
    return head


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    try:
        with _open(path, encoding, "strict") as file:
            yield file
    except UnicodeError as error:
        fault = f"{path}{_undecodable_line(path, encoding)} is not valid {encoding.removesuffix('-sig').upper()}"
        raise Undecodable(f"{fault} ({getattr(error, 'reason', error)}).", encoding) from None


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
    with open_bytes(path) as file:
        head = _fetched(file.peek(HEAD_BYTES), path)
        for signature, kind, remedy in _SIGNATURES:
            if re.match(signature, head, re.DOTALL):
                raise UserError(f"{path} is {kind}, not text. {remedy}. {_STRAY}")
        with io.TextIOWrapper(file, encoding, errors) as text:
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
