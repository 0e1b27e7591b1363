"""Rows of cells as titles, notes and tables, and CSV files as such rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from jaxformer.data.tables import HEADER_LINES, SEPARATORS
from jaxformer.rag.markup import Outline, Unreadable

MAX_CELLS = 200_000
_FIGURE = re.compile(r"\W{0,3}(?!(?:19|20)\d\d\b)\d.{0,15}")  # Not a year, which may head a column.


class Spanned(str):
    """The text of a merged cell, in a column other than its first."""


def check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise Unreadable(f"it has more than the limit of {MAX_CELLS:,} cells. Split it.")


class _Row(NamedTuple):
    cells: list[str]
    filled: list[str]  # A merged cell counts once.
    has_figures: bool
    spans: bool


def _row(texts: list[str]) -> _Row:
    cells = [" ".join(text.split()) for text in texts]
    filled = [cell for cell, text in zip(cells, texts, strict=True) if cell and not isinstance(text, Spanned)]
    return _Row(cells, filled, any(map(_FIGURE.fullmatch, filled)), len(filled) < sum(map(bool, cells)))


def add_rows(outline: Outline, texts: Iterable[list[str]]) -> None:
    """A table's header is its first row with several cells. A row with one is a title or a note."""
    header: _Row | None = None
    body, lead, has_subheadings = list[_Row](), "", False
    rows = [_row([]), *map(_row, texts), _row([])]
    for above, row, below in zip(rows, rows[1:], rows[2:], strict=False):
        if len(row.filled) == 1:
            outline.paragraph(text := row.filled[0])
            # "Contractors" heads the rows below it. Amid a table it may as well be a row whose other cells are empty.
            is_heading = not (body and above.filled) or row.spans or has_subheadings
            has_subheadings = is_heading and header is not None and bool(above.filled or has_subheadings)
            lead = (
                f"{text.rstrip(':')}:"
                if is_heading and len(text) <= 80 and not re.search(r"\.$|: |^\W*$", text)
                else ""
            )
        elif not row.filled:
            continue
        elif header is above and _is_second_header(above, row, below):
            header = row._replace(cells=_joined(above, row))
        elif header is None or (len(above.filled) < 2 and _starts_a_table(header, body, row, below)):
            if len(row.filled) == 2 and (row.filled[0].endswith(":") or _FIGURE.fullmatch(row.filled[1])):
                header, body = _row([]), [row]  # A name and its value.
                outline.row([], row.cells, " | ".join(row.filled), lead)
            else:
                header, body = row, []
                outline.header(row.cells)
        elif not header.cells and len(row.filled) > 2 and not row.has_figures:
            header, body = row, []
        else:
            outline.row(header.cells, row.cells, " | ".join(row.filled), lead)
            body.append(row)


def _is_second_header(first: _Row, row: _Row, below: _Row) -> bool:
    """As "London" and "Paris" are, under one "Hotel"."""
    covered = zip(first.cells, row.cells, strict=False)
    under_blank = any(cell and not name for name, cell in itertools.dropwhile(lambda pair: not pair[0], covered))
    return not row.has_figures and (first.spans or (under_blank and below.has_figures))


def _joined(first: _Row, second: _Row) -> list[str]:
    groups = list(first.cells)
    for place in () if first.spans else range(1, len(groups)):
        groups[place] = groups[place] or groups[place - 1]
    pairs = itertools.zip_longest(groups, second.cells, fillvalue="")
    return [" ".join(dict.fromkeys(filter(None, pair))) for pair in pairs]


def _starts_a_table(header: _Row, body: list[_Row], row: _Row, below: _Row) -> bool:
    """Of a row after a gap or a title, which may also go on with the last table."""
    is_wider = len(row.filled) > sum(map(bool, header.cells))
    lacks_figures = bool(body) and body[-1].has_figures and below.has_figures
    return not row.has_figures and (is_wider or lacks_figures)


def of_csv(text: str) -> Outline:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    named = re.match(r"(?i)sep=(.)\r?\n", text)
    text = text[named.end() :] if named else text
    # Commas are the likeliest to be mere text, so they lose a tie.
    separator = named[1] if named else max(reversed(SEPARATORS), key=lambda sign: _regularity(text, sign))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows, cells, width = list[list[str]](), 0, 0
    try:
        for row in reader:
            check_size(cells := cells + len(row))
            rows.append(row)
            if not any(row) or (not width and sum(map(bool, row)) > 1 and not row[0].endswith(":")):
                width = len(row) if any(row) else 0
            if width and any(row[width:]):  # As with 1,500 outside quotes, which would put 500 in the next column.
                raise csv.Error(f"it has {len(row)} cells, and the header has {width}")
    except csv.Error as error:
        raise Unreadable(f"line {reader.line_num} is not CSV: {error}. Correct its quotes or separators.") from None
    add_rows(outline := Outline(), rows)
    return outline


def _regularity(text: str, separator: str) -> int:
    """How many of the first rows have the same number of cells, if that is more than one."""
    rows = csv.reader(io.StringIO(text[: 2**16]), delimiter=separator, skipinitialspace=True)
    widths = Counter(len(row) for row in itertools.islice(rows, HEADER_LINES) if len(row) > 1)
    return max(widths.values(), default=0)
