"""Lists and objects in a table's cells, as JSON, Python or NumPy spell them."""

import re
from typing import Any

from jaxformer.core.values import literal

_ITEM_END = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[}\d])(\s++(?=['"{\d-]))?"""  # And spaces in the place of a comma.
    r"|array\(|(?<=\])(?:,\s+dtype=[^)]{1,20})?\)",
    re.DOTALL,
)


class TableCell(str):
    """Text from a table, which has no other way to hold a list than to spell it."""


def spelt(value: Any) -> Any:
    """Parses a text that holds a list or an object. Any other value is returned as it is.

    Hugging Face's data sets save lists as NumPy prints them: ['a' 'b'], which Python alone would read as ['ab'].
    """
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    parsed = literal(_ITEM_END.sub(lambda found: (found[1] or "") + ("," if found[2] else ""), value.strip()))
    return parsed if isinstance(parsed, list | dict) else value
