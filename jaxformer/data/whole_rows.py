"""Reading a table to write it out again."""

import itertools

from jaxformer.data.records import Reading


class WholeRows(Reading):
    """Asks a reader for every column, and for the empty rows too. A field would change every cache key."""


class Repeated(str):
    """A name of its own for a column whose `heading` an earlier column has too."""

    heading: str


def distinct_names(header: list[str]) -> list[str]:
    names: list[str] = []
    for heading in header:
        if heading in names:
            numbered = (f"{heading}.{number}" for number in itertools.count(1))
            name = Repeated(next(each for each in numbered if each not in names and each not in header))
            name.heading = heading
            names.append(name)
        else:
            names.append(heading)
    return names
