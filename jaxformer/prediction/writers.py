"""Rows to CSV, JSON lines or Parquet, a window at a time."""

import base64
import codecs
import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from jaxformer.core.errors import UserError, from_extra
from jaxformer.data.arrow_files import schema_of
from jaxformer.data.cells import without_formula
from jaxformer.data.textfile import head_of
from jaxformer.prediction.inputs import InputFile

Cells = Mapping[str, Any]
Added = dict[str, Any]  # Each new column's type: str, int, float, or a list of one of those, as [str].


class Joined(list[str]):
    """Labels, which a table's cell holds as a;b."""


class Writer:
    """It sees every row once before it writes any, since a header and a schema come first."""

    def __init__(self, source: InputFile) -> None:
        self.source = source
        self.columns: dict[str, Any] = {}
        self.warnings: list[str] = []

    def survey(self, rows: Sequence[Cells]) -> None:
        for row in rows:
            self.columns |= dict.fromkeys(name for name in row if name not in self.columns)

    def write(self, file: IO[bytes], added: Added, windows: Iterable[list[Cells]]) -> None:
        raise NotImplementedError


class JsonLines(Writer):
    def write(self, file: IO[bytes], added: Added, windows: Iterable[list[Cells]]) -> None:
        for rows in windows:
            file.write("".join(f"{_json(row)}\n" for row in rows).encode(errors="backslashreplace"))


class Csv(Writer):
    def write(self, file: IO[bytes], added: Added, windows: Iterable[list[Cells]]) -> None:
        names, formulas, source = [*self.columns, *added], 0, self.source

        def cell(value: Any) -> str:
            nonlocal formulas
            safe = without_formula(text := _text(value) or "")
            formulas += safe != text
            return safe

        def put(rows: Iterable[Iterable[Any]]) -> None:
            csv.writer(text := io.StringIO()).writerows(map(cell, row) for row in rows)
            file.write(text.getvalue().encode(errors="backslashreplace"))

        # Excel reads UTF-8 only after this mark, and Python's csv takes it for part of the first name.
        is_marked = source.format in ("csv", "tsv") and head_of(source.path).startswith(codecs.BOM_UTF8)
        if is_marked or source.format == "spreadsheet" or source.reading.encoding not in ("utf-8", "utf-8-sig"):
            file.write(codecs.BOM_UTF8)
        put([[getattr(name, "heading", name) for name in names]])
        for rows in windows:
            put(map(row.get, names) for row in rows)
        if formulas:
            self.warnings.append(
                f"Cells that got a ' in front, so that no spreadsheet runs them as formulas: {formulas:,}."
                " A .jsonl or .parquet output keeps them as they are."
            )


class Parquet(Writer):
    """An Arrow or Parquet file's columns keep their types. A column of JSON with mixed types becomes text."""

    def __init__(self, source: InputFile) -> None:
        super().__init__(source)
        self._arrow, self._as_text = from_extra("pyarrow", "parquet"), set[str]()
        self._schema = schema_of(source.path, source.format) if source.format in ("parquet", "arrow") else None

    def survey(self, rows: Sequence[Cells]) -> None:
        super().survey(rows)
        arrow = self._arrow
        for name in () if self._schema else self.columns.keys() - self._as_text:
            try:
                types = self.columns[name] or arrow.null(), arrow.array([row.get(name) for row in rows]).type
                schemas = [arrow.schema({name: each}) for each in types]
                self.columns[name] = arrow.unify_schemas(schemas, promote_options="permissive").types[0]
            except (arrow.ArrowException, OverflowError, UnicodeError):
                self.columns[name] = arrow.string()
                self._as_text.add(name)
                self.warnings.append(f'The column "{name}" has values of several types, so it is written as text.')

    def write(self, file: IO[bytes], added: Added, windows: Iterable[list[Cells]]) -> None:
        arrow, parquet = self._arrow, from_extra("pyarrow.parquet", "parquet")
        plain = {str: arrow.string(), int: arrow.int64(), float: arrow.float64()}
        schema = self._schema or arrow.schema(self.columns)
        for name, kind in added.items():
            schema = schema.append(
                arrow.field(name, arrow.list_(plain[kind[0]]) if isinstance(kind, list) else plain[kind])
            )
        try:
            with parquet.ParquetWriter(file, schema) as writer:
                for rows in windows:
                    rows = [{**row, **{name: _text(row.get(name)) for name in self._as_text}} for row in rows]
                    writer.write_table(arrow.Table.from_pylist(rows, schema))
        except (arrow.ArrowException, UnicodeError) as error:
            raise UserError(f"Parquet cannot hold the rows of {self.source.path}: {error}. Write a .jsonl.") from None


WRITERS: dict[str, type[Writer]] = {".csv": Csv, ".jsonl": JsonLines, ".parquet": Parquet}


def writer_for(output: Path) -> type[Writer]:
    if output.suffix.lower() not in WRITERS:
        raise UserError(f"The output {output} must end in one of {', '.join(WRITERS)}, which decides its format.")
    return WRITERS[output.suffix.lower()]


def _scalar(value: Any) -> str:
    """Such as a date, a decimal or an image's bytes from a Parquet file."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=_scalar, allow_nan=False)
    except ValueError:  # JSON has no NaN or infinity.
        return _json(json.loads(json.dumps(value, default=_scalar), parse_constant=lambda _: None))


def _text(value: Any) -> str | None:
    if isinstance(value, Joined):
        return ";".join(value)
    return None if value is None else _json(value) if isinstance(value, list | dict | bool) else _scalar(value)
