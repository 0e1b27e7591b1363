"""Several labels in one cell, and telling such a cell from the name of one class."""

import re
from collections import Counter
from collections.abc import Collection

from jaxformer.core.errors import UserError
from jaxformer.data.cells import spelt

SEPARATORS = ";,|"
SEVERAL = "If a record can have several labels, set model.multi_label=True."


def split_labels(cell: str, separators: str) -> list[str]:
    parts = re.split(f"[{re.escape(separators)}]", cell) if separators else [cell]
    return [part.strip() for part in parts if part.strip()]


def check_single(labels: Collection[str], separators: str) -> list[str]:
    """Refuses classes that are lists of other classes. It returns a warning about those that only may be lists."""
    if not separators:
        return []
    remedy = f"{SEVERAL} If it is the name of one class, set data.label_separators=''."
    known = {label.casefold() for label in labels}
    parts = {label: split_labels(label.casefold(), separators) for label in sorted(labels)}
    uses = Counter(part for each in parts.values() for part in set(each))
    for label, each in parts.items():
        if isinstance(spelt(label), list) or (each[1:] and not known.isdisjoint(each)):
            raise UserError(f"The label {label!r} is a list of labels. {remedy}")
    # A comma is common in a name, so it counts only if a part turns up again.
    doubtful = (x for x, each in parts.items() if each[1:] and ("," not in x or max(uses[p] for p in each) > 1))
    return [f"The label {label!r} looks like a list, and is taken as one class. {remedy}" for label in doubtful][:1]
