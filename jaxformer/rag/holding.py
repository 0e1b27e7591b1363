"""Which documents are held back: where marks are looked for, what releases them, and what `index` says of them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxformer.rag import marks
from jaxformer.rag.config import EVERYONE
from jaxformer.rag.marks import DRAFT, OUTDATED, RESTRICTED, UNREADABLE, Mark
from jaxformer.rag.markup import Outline
from jaxformer.rag.metadata import Metadata, endings
from jaxformer.rag.sources import FOLDER_FILES

SUCCEEDED = "later version gone"
_ORDER = (UNREADABLE, RESTRICTED, OUTDATED, DRAFT)


def marks_in(outline: Outline) -> Iterator[Mark]:
    yield from marks.in_name(outline.title, "its title")
    for lines in outline.openings:
        yield from marks.in_opening(lines, "its opening")
    for header, *rows in outline.opening_tables:
        filled = [list(dict.fromkeys(filter(None, row))) for row in (header, *rows)]
        pairs = [pair for row in filled for pair in zip(row[::2], row[1::2], strict=False)]
        if len(filled[0]) > 2:  # Among the names of columns, "Superseded by" is followed by no value.
            pairs = [(key, value) for key, value in pairs if key not in header or marks.in_value(value, "")]
        # With several rows, a column of states is a history or a register, and is not about this document.
        for key, value in pairs + (list(zip(header, rows[0], strict=False)) if len(rows) == 1 else []):
            yield from marks.in_field(key, value, "its opening")
        if any(len(row) == 2 and row[0].strip(":").casefold() == "groups" for row in filled):
            yield Mark(RESTRICTED, "groups", "its opening")
    for line in dict.fromkeys(outline.margins):
        yield from marks.in_margin(line, "a header, footer or watermark")
    for line in outline.last_line[-1000:].strip().splitlines()[-2:]:
        yield from marks.in_line(line, "its last lines") + marks.in_prose(line, "its last lines")
    for sheet in outline.sheets:
        yield from marks.in_name(sheet, f"the name of its sheet {sheet}", is_file=True)


def settled(own: Metadata, found: Sequence[Mark], path: str, folders: Mapping[int, Metadata]) -> Metadata:
    """A document with its folders' metadata, and the marks that no groups have answered.

    `path` starts with the indexed folder's name. `folders` are by level, from the nearest.
    """
    *above, file = path.split("/")
    levelled = [(0, each) for each in (*own.marks, *found, *marks.in_name(_stem(file), "its name", is_file=True))]
    for level, name in enumerate(reversed(above), 1):
        levelled += [(level, each) for each in marks.in_name(name, f"its folder {name}", is_file=True)]
    levelled += [(level, each) for level, folder in folders.items() for each in folder.marks]
    layers = {0: own, **folders}
    level, groups = next(((level, each.groups) for level, each in layers.items() if each.groups), (0, None))
    restricted_at = {at for at, each in levelled if each.kind == RESTRICTED}
    # Groups for everyone, or for the whole drive, are only a default. They were not written with this file in mind.
    is_default = level > 0 and (EVERYONE in (groups or ()) or (level >= len(above) and level not in restricted_at))
    left = [
        mark
        for at, mark in levelled
        if mark.kind != RESTRICTED or not groups or (at < level and (at > 0 or is_default))
    ]
    ignored = [words for each in layers.values() for words in each.ignore_marks]
    return dataclasses.replace(
        own,
        groups=groups,
        groups_level=level,
        effective=next(filter(None, (each.effective for each in layers.values())), None),
        expires=min(filter(None, (each.expires for each in layers.values())), default=None),
        other={key: values for each in reversed(layers.values()) for key, values in each.other.items()},
        marks=marks.distinct(left, ignored),
        ignore_marks=ignored,
    )


def _stem(file: str) -> str:
    return file.rpartition(".")[0] or file


def holds(documents: Sequence[Metadata], today: str) -> list[list[Mark]]:
    """The marks that hold each document back. One that is out of date needs a known end, which has to be past."""
    found = []
    for each, ended in zip(documents, endings(documents), strict=True):
        has_ended = (each.expires or today) < today or (ended is not None and ended <= today)
        found.append([mark for mark in each.marks if not (has_ended and mark.kind in (OUTDATED, DRAFT))])
    return found


def revived(before: Sequence[Metadata], now: Sequence[Metadata], today: str) -> dict[str, Metadata]:
    """By name, the documents that would come back into force only because a later version is gone, marked so."""

    def ended(documents: Sequence[Metadata]) -> set[str]:
        ends = zip(documents, endings(documents), strict=True)
        return {each.document for each, day in ends if day is not None and day <= today}

    mark, ids = Mark(OUTDATED, SUCCEEDED, "the index"), {each.document: each.id.casefold() for each in now}
    lost = {each.id.casefold() for each in before if ids.get(each.document) != each.id.casefold()}
    ended_before = ended(before)
    back = {x.document for x in before if mark in x.marks or (x.document in ended_before and x.id.casefold() in lost)}
    back -= ended(now) if back else set()
    return {
        each.document: dataclasses.replace(each, marks=marks.distinct([*each.marks, mark], each.ignore_marks))
        for each in now
        if each.document in back
    }


def listing(documents: Sequence[Metadata], files: Sequence[str], today: str) -> list[dict[str, Any]]:
    """What `index` reports: each held document, with the cause and the remedy."""
    listed = []
    for document, file, its_marks in zip(documents, files, holds(documents, today), strict=True):
        for kind in _ORDER:
            if of_kind := [mark for mark in its_marks if mark.kind == kind]:
                cause, remedy = _explained(of_kind, file)
                listed.append({"document": document.document, "kind": kind, "cause": cause, "remedy": remedy})
    return sorted(listed, key=lambda entry: entry["document"])


def _explained(found: list[Mark], file: str) -> tuple[str, str]:
    if found[0].kind == UNREADABLE:
        cause, _, remedy = found[0].words.rpartition(". ")
        return (f"{cause}.", remedy) if cause else (remedy, "Replace the file, or move it away.")
    causes = (
        "a later version ended it, and is now gone" if x.words == SUCCEEDED else f'{x.place} says "{x.words}"'
        for x in found
    )
    needed = "groups: [WHO MAY READ IT]" if found[0].kind == RESTRICTED else "expires: ITS LAST DAY"
    return (
        f"{', and '.join(causes)}.",
        f"Write `{needed}` in {file}.yaml or in its folder's {FOLDER_FILES[0]}. To overrule the mark, write"
        f" `ignore_marks: [{', '.join(mark.words for mark in found)}]` there.",
    )
