"""Any dataclass of settings as plain data: what config.json holds, and what two configs are compared by."""

import hashlib
import json
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from jaxformer.core.settings import Field, fields_of
from jaxformer.core.validate import Flat


def digest(value: Any) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def to_flat(config: Any, prefix: str = "") -> Flat:
    """Every field that has an effect. The settings of options that were not chosen are left out."""
    return {entry.path: entry.value for entry in entries(config, prefix)}


def deciding(config: Any, prefix: str = "") -> Flat:
    """The fields that decide a run's result, as opposed to how it is executed."""
    return {entry.path: entry.value for entry in entries(config, prefix) if entry.decides}


def defaults(config: Any) -> Flat:
    """The default of each field in `to_flat`."""
    return {entry.path: _plain(entry.field.default) for entry in entries(config, "")}


def identity(config: Any, kept_defaults: Mapping[str, Any] | None = None) -> Flat:
    """The deciding fields that differ from their defaults, so a field added by a release renames nothing.

    `kept_defaults` stand in for today's, in a folder that began before those changed.
    """
    kept = kept_defaults or {}
    return {
        entry.path: entry.value
        for entry in entries(config, "")
        if entry.decides and not (entry.value == kept[entry.path] if entry.path in kept else entry.is_default)
    }


def changed_fields(config: Any, prefixes: tuple[str, ...]) -> Flat:
    """The part of `identity` whose paths start with one of the prefixes."""
    return {path: value for path, value in identity(config).items() if path.startswith(prefixes)}


def changes(stored: Flat, config: Any) -> dict[str, tuple[Any, Any]]:
    """(old, new) for each field that differs. A field that `stored` predates had its default."""
    old = defaults(config) | stored
    return {
        entry.path: (old[entry.path], entry.value)
        for entry in entries(config, "")
        if old[entry.path] != entry.value and not (entry.is_automatic or entry.succeeds(old[entry.path]))
    }


def describe_changes(changed: Mapping[str, tuple[Any, Any]]) -> str:
    return "".join(f"\n  {path}: {old!r} -> {new!r}" for path, (old, new) in changed.items())


def nest(flat: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *sections, leaf = path.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[leaf] = value
    return tree


def only(section: Any, names: Container[str]) -> dict[str, Any]:
    """Some of a section's fields, with the settings of the options that they name, nested as in config.json."""
    return nest({entry.path: entry.value for entry in entries(section, "", names)})


class Entry(NamedTuple):
    path: str
    field: Field
    value: Any
    decides: bool

    @property
    def is_default(self) -> bool:
        former = self.field.former_default
        return self.value == _plain(self.field.default) or (former is not None and self.value == former)

    def succeeds(self, stored: Any) -> bool:
        """Whether this is today's default, and `stored` the former one."""
        return stored is not None and (stored, self.value) == (self.field.former_default, self.field.default)

    @property
    def is_automatic(self) -> bool:
        return self.value is not None and self.value == self.field.automatic


def entries(node: Any, prefix: str, names: Container[str] | None = None) -> Iterator[Entry]:
    """A section that stores a field in another form than the user writes gives the user's form from `as_recorded()`.

    One with named entries says in `decides(key)` which of their fields decide the result.
    """
    recorded = node.as_recorded() if hasattr(node, "as_recorded") else {}
    for field in fields_of(type(node)):
        if names is not None and field.name not in names:
            continue
        if field.needs and getattr(node, field.needs) == getattr(type(node), field.needs):
            continue
        path, value = prefix + field.name, recorded.get(field.name, getattr(node, field.name))
        decides = not field.execution or bool(field.decides_if and getattr(node, field.decides_if))
        if field.is_section:
            yield from entries(value, f"{path}.")
        elif field.entry_fields:
            yield from (Entry(f"{path}.{key}", Field("unset"), _plain(x), node.decides(key)) for key, x in value)
        elif field.kind:
            options = value if field.is_list else (value,)
            names_chosen = [option.option_name for option in options]
            yield Entry(path, field, names_chosen if field.is_list else names_chosen[0], decides)
            for option in options:
                yield from entries(option, f"{prefix}{option.option_name}.")
        else:
            yield Entry(path, field, _plain(value), decides)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
