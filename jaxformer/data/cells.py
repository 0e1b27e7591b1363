"""Lists and objects in a table's cells, as JSON, Python or NumPy spell them."""

import re
from typing import Any

from jaxformer.core.values import literal

_ITEM_END = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[}\d])(\s++(?=['"{\d-]))?"""  # And spaces in the place of a comma.
    r"|array\(|(?<=\])(?:,\s+dtype=[^)]{1,20})?\)",
    re.DOTALL,
)
_SIGNED = re.compile(r" *[+-][\d.,]*([eE][+-]?\d+)?%? *")


class TableCell(str):
    """Text from a table, which has no other way to hold a list than to spell it."""


def without_formula(text: str) -> str:
    """With an apostrophe in front, if a spreadsheet would run it as a formula. A signed number is none."""
    is_formula = re.match(r"\s*[=+\-@]|[\t\r]", text) and not _SIGNED.fullmatch(text)
    return f"'{text}" if is_formula else text


def spelt(value: Any) -> Any:
    """Parses a text that holds a list or an object. Any other value is returned as it is.

    Hugging Face's data sets save lists as NumPy prints them: ['a' 'b'], which Python alone would read as ['ab'].
    """
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    parsed = literal(_ITEM_END.sub(lambda found: (found[1] or "") + ("," if found[2] else ""), value.strip()))
    return parsed if isinstance(parsed, list | dict) else value
