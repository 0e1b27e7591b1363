"""Rows of cells as titles, notes and tables, and CSV files as such rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable

from jaxformer.data.tables import HEADER_LINES, SEPARATORS
from jaxformer.rag.markup import Outline, Unreadable

MAX_CELLS = 200_000
_FIGURE = re.compile(r"\W{0,3}(?!(?:19|20)\d\d\b)\d.{0,15}")  # Not a year, which may head a column.


class Spanned(str):
    """The text of a merged cell, in a column other than its first."""


def check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise Unreadable(f"it has more than the limit of {MAX_CELLS:,} cells. Split it.")


def add_rows(outline: Outline, rows: Iterable[list[str]]) -> None:
    """A table's header is its first row with several cells. A row with one is a title or a note."""
    header: list[str] | None = None
    after_gap, is_grouped, has_figures, lead = False, False, False, ""
    for row in rows:
        cells = [" ".join(cell.split()) for cell in row]
        filled = [text for text, cell in zip(cells, row, strict=True) if text and not isinstance(cell, Spanned)]
        figures = any(map(_FIGURE.fullmatch, filled))
        spans = any(cell and isinstance(cell, Spanned) for cell in row)
        if not filled:
            after_gap = True
            continue
        if len(filled) == 1:
            outline.paragraph(text := next(cell for cell in row if cell.strip()))
            if header is None or after_gap or spans:  # A short one, such as "Contractors", heads the rows below it.
                lead = f"{filled[0].rstrip(':')}:" if len(text) <= 80 and not text.endswith(".") else ""
            continue
        is_pair = len(filled) == 2 and (filled[0].endswith(":") or bool(_FIGURE.fullmatch(filled[1])))
        is_wider = header is not None and len(filled) > max(sum(map(bool, header)), 2) and not figures
        follows_table = after_gap and (has_figures or not header)
        if header and is_grouped and not figures:  # "Hotel" above "London" and "Paris"
            names = itertools.zip_longest(header, cells, fillvalue="")
            header, is_grouped = [" ".join(dict.fromkeys(filter(None, pair))) for pair in names], False
        elif header is None or (is_wider and (after_gap or not header)) or (follows_table and not figures):
            header, is_grouped, has_figures = [] if is_pair else cells, spans, False
            if is_pair:
                outline.row(header, cells, " | ".join(filled), lead)
            else:
                outline.header(header)
        else:
            outline.row(header, cells, " | ".join(filled), lead)
            is_grouped, has_figures = False, has_figures or figures
        after_gap = False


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
