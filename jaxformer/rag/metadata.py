"""What a document says of itself. Anything doubtful is refused, since a guess could show it to the wrong people."""

import datetime
import difflib
import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from jaxformer.core.errors import UserError, from_extra
from jaxformer.rag import marks
from jaxformer.rag.config import EVERYONE
from jaxformer.rag.marks import Mark

MAX_FRONT_MATTER = 2**16
Pairs = list[tuple[str, Any]]

_SAME = {"group": "groups"} | dict.fromkeys(("effective_date", "effective_from", "valid_from"), "effective")
_SAME |= dict.fromkeys(
    ("effective_to", "effective_until", "valid_to", "valid_until", "expiry", "expiry_date"), "expires"
)
_SAME |= dict.fromkeys(("expiration", "expiration_date"), "expires")
# Unless a document has the field itself, one with such a word in its name is taken for a try at it.
_SUGGESTS = {
    "groups": "groups access acl allowed audiences classification confidential permissions private readers restricted"
    " roles sensitivity visibility visible",
    "effective": "effective start",
    "expires": "expires expiry expiration end until",
}
_NOT_IN_FORCE = re.compile("archived|deprecated|draft|expired|obsolete|retired|superseded|withdrawn")
_LABELS = re.compile(r"(?:.*_)?(?:status|state|tags|keywords|category|labels?|marking)|version|msip_label_.*_name")
_TITLES = ("title", "heading", "subject", "subtitle")
_OPEN = ("public", "general", "unclassified", "unrestricted", "normal", "everyone", "all", "none", "no", "false")
FIELDS = ("id", "title", "version", "effective", "expires", "groups", "ignore_marks")
_FENCED = re.compile(r"\s*---+[ \t]*\n(.*?)^(?:---+|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_ALMOST_FENCED = re.compile(r"\s*(?:---+[ \t]*\n[\w -]+:\s|\+\+\+[ \t]*\n)")


class Nested(str):
    """The source of a value that has fields of its own."""


@dataclass(frozen=True)
class Metadata:
    """Dates are in ISO form, so they compare as text."""

    document: str  # Its file within the indexed folder, or its id in a BEIR corpus.
    id: str
    title: str
    version: str | None = None
    effective: str | None = None
    expires: str | None = None
    groups: list[str] | None = None  # None: it names none.
    other: dict[str, list[str]] = field(default_factory=dict)
    marks: list[Mark] = field(default_factory=list)  # Those that may hold it back.
    ignore_marks: list[str] = field(default_factory=list)
    groups_level: int = 0  # 0: its groups are its own. 1: its folder's. 2: those of the folder above, and so on.

    @classmethod
    def from_json(cls, text: str) -> "Metadata":
        fields = json.loads(text)
        return cls(**fields | {"marks": [Mark(*each) for each in fields.get("marks", ())]})

    def is_marked(self, kind: str) -> bool:
        return any(each.kind == kind for each in self.marks)

    def values(self, key: str) -> list[str]:
        value = vars(self)[key] if key in ("document", *FIELDS) else None
        return [value] if isinstance(value, str) else value or self.other.get(key, [])


def front_matter(text: str) -> tuple[Pairs, str]:
    """The fields between two lines of dashes at the top, and the rest."""
    found = _FENCED.match(text)
    if not found and _ALMOST_FENCED.match(text):  # As text, its dates would put no end to it.
        raise UserError("its metadata is not closed, or is TOML. Write it as YAML, between two lines of ---.")
    return (yaml_pairs(found[1]), text[found.end() :]) if found else ([], text)


def yaml_pairs(text: str) -> Pairs:
    """Values stay text, so version 1.10 is not 1.1. A key that comes twice stays twice."""
    yaml = from_extra("yaml", "rag")
    if len(text) > MAX_FRONT_MATTER:
        raise UserError(f"its metadata is longer than the limit of {MAX_FRONT_MATTER:,} characters.")
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except RecursionError:
        raise UserError("its metadata nests too deeply. Write each field as one value or a list.") from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).split())[:200]
        raise UserError(f"its metadata is not YAML ({problem}). Put quotes around a value with a colon.") from None
    if root is not None and root.id != "mapping":
        raise UserError("its metadata must be lines such as title: Leave, with a space after the colon.")

    def value(node: Any) -> Any:
        if node.id == "sequence" and all(each.id == "scalar" for each in node.value):
            return [each.value for each in node.value]
        return node.value if node.id == "scalar" else Nested(text[node.start_mark.index : node.end_mark.index])

    return [(key.value, value(node)) for key, node in (root.value if root else ()) if key.id == "scalar"]


def key_of(name: str) -> str:
    plain = re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).casefold()
    return _SAME.get(plain, plain)


def metadata_of(pairs: Pairs, document: str, title: str) -> Metadata:
    """`title` serves if the pairs give none."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if (key := key_of(name)) in fields and key in FIELDS:
            raise UserError(f"its metadata gives {key} twice. Keep one.")
        nests = any(isinstance(each, dict) for each in (value if isinstance(value, list) else [value]))
        fields[key] = Nested(value) if nests or key == "metadata" else value
    ignored = fields.pop("ignore_marks", [])
    ignored = [str(each) for each in ignored] if isinstance(ignored, list) else str(ignored).split(",")
    marked = {key: _marks_in(key, value, f"its field {key}") for key, value in fields.items()}
    for key, value in fields.items():
        if not marked[key] and (meant := _meant(key, value, fields)):
            raise UserError(f"its field {key} has no effect, and may be meant as {meant}. Rename it, or add {meant}.")
    groups = group_names(fields.pop("groups")) if "groups" in fields else None
    if groups == []:
        raise UserError(f"its groups are empty. Name some, or write groups: {EVERYONE}.")
    scalars = {key: _scalar(key, fields.pop(key, None)) for key in ("id", "title", "version", "effective", "expires")}
    effective, expires = ((scalars[key] and date_of(scalars[key], key)) or None for key in ("effective", "expires"))
    if effective and expires and expires < effective:
        raise UserError(f"it expires on {expires}, before it takes effect on {effective}.")
    listed = {key: x if isinstance(x, list) else [x] for key, x in fields.items() if not isinstance(x, Nested)}
    other = {key: list(map(str, values)) for key, values in listed.items()}
    name, version = scalars["id"] or document, scalars["version"] or None
    found = [mark for each in marked.values() for mark in each]
    return Metadata(
        document, name, scalars["title"] or title, version, effective, expires, groups, other, found, ignored
    )


def _meant(key: str, value: Any, fields: Container[str]) -> str | None:
    """The field that this one may be a try at."""
    names = [key, *map(key_of, re.findall(r"(\w+)\W{0,2}:", value) if isinstance(value, Nested) else ())]
    words = [word for name in names for word in re.split(r"[\W_]+", name)]
    for meant, like in _SUGGESTS.items():
        is_open = meant == "groups" and str(value).strip().casefold() in _OPEN and not _is_denial(key, value)
        known = key in _SUGGESTS or meant in fields or is_open
        if not known and any(difflib.get_close_matches(word, like.split(), cutoff=0.88) for word in words):
            return meant
    return None


def _is_denial(key: str, value: Any) -> bool:
    """`visible: false` closes a document, where `confidential: false` does not."""
    return marks.is_blank(str(value)) and not marks.in_value(key, "")


def _marks_in(key: str, value: Any, place: str) -> list[Mark]:
    text = ", ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    if key in _TITLES:
        return marks.in_name(text, place)
    if text.casefold() in ("true", "yes"):
        return marks.in_name(key, place, is_file=True)
    if key == "published" and text.casefold() == "false":
        return [Mark(marks.DRAFT, "unpublished", place)]
    found = marks.in_field(key, text, place)
    if _LABELS.fullmatch(key) or key in _SUGGESTS["groups"].split()[1:]:
        found += marks.in_value(text, place)
    if key.endswith(("status", "state")) and (state := _NOT_IN_FORCE.search(text.casefold())):
        found.append(Mark(marks.DRAFT if state[0] == "draft" else marks.OUTDATED, state[0], place))
    if key in ("description", "comments"):
        found += marks.in_opening([text], place)
    return found


def sorted_properties(properties: Pairs) -> tuple[Pairs, list[Mark]]:
    """A file's properties that can serve as metadata, and their marks. A doubtful one holds the file back."""
    usable, found, keys = [], list[Mark](), {key_of(name) for name, _ in properties}
    for name, value in properties:
        key, place = key_of(name), f"its property {name}"
        marked = _marks_in(key, value, place)
        meant = _meant(key, value, keys)
        if meant and not marked and str(value).strip():
            marked = [Mark(marks.RESTRICTED if meant == "groups" else marks.OUTDATED, key, place)]
        found += marked
        if key in _SUGGESTS or not (meant or key in ("title", "heading") or key.startswith("msip_")):
            usable.append((name, value))
    return usable, found


def _scalar(key: str, value: Any) -> str:
    if isinstance(value, list | Nested):
        raise UserError(f"its {key} must be one value.")
    return "" if value is None else str(value).strip()


def group_names(groups: Any) -> list[str]:
    """A list's entries are names, whatever they hold. A text has commas or semicolons between them."""
    if isinstance(groups, str) and not isinstance(groups, Nested):
        # The commas of CN=HR,DC=acme are part of one name. Split there, it would be shared by all of acme.
        groups = [name for part in groups.split(";") for name in ([part] if "=" in part else part.split(","))]
    listed = list(groups) if isinstance(groups, Iterable) and not isinstance(groups, dict | Nested) else [None]
    if not all(isinstance(each, str) and not re.fullmatch(r"(?i)\s*(ou|dc)=[^,]*", each) for each in listed):
        raise UserError("groups must be a list of names, as in [hr, managers]. Put quotes around one with a comma.")
    return sorted({str(name).strip().casefold() for name in listed} - {""})


def date_of(value: Any, what: str) -> str:
    """Any spelling that can mean only one day."""
    parser, text = from_extra("dateutil.parser", "rag"), str(value).strip()
    orders = (False,) if re.match(r"\d{4}", text) else (False, True)
    try:
        days = {
            parser.parse(text[:100], default=datetime.datetime(2000 + filler, filler, filler), dayfirst=first).date()
            for first in orders
            for filler in (1, 3)
        }
    except (ValueError, OverflowError):
        days = set()
    if len(days) != 1 or not re.search(r"\d{4}", text):
        problem = "could be more than one day" if days else "is no date"
        raise UserError(f"{what} is {text[:40]!r}, which {problem}. Write it as 2025-03-31.")
    return days.pop().isoformat()


def successions(documents: Sequence[Metadata]) -> list[list[int]]:
    """For each id, the places of its versions from the oldest. A draft is not one of them."""
    by_id = defaultdict(list)
    for place, each in enumerate(documents):
        if not each.is_marked(marks.DRAFT):
            by_id[each.id.casefold()].append(place)
    return [[places[at] for at in version_order([documents[place] for place in places])] for places in by_id.values()]


def endings(documents: Sequence[Metadata]) -> list[str | None]:
    """The day on which each document's next version takes effect: "" if that has no date, None if there is none."""
    days: list[str | None] = [None] * len(documents)
    for versions in successions(documents):
        for old, new in pairwise(versions):
            days[old] = documents[new].effective or ""
    return days


def version_order(versions: Sequence[Metadata]) -> list[int]:
    """The places of one document's versions, from the oldest: by date, and on one date by number."""

    def numbers(each: Metadata) -> list[int]:
        plain = re.fullmatch(r"\D*[\d.-]+", each.version or "")  # 2.0-rc1 would pass for later than 2.0.
        return [int(part) for part in re.findall(r"\d{1,18}", plain[0] if plain else "")]

    order = sorted(range(len(versions)), key=lambda at: (versions[at].effective or "", numbers(versions[at])))
    for old, new in pairwise(versions[at] for at in order):
        dated = old.effective and old.effective != new.effective
        if not dated and not (numbers(old) and numbers(old) < numbers(new)):
            raise UserError(
                f"{old.document} and {new.document} share the id {new.id!r}, and it is unclear which is in force."
                " Give each its own effective date."
            )
    silent = [each for each in versions if each.groups is None]
    if silent and len(silent) < len(versions):
        raise UserError(
            f"{silent[0].document} names no groups, and another version of {silent[0].id!r} does. Name them, or"
            f" write groups: {EVERYONE}."
        )
    return order
