"""A workbook as Excel shows it. The reader of data sets sees neither hidden rows nor number formats."""

import datetime
import decimal
import io
import itertools
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from jaxformer.core.errors import from_extra
from jaxformer.rag import office
from jaxformer.rag.grids import Spanned, add_rows, check_size
from jaxformer.rag.markup import Outline

_MARGINS = ("oddHeader", "oddFooter", "evenHeader", "evenFooter", "firstHeader", "firstFooter")
_FORMAT_PART = re.compile(r'"[^"]*"|\\.|[_*].|\[[^]]*]|(?i:general)|[#0?][#0?,.]*|\.[#0?]+|.')


def of_excel(content: bytes) -> Outline:
    openpyxl = from_extra("openpyxl", "rag")
    with office.archive_of(content, "an Excel file") as archive:
        check_size(_cell_count(archive, openpyxl))
        book = openpyxl.load_workbook(io.BytesIO(content), data_only=True, keep_links=False, rich_text=True)
        outline = Outline(properties=office.properties_of(archive), margins=_text_boxes(archive))
        for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
            outline.sheets.append(sheet.title)
            outline.openings.append([])
            outline.heading(2, "" if re.fullmatch(r"Sheet ?\d*", sheet.title) else sheet.title)
            parts = (getattr(getattr(sheet, name), side) for name in _MARGINS for side in ("left", "center", "right"))
            outline.margins += [re.sub("&[A-Z]", " ", part.text) for part in parts if part.text]
            add_rows(outline, _rows(sheet))
    return outline


def _cell_count(archive: zipfile.ZipFile, openpyxl: Any) -> int:
    """Before the library makes an object for each, also within a merged range."""
    count = 0
    for xml in (archive.read(name) for name in archive.namelist() if re.search(r"worksheets/[^/]*\.xml$", name)):
        count += xml.count(b"<c ") + xml.count(b"<c>") + xml.count(b":c ")
        for cells in re.findall(rb'(?:mergeCell|hyperlink) [^>]*?ref="(\w+:\w+)"', xml):
            left, top, right, bottom = openpyxl.utils.range_boundaries(cells.decode())
            count += ((right or 2**14) - (left or 1) + 1) * ((bottom or 2**20) - (top or 1) + 1)
    return count


def _text_boxes(archive: zipfile.ZipFile) -> list[str]:
    """Excel has no watermarks, so people lay a text box over the sheet."""
    drawings = [office.parsed(archive.read(x)) for x in archive.namelist() if re.fullmatch(r"xl/drawings/\w+\.xml", x)]
    return ["".join(line.itertext()) for drawing in drawings for line in drawing.iter("{*}p")]


def _rows(sheet: Any) -> Iterator[list[str]]:
    hidden_rows = {number for number, row in sheet.row_dimensions.items() if row.hidden or row.height == 0}
    narrow = [each for each in sheet.column_dimensions.values() if each.hidden or each.width == 0]
    hidden_columns = {number for each in narrow for number in range(each.min, min(each.max, 2**14) + 1)}
    may_be_filled = bool(sheet.tables or sheet.conditional_formatting)
    # iter_rows would make every empty cell up to the last one that has a format.
    texts = {place: text for place, cell in sheet._cells.items() if (text := _shown(cell, may_be_filled))}
    for merged in sheet.merged_cells.ranges:
        columns = [each for each in range(merged.min_col, merged.max_col + 1) if each not in hidden_columns]
        if text := texts.get((merged.min_row, merged.min_col), ""):
            for row, column in itertools.product(range(merged.min_row, merged.max_row + 1), columns):
                texts[row, column] = text if column == columns[0] else Spanned(text)
    rows = defaultdict[int, dict[int, str]](dict)
    for (row, column), text in texts.items():
        if row not in hidden_rows and column not in hidden_columns:
            rows[row][column] = text
    columns = sorted({column for cells in rows.values() for column in cells})
    check_size(len(rows) * len(columns) // 10)  # Empty cells cost far less.
    for last, row in itertools.pairwise([0, *sorted(rows)]):
        if any(between not in hidden_rows for between in range(last + 1, row)):
            yield []
        yield [rows[row].get(column, "") for column in columns]


def _shown(cell: Any, may_be_filled: bool) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    color = cell.font.color
    is_white = color is not None and not color.tint and (color.theme == 0 or str(color.rgb)[2:] == "FFFFFF")
    if is_white and not (may_be_filled or cell.fill.fill_type):
        return ""
    if isinstance(value, list):  # Rich text. A plain part has the cell's font.
        value = "".join(str(part) for part in value if not getattr(part, "font", cell.font).strike)
    elif cell.font.strike:
        return ""
    return formatted(value, cell.number_format)


def formatted(value: Any, number_format: str) -> str:
    """With its format's rounding, percent sign, currency and unit. Dates are in ISO form."""
    sections: list[list[str]] = [[]]
    for part in _FORMAT_PART.findall(number_format):
        if part == ";":
            sections.append([])
        else:
            sections[-1].append(part)
    if isinstance(value, str | bool):
        return "" if sections[3:] == [[]] else value if isinstance(value, str) else str(value).upper()
    if not sections[0]:
        return ""
    if isinstance(value, datetime.timedelta):
        return "{}:{:02}".format(*divmod(round(value.total_seconds() / 60), 60))
    if isinstance(value, datetime.date | datetime.time):
        return re.sub(r" 00:00:00$|(?<=:\d\d):00$", "", str(value))
    place = 1 if value < 0 and sections[1:] else 2 if value == 0 and sections[2:] else 0
    parts = sections[place]
    digits = [part for part in parts if re.fullmatch(r"[#0?.][#0?,.]*|(?i:general)", part)]
    if len(digits) > 1 or any(re.match(r"\[[<>=]", part) for section in sections for part in section) or "@" in parts:
        return f"{value:.15g}"  # A fraction, an exponent, a phone number or a condition.
    number = abs(decimal.Decimal(f"{value:.15g}")) * 100 ** parts.count("%")
    text = "".join(_digits(number, part) if part in digits else _literal(part) for part in parts).strip()
    return f"-{text}" if value < 0 and text and not re.search("[-(]", text) else text


def _digits(number: decimal.Decimal, pattern: str) -> str:
    if pattern.casefold() == "general":
        return f"{number:f}"
    number /= 1000 ** (len(pattern) - len(pattern := pattern.rstrip(",")))  # Each comma at the end means thousands.
    whole, _, fraction = pattern.partition(".")
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        before, _, after = format(number, f"{',' if ',' in whole else ''}.{len(fraction)}f").partition(".")
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    return before.zfill(whole.count("0")) + (f".{after}" if after else "")


def _literal(part: str) -> str:
    if currency := re.match(r"\[\$([^]-]*)", part):
        return currency[1]
    return "" if part[0] in "[_*" else part[1:] if part[0] == "\\" else part.strip('"')
