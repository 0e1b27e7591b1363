"""CSV and TSV as people and spreadsheets save them: any common separator, a title above the header, empty rows."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from jaxformer.core.errors import UserError
from jaxformer.data.cells import TableCell
from jaxformer.data.records import Reading, Role, find, missing, outer_names, plain_name
from jaxformer.data.textfile import MAX_RECORD, Placed, lines_of, open_text
from jaxformer.data.whole_rows import WholeRows, distinct_names

SEPARATORS = ",;\t|"
HEADER_LINES = 50  # How far down the header may be.
_NO_SEPARATOR = "\x1f"
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


class NoHeader(UserError):
    """No line at the top of a table names the first role."""


def read_table(path: Path, reading: Reading, is_csv: bool) -> Placed:
    with open_text(path, reading.encoding) as file:
        yield from table_records(lines_of(file, path), path, reading, is_csv)


def table_records(lines: Iterator[str], path: Path, reading: Reading, is_csv: bool) -> Placed:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    top = list(itertools.islice(lines, HEADER_LINES))
    if not "".join(top).strip():
        return
    if reading.columns:
        header = list(reading.columns)
        skipped, separator = _find_rows(top, path, len(header))
        firsts = [cell for cell in next(csv.reader(top[skipped:], delimiter=separator), [])[1:] if cell]
        # Stands in for the header line, which tells whether a space follows each separator.
        heading = f"{separator} " if all(cell.startswith(" ") for cell in firsts) else ""
    else:
        above, separator, header = _find_header(top, path, reading.roles[0])
        skipped, heading = above + 1, top[above]
    try:
        places = {name: header.index(name) for role in reading.roles if (name := find(role, header, "column"))}
    except UserError as error:
        raise UserError(f"{path} {error}") from None
    is_whole = isinstance(reading, WholeRows)
    every_column = {name: place for place, name in enumerate(distinct_names(header))}
    kept = every_column if is_whole or reading.keeps_all_columns else places
    # In a table of one column, a blank line is an empty cell, and the header's word may well be a text.
    keeps_all = is_whole and len(header) == 1
    named = max(place for place, name in enumerate(header) if name.strip()) + 1

    # Data sets write TSV with quotes as plain text, and spreadsheets with quotes around cells.
    guessed = reading.quoting is None and not is_csv and separator in "\t\x1f" and '"' not in heading
    rows = csv.reader(
        itertools.chain(top[skipped:], lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if guessed or reading.quoting is False else csv.QUOTE_MINIMAL,
        skipinitialspace=any(name.startswith(" ") for name in heading.split(separator)[1:]),
        strict=True,
    )
    line = skipped + 1
    try:
        for row in rows:
            if not "".join(row).strip():
                if keeps_all or (is_whole and len(row) > 1):
                    yield f"line {line}", dict(zip(kept, itertools.chain(row, itertools.repeat("")), strict=False))
            elif keeps_all or not _is_header(row, header, bool(reading.columns)):
                if len(row) < named or "".join(row[len(header) :]).strip():
                    raise csv.Error(f"it has {len(row)} cells, and the header has {len(header)}")
                row += [""] * (len(header) - len(row))
                cells = {name: TableCell(row[place]) if reading.scored else row[place] for name, place in kept.items()}
                for cell in (row[place] for place in places.values()) if guessed else ():
                    if cell.startswith('"') and (_QUOTED.fullmatch(cell) or len(header) == 1):
                        raise csv.Error("a cell is in quotes, which may or may not be part of its text")
                yield f"line {line}", cells
            line = skipped + 1 + rows.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. Correct the line, or say whether quotes enclose cells with"
            " --config.data.quoting=true or false."
        ) from None


def _is_header(row: list[str], header: list[str], loosely: bool) -> bool:
    """Tables that were joined with `cat` have their header again, perhaps after a byte-order mark."""
    row = [row[0].removeprefix("\N{BYTE ORDER MARK}"), *row[1:]]
    return list(map(plain_name, row)) == list(map(plain_name, header)) if loosely else row == header


def _cells(line: str, separator: str) -> list[str]:
    line = re.sub(r"[\r\n](?!\Z)", " ", line)  # A spreadsheet's row may have line breaks within it.
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_rows(top: list[str], path: Path, width: int) -> tuple[int, str]:
    """Of a table with no header: the lines of its title, and the separator that most often gives `width` cells."""
    if width == 1:
        return 0, _NO_SEPARATOR
    # Commas are the likeliest to be mere text, so they lose a tie.
    rows = {sign: [_cells(line, sign) for line in top] for sign in "\t|;,"}
    fits = {sign: [len(cells) >= width and not any(cells[width:]) for cells in rows[sign]] for sign in rows}
    separator = max(fits, key=lambda sign: sum(fits[sign]))
    if not any(fits[separator]):
        raise UserError(f"data.columns names {width} columns, but no line at the top of {path} has as many cells.")
    # With no header to go by, only an empty line tells a title from a broken first row.
    blank_lines = [index + 1 for index, line in enumerate(top[: fits[separator].index(True)]) if line.isspace()]
    return max(blank_lines, default=int(top[0].lower().startswith("sep="))), separator


def _find_header(top: list[str], path: Path, role: Role) -> tuple[int, str, list[str]]:
    """The first line with a cell that names the role: its index, its separator and its cells."""
    readings = [(i, sign, _cells(line, sign)) for i, line in enumerate(top) for sign in _NO_SEPARATOR + SEPARATORS]
    wanted = {plain_name(name) for usual in role.usual + role.unless for name in outer_names(usual)}
    for index, separator, cells in readings:
        if wanted & set(map(plain_name, cells)):
            before = next(csv.reader(top[index - 1 : index], delimiter=separator), []) if index else []
            if len(before) == len(cells) > 1 and all(map(str.strip, before[1:])):
                # A column of kinds, say, may hold the word "text". Taking that row for the header would train on it.
                first = next(row for _, tried, row in readings if tried == separator and len(row) == len(cells))
                raise NoHeader(
                    f"{path} {missing(role, first, 'column')} If line {index + 1} is the header, delete those above it."
                )
            return index, separator, cells
    filled = [[name for name in cells if name.strip()] for _, _, cells in readings]
    names = max(filled, key=lambda cells: min(len(cells), 2))  # The first line with several cells.
    raise NoHeader(
        f"{path} {missing(role, names, 'column')} If it has no header, name its columns with --config.data.columns=A,B."
    )
