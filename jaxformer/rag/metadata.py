"""What a document says of itself. Anything doubtful is refused, since a guess could show it to the wrong people."""

import datetime
import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from jaxformer.core.errors import UserError, from_extra
from jaxformer.rag.config import EVERYONE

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
_FENCED = re.compile(r"\s*---+[ \t]*\n(.*?)^(?:---+|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_ALMOST_FENCED = re.compile(r"\s*(?:---+[ \t]*\n[\w -]+:\s|\+\+\+[ \t]*\n)")
_GROUPS_LINE = re.compile(r"^[^\w\n]{0,12}groups?[^\w\n]{0,12}[:=|\uff1a]", re.IGNORECASE | re.MULTILINE)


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

    def values(self, key: str) -> list[str]:
        value = vars(self).get(key) if key != "other" else None
        return [value] if isinstance(value, str) else value or self.other.get(key, [])


def front_matter(text: str) -> tuple[Pairs, str]:
    """The fields between two lines of dashes at the top, and the rest."""
    found = _FENCED.match(text)
    if not found and _ALMOST_FENCED.match(text):  # As text, its dates would put no end to it.
        raise UserError("its metadata is not closed, or is TOML. Write it as YAML, between two lines of ---.")
    return (yaml_pairs(found[1]), text[found.end() :]) if found else ([], text)


def check_opening(metadata: Metadata, text: str) -> None:
    if metadata.groups is None and _GROUPS_LINE.search(text):
        raise UserError(
            "it seems to name its groups in its text, where they have no effect. Put them in its metadata, such as YAML"
            f" between two lines of --- at the very top, or write groups: {EVERYONE} there."
        )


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
        if (key := key_of(name)) in fields and key in Metadata.__dataclass_fields__:
            raise UserError(f"its metadata gives {key} twice. Keep one.")
        nests = any(isinstance(each, dict) for each in (value if isinstance(value, list) else [value]))
        fields[key] = Nested(value) if nests or key == "metadata" else value
    _check_intent(fields)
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
    return Metadata(document, name, scalars["title"] or title, version, effective, expires, groups, other)


def _check_intent(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        names = [key, *map(key_of, re.findall(r"(\w+)\W{0,2}:", value) if isinstance(value, Nested) else ())]
        for meant, like in _SUGGESTS.items():
            words = (word for name in names for word in re.split(r"[\W_]+", name))
            known = key in _SUGGESTS or meant in fields
            if not known and any(difflib.get_close_matches(word, like.split(), cutoff=0.88) for word in words):
                raise UserError(
                    f"its field {key} has no effect, and may be meant as {meant}. Rename it, or add {meant}."
                )
        state = (
            str(value).casefold() if key in ("status", "state") else key * (str(value).casefold() in ("true", "yes"))
        )
        if _NOT_IN_FORCE.search(state) and "expires" not in fields:
            raise UserError(f"its {key} is {value}, and only dates end a document. Add expires, or move it away.")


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
