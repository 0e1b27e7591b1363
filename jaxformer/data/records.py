"""From a record as a file has it to the fields that an objective reads, each under its role and in one form."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxformer.core.errors import UserError
from jaxformer.data.cells import spelt
from jaxformer.data.config import DataConfig, RecordFields
from jaxformer.data.messages import as_conversation, as_prompt, text_of
from jaxformer.data.values import Holds, Record, value_of


class Role(NamedTuple):
    """A field of a record. `data.fields` has a setting for each name."""

    name: str
    usual: tuple[str, ...]  # What files call it. The first that a record has counts.
    holds: Holds = "text"
    required: bool = True
    unless: tuple[str, ...] = ()  # A record with a field of one of these names can do without it.
    filled: bool = False  # Even if it is not required, a record that has it may not leave it blank.

    def is_needed(self, names: Iterable[str]) -> bool:
        return self.required and not any(plain_name(name) in self.unless for name in names)


def with_several_labels(roles: Iterable[Role]) -> tuple[Role, ...]:
    """The roles under model.multi_label, where a list of classes takes the place of one."""
    return tuple(
        role._replace(usual=("labels", *role.usual), holds="classes") if role.holds == "class" else role
        for role in roles
    )


class Keyed(NamedTuple):
    """A record as a document. Those with one key stay on one side of a split."""

    json: str
    key: str
    place: str = ""  # Its file and line.

    @property
    def record(self) -> Record:
        return json.loads(self.json)

    @classmethod
    def of(cls, record: Record, keys: Iterable[str]) -> "Keyed":
        return cls(json.dumps(record, ensure_ascii=False, default=str), json.dumps([record.get(role) for role in keys]))


ABSENT = "-"  # In data.fields: do not read this optional field.
TEXT = Role("text", ("text", "sentence"))
_LABELS = ("class", "classes", "tags")
_TEXTS = ("text", "references", "words", "turns", "chat", "captions")
LabelNames = dict[str, list[str]]  # For each field's dotted path, as `plain_name` spells it, what 0, 1, ... mean.
NUMBERED = "numbered"  # In a record that is scored: its label or tags as they were before they got names.
Document = str | Iterator[str] | Keyed  # A text that may be too long for memory comes in chunks.


@dataclass(frozen=True)
class Reading:
    """The settings that decide which documents a file holds."""

    roles: tuple[Role, ...] = (TEXT,)
    unit: str = "file"
    encoding: str = "utf-8-sig"
    quoting: bool | None = None
    ids: bool = False  # The text is token ids already.
    format: str = "auto"
    columns: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()  # The roles that make a record's key. With none, a document is plain text.
    scored: bool = False  # Each document is a record, if its file has records. With `keys`, none may be blank.
    plain: bool = False  # Each paragraph of a text file is a record too, with just a text.
    folder: str | None = None  # Where the names of images and clips start.
    name_pattern: str | None = None
    class_caption: str = "{}"
    label_names: LabelNames | None = None  # Those that are known so far. None: numbers stay numbers.
    separators: str = ""  # Between the labels of a cell that may hold several.
    legacy_chats: bool = False

    @property
    def medium(self) -> Role | None:
        """The role that is an image or a clip."""
        return next((role for role in self.roles if role.holds == "file"), None)

    @property
    def keeps_all_columns(self) -> bool:
        return any(role.holds == "record" for role in self.roles)

    @classmethod
    def of(cls, data: DataConfig, reader: str, requested: tuple[Role, ...], keys: tuple[str, ...]) -> "Reading":
        """For the roles that an objective or a task wants, with `data.fields` applied. Errors call it `reader`."""
        named = {role.name: name for role in requested if (name := getattr(data.fields, role.name, None))}
        if any(named.get(role.name) == ABSENT and role.required and not role.unless for role in requested):
            raise UserError(f"data.fields can leave out only what {reader} does not need.")
        named = (
            {"messages": ABSENT} | named if "prompt" in named and any(r.holds == "chat" for r in requested) else named
        )
        # A column that is named for one role fills no other. As a pair's second text, a label would give itself away.
        taken = set(map(plain_name, named.values()))
        roles = tuple(
            role._replace(usual=(named[role.name],), required=True, unless=())
            if role.name in named
            else role._replace(
                usual=tuple(name for name in role.usual if plain_name(name) not in taken),
                unless=(
                    *role.unless,
                    *(
                        plain_name(named[other.name])
                        for other in requested
                        if other.name in named and other.usual[0] in role.unless
                    ),
                ),
            )
            for role in requested
            if named.get(role.name) != ABSENT
        )
        reading = cls(roles, data.text_unit, data.encoding, data.quoting, False, data.format, data.columns, keys)
        if any(role.holds == "classes" for role in roles):
            reading = replace(reading, separators=data.label_separators)
        if data.label_names and any(role.holds in _LABELS for role in roles):
            reading = replace(reading, label_names={})
        if data.chat_rules == "legacy" and any(role.holds == "turns" for role in roles):
            reading = replace(reading, legacy_chats=True)
        return replace(reading, folder=data.media_dir, name_pattern=data.name_pattern, class_caption=data.class_caption)


def plain_name(name: str) -> str:
    """A column's name without case and separators, so that answerKey, answer_key and Answer Key match."""
    return "".join(name.casefold().split()).replace("_", "").replace("-", "")


def find(role: Role, names: Collection[str], what: str = "field") -> str | None:
    """The name among these that fills the role, or that holds the nested field which does."""
    return _located(role, names, what)[0]


def outer_names(path: str) -> list[str]:
    """For a.b.c, the names a.b.c, a.b and a. A dot may also be part of a name, so the longest counts."""
    return [path.rsplit(".", cuts)[0] for cuts in range(path.count(".") + 1)]


def _located(role: Role, names: Collection[str], what: str) -> tuple[str | None, str]:
    """That name, ignoring letter case and word separators, and the path within its value."""
    for usual in role.usual:
        for outer in outer_names(usual):
            found = [n for n in names if n == outer] or [n for n in names if plain_name(n) == plain_name(outer)]
            if len(found) > 1:
                raise UserError(f'has {len(found)} {what}s called "{outer}". Rename all but one.')
            if found:
                return found[0], usual[len(outer) + 1 :]
    if role.is_needed(names):
        raise UserError(missing(role, names, what))
    return None, ""


def _inside(value: Any, path: str) -> Any:
    """The value at a dotted path. In a list, a number picks one item, and a name picks that field of every item."""
    if not path or value is None or value == "":
        return value
    value = spelt(value)
    first, _, rest = path.partition(".")
    if isinstance(value, list) and not re.fullmatch(r"-?\d+", first):
        return [_inside(item, path) for item in value]
    if isinstance(value, list):
        return _inside(value[int(first)], rest) if -len(value) <= int(first) < len(value) else None
    names = [name for name in value if isinstance(name, str)] if isinstance(value, Mapping) else []
    name, rest = _located(Role(path, (path,), required=False), names, "field")
    if name is None:
        raise ValueError(f'has no field "{first}" inside. It has: {", ".join(names[:20]) or "none"}.')
    return _inside(value[name], rest)


def missing(role: Role, names: Iterable[str], what: str) -> str:
    if isinstance(record := names, Mapping):
        inner = {name: list(value) if isinstance(value, Mapping) else [] for name, value in record.items()}
        names = [path for name, keys in inner.items() for path in [f"{name}.{key}" for key in keys] or [name]]
    listed = ", ".join([name.strip()[:40] for name in names if name.strip()][:20]) or "none"
    remedy = f" Name the one that holds the {role.name} with --config.data.fields.{role.name}=NAME."
    problem = f'has no {what} "{(*role.usual, role.name)[0]}". It has: {listed}.'
    return problem + remedy if hasattr(RecordFields, role.name) else problem


def document_of(raw: Any, reading: Reading) -> str | Keyed:
    """A record with a blank text that it needs gives an empty document, which is counted and left out."""
    if not isinstance(raw, Mapping):
        raise UserError(f'a record must be an object such as {{"text": "..."}}, but it is a {type(raw).__name__}.')
    record: Record = {}
    for role in reading.roles:
        try:
            name, path = _located(role, raw, "field")
        except UserError as error:
            raise UserError(f"the record {error}") from None
        if name is None:
            continue
        try:
            value = _inside(raw[name], path)
            record[role.name] = value_of(role.holds, value, record, reading.ids, reading.folder, reading.separators)
            if role.holds in _LABELS and (names := _names_of(f"{name}.{path}", reading)):
                record |= {NUMBERED: {role.name: record[role.name]}} if reading.scored else {}
                record[role.name] = _named(record[role.name], names)
        except ValueError as error:
            raise UserError(f'the field "{name}" {error}') from None
        is_empty = role.holds in _TEXTS and not "".join(texts_of(record, [role])).strip()
        if is_empty and (role.filled or role.is_needed(other for other, value in raw.items() if value)):
            if reading.scored and reading.keys:
                raise UserError(
                    f'the field "{role.usual[0] if path else name}" is empty. Fill it in, or delete the record.'
                )
            return ""
    if reading.keeps_all_columns:
        record = as_prompt(record, raw)
    elif any(role.holds == "turns" for role in reading.roles):
        record = as_conversation(record, reading.legacy_chats)
    document = Keyed.of(record, reading.keys) if reading.keys or reading.scored else record["text"]
    try:
        (document.json if isinstance(document, Keyed) else document).encode()
    except UnicodeEncodeError:
        raise UserError("the text holds half of a \\u surrogate pair.") from None
    return document


def _names_of(path: str, reading: Reading) -> list[str] | None:
    known = reading.label_names or {}
    without_places = re.sub(r"\.-?\d+(?=\.|$)", "", path := path.rstrip("."))
    return known.get(plain_name(path)) or known.get(plain_name(without_places))


def _named(label: str | list[str], names: list[str]) -> Any:
    """A negative number marks what has no label, and stays."""
    if isinstance(label, list):
        return [_named(each, names) for each in label]
    if label.isdecimal() and int(label) >= len(names):
        raise ValueError(
            f"holds {label}, but the data set names only 0 to {len(names) - 1}. Correct it, or set"
            " data.label_names=False."
        )
    return names[int(label)] if label.isdecimal() else label


def texts_of(record: Record, roles: Iterable[Role]) -> list[str]:
    """What a tokenizer learns from, and what filters look at."""
    held = [(role.holds, record[role.name]) for role in roles if role.name in record]
    parts = ([value] if isinstance(value, str) else value for kind, value in held if kind in _TEXTS)
    return [" ".join(each if isinstance(each, str) else text_of(each) for each in part) for part in parts]
