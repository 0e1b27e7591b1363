"""From a file to its documents."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.data.arrow_files import read_arrow, read_parquet, with_schema_names
from jaxformer.data.formats import FORMATS, reader_of
from jaxformer.data.json_files import read_json
from jaxformer.data.records import Document, Keyed, Reading, document_of
from jaxformer.data.spreadsheets import read_spreadsheet
from jaxformer.data.tables import read_table
from jaxformer.data.textfile import MAX_RECORD, Placed, format_of, lines_of, open_text, without_nul

CHUNK = 2**20
CONLL_U = ("id", "tokens", "lemma", "tags", "xpos", "feats", "head", "deprel", "deps", "misc")


def read_documents(path: Path, reading: Reading) -> Iterator[Document]:
    format_ = reader_of(path, reading)
    if format_ == "text":
        texts = _texts(path, reading)
        yield from (document_of({"text": text}, reading) for text in texts) if reading.plain else texts
        return
    if reading.label_names is not None and format_ in ("parquet", "arrow"):
        reading = dataclasses.replace(reading, label_names=with_schema_names(reading.label_names, path, format_))
    beside = dataclasses.replace(reading, folder=reading.folder or str(path.parent))
    try:
        yield from documents_of(RECORD_READERS[format_](path, reading), beside, f"{path}, ")
    except UserError as error:
        if format_ == "json" and reading.format == "auto" and format_of(path) not in FORMATS and not reading.keys:
            raise UserError(
                f"{error} It starts as JSON does. To read it as plain text, set data.format=text."
            ) from None
        raise


def documents_of(records: Iterable[tuple[str, Any]], reading: Reading, prefix: str = "") -> Iterator[Document]:
    for place, record in records:
        try:
            yield _placed(document_of(record, reading), prefix + place)
        except UserError as error:
            raise UserError(f"{prefix}{place}: {error}") from None


def read_parallel(paths: list[Path], reading: Reading) -> Iterator[Document]:
    """Line n of the first file goes with line n of the second."""
    with open_text(paths[0], reading.encoding) as first, open_text(paths[1], reading.encoding) as second:
        names = [role.usual[0] for role in reading.roles]
        pairs = itertools.zip_longest(lines_of(first, paths[0]), lines_of(second, paths[1]))
        matched = 0
        for number, lines in enumerate(pairs, 1):
            matched += None not in lines
            texts = [(line or "").removesuffix("\n") for line in lines]
            if None in lines and "".join(texts).strip():
                raise UserError(
                    f"{paths[lines.index(None)]} ends at line {matched:,}, and the file beside it goes on."
                    " Parallel files must match line for line."
                )
            if None in lines:  # Blank lines at the end of just one file.
                continue
            try:
                filled = (any if reading.scored else all)(map(str.strip, texts))
                document = document_of(dict(zip(names, texts, strict=False)), reading) if filled else ""
                yield _placed(document, f"{paths[0]}, line {number}")
            except UserError as error:
                raise UserError(f"{paths[0]}, line {number}: {error}") from None


def _placed(document: str | Keyed, place: str) -> Document:
    return document._replace(place=place) if isinstance(document, Keyed) else document


def _texts(path: Path, reading: Reading) -> Iterator[Document]:
    if reading.keys and not reading.plain:
        raise UserError(f"{path} is read as plain text, but records are needed. Change data.format.")
    if reading.unit == "file":
        yield _chunks(path, reading.encoding)
        return
    with open_text(path, reading.encoding) as file:
        for _, lines in _groups(lines_of(file, path), path, reading.unit == "line"):
            yield "".join(lines).removesuffix("\n")


def _chunks(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while chunk := file.read(CHUNK):
            yield without_nul(chunk, path)


def _groups(lines: Iterator[str], path: Path, singly: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each run of lines between blank ones, with the number of its first."""
    group: list[str] = []
    size = 0
    for number, line in enumerate(itertools.chain(lines, ["\n"]), 1):
        if group and (singly or line.isspace()):
            yield number - len(group), group
            group, size = [], 0
        if not line.isspace():
            group.append(line)
            if (size := size + len(line)) > MAX_RECORD:
                raise UserError(f"{path}, line {number}: a paragraph passes the limit of {MAX_RECORD:,} characters.")


def _conll(path: Path, reading: Reading) -> Placed:
    """A word on each line, first, and its tag last, unless data.columns or the CoNLL-U format say otherwise."""
    names = reading.columns or (CONLL_U if format_of(path) == ".conllu" else ())
    width = len(names)
    with open_text(path, reading.encoding) as file:
        for first, lines in _groups(lines_of(file, path), path):
            rows: list[list[str]] = []
            for number, line in enumerate(lines, first):
                comment = not rows and re.match(r"# [\w. ]+ = |# new(doc|par)$", line)
                if comment or line.startswith("-DOCSTART-") or (names == CONLL_U and re.match(r"#|\d+[-.]", line)):
                    continue
                rows.append(re.split("\t" if "\t" in line.strip() else " +", line.strip(" \t\n")))
                if len(rows[-1]) != (width := width or max(len(rows[-1]), 2)):
                    raise UserError(
                        f"{path}, line {number} has {len(rows[-1])} columns where {width} are expected. CoNLL has a"
                        " word and its tags on each line, and an empty line after each sentence. Or set data.format."
                    )
            if rows:
                columns = [list(column) for column in zip(*rows, strict=True)]
                record = (
                    dict(zip(names, columns, strict=True)) if names else {"tokens": columns[0], "tags": columns[-1]}
                )
                yield f"line {first}", {"text": record.get("tokens")} | record


RECORD_READERS: dict[str, Callable[[Path, Reading], Placed]] = {
    "json": read_json,
    "csv": partial(read_table, is_csv=True),
    "tsv": partial(read_table, is_csv=False),
    "conll": _conll,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "spreadsheet": read_spreadsheet,
}
