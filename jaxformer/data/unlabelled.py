"""Records that have no label. Data sets mark them with a blank, or with a value such as -1."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from jaxformer.core.errors import UserError
from jaxformer.data import cache
from jaxformer.data.config import DataConfig, DataSections
from jaxformer.data.records import Keyed, Reading, Record, Role
from jaxformer.data.text import TextShard, write_text

_NULLS = ("null", "none", "na", "n/a", "#n/a", "<na>", "\\n", "?", "inf")  # Beside words, each may be a class.


def label_role(roles: Iterable[Role]) -> Role | None:
    kinds = ("class", "classes", "label", "number")
    return next((role for role in roles if role.name == "label" and role.holds in kinds), None)


def has_classes(reading: Reading) -> bool:
    role = label_role(reading.roles)
    return bool(reading.keys and role and role.holds in ("class", "classes"))


def label_of(record: Record) -> str | None:
    """As text, also if it is a score. Of a list only a lone label counts, since only that can be a mark."""
    label = record.get("label")
    if isinstance(label, list):
        return label[0] if len(label) == 1 else None
    return f"{label:g}" if isinstance(label, float) else label


def marks_among(seen: Collection[str], role: Role, classes: Collection[str], data: DataConfig, name: str) -> set[str]:
    """Those of a source's labels that mean "none". `classes` are known to be real, and `name` is for errors."""
    if data.unlabelled != ("auto",):
        values = set(map(_value, data.unlabelled)) - {None}
        return {label for label in seen if label in ("", *data.unlabelled) or _value(label) in values}
    if role.holds == "number":  # -1 may well be a score, but not every record's.
        return set(seen) if set(seen) in ({"-1"}, {"-100"}) else set()
    numbers = {label: _value(label) for label in seen}
    signs = {"", *(() if "+" in seen else ("-",))}
    nulls = {label for label in seen if label.casefold() in _NULLS}
    others = {numbers[label] for label in set(seen) - signs - nulls} - {-1, -100}
    values = {-1, -100}
    if None not in others:
        signs |= nulls
        if others == {1} or any(each and each < 0 for each in others):  # -1 and +1, or a scale such as -2 to 2.
            values.remove(-1)
        elif others and others <= {0, 1} and any(numbers[label] == -1 for label in set(seen) - set(classes)):
            raise UserError(
                f"{name} has the labels {', '.join(sorted(filter(None, seen)))}. The -1 may be a class, such as"
                " negative, or mark records that have no label. Set data.unlabelled=-1 to leave those out, or"
                " data.unlabelled=none to keep them."
            )
        if 100 in others and others <= {-50, 0, 50, 100}:
            values.remove(-100)
    return {label for label in seen if label in signs or numbers[label] in values}.difference(classes)


def _value(label: str) -> float | None:
    """The number that a label spells, also as a typesetter or an accountant writes a negative one."""
    try:
        return float(re.sub(r"^\((\d+)\)$|^(\d+)-$", r"-\1\2", label.replace("\N{MINUS SIGN}", "-")))
    except ValueError:
        return None


def without_unlabelled(
    config: DataSections,
    names: Sequence[str],
    sources: list[list[TextShard]],
    reading: Reading,
    classes: Collection[str],
) -> tuple[list[list[TextShard]], int, set[str]]:
    """The sources' labelled records, how many others there were, and the labels that are left."""
    if not (role := label_role(reading.roles)) or not reading.keys:
        return sources, 0, set()
    labels = {shard: _labels_in(config, shard) for shards in sources for shard in shards}
    seen = set[str]().union(*labels.values())
    marks = marks_among(seen, role, classes, config.data, ", ".join(names))

    def labelled(shard: TextShard) -> TextShard:
        if marks.isdisjoint(labels[shard]):
            return shard
        folder = cache.entry_path(config.cache, "labelled", shard.digest, sorted(marks), reading.keys)
        read = partial(_labelled, shard, marks, reading.keys)
        return TextShard(folder, **cache.ensure(folder, partial(write_text, read)))

    kept = [[each for each in map(labelled, shards) if each.size] for shards in sources]
    for name, shards in zip(names, kept, strict=True):
        if not shards:
            raise none_labelled(name, marks)
    return kept, _count(sources) - _count(kept), seen - marks


def none_labelled(name: str, marks: set[str]) -> UserError:
    spelt = " or ".join(sorted(mark or "blank" for mark in marks))
    return UserError(
        f"No record of {name} has a label: each is {spelt}. Name a file or a split that has labels. If that is a"
        " label, set data.unlabelled=none."
    )


def _count(sources: list[list[TextShard]]) -> int:
    return sum(shard.documents for shards in sources for shard in shards)


def _labels_in(config: DataSections, shard: TextShard) -> list[str]:
    def build(folder: Path) -> cache.Facts:
        found = {label_of(json.loads(document)) for document, _ in shard.whole_documents()}
        return {"labels": sorted(label for label in found if label is not None)}

    return cache.ensure(cache.entry_path(config.cache, "label_sets", shard.digest), build)["labels"]


def _labelled(shard: TextShard, marks: set[str], keys: Sequence[str]) -> Iterator[Keyed]:
    records = (json.loads(document) for document, _ in shard.whole_documents())
    return (Keyed.of(record, keys) for record in records if label_of(record) not in marks)
