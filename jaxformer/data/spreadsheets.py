"""Excel and OpenDocument workbooks. A sheet is read as the table that it would be saved as."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import python_calamine as calamine

from jaxformer.core.errors import UserError
from jaxformer.data.records import Reading
from jaxformer.data.tables import NoHeader, table_records
from jaxformer.data.textfile import Placed, head_of, open_bytes
from jaxformer.data.whole_rows import WholeRows


def read_spreadsheet(path: Path, reading: Reading) -> Placed:
    """The records of the one sheet that has the columns. Other sheets may hold notes."""
    found: dict[str, Placed] = {}
    refusals = []
    for name, rows in _sheets(path).items():
        lines = _lines(rows, isinstance(reading, WholeRows))
        records = table_records(lines, path, replace(reading, quoting=True), is_csv=True)
        try:
            with contextlib.suppress(StopIteration):
                found[name] = itertools.chain([next(records)], records)
        except NoHeader as error:
            refusals.append(error)
    if len(found) > 1:
        raise UserError(
            f"{path} has records on several sheets: {', '.join(found)}. Save each as a file, and name those to read."
        )
    if refusals and not found:
        raise refusals[0]
    for place, record in itertools.chain(*found.values()):
        yield place.replace("line", "row"), record


def _sheets(path: Path) -> dict[str, list[list[Any]]]:
    try:
        with open_bytes(path) as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
            return {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except calamine.CalamineError as error:
        head_of(path)  # It has a better message for a file that Git has not fetched.
        raise UserError(
            f"{path} cannot be read as a spreadsheet: {error}. If it is a table in text, set data.format=csv or tsv."
        ) from None


def _lines(rows: Iterable[list[Any]], keeps_empty: bool) -> Iterator[str]:
    for row in rows:
        # A workbook stores every number as a float.
        cells = [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in row]
        quoted = "\t".join('"' + cell.replace('"', '""') + '"' for cell in cells)
        yield (quoted if any(cells) or keeps_empty else "") + "\n"
