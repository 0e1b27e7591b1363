"""From values by dotted path to any dataclass of settings, refusing what is unknown, ill-typed or impossible."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from ml_collections import ConfigDict

from jaxformer.core import registry
from jaxformer.core.errors import UserError, suggestion
from jaxformer.core.renamed import RENAMED, now_called, renamed_path
from jaxformer.core.settings import Field, all_fields, fields_of
from jaxformer.core.values import checked, from_text, verbatim_entries

Flat = dict[str, Any]  # Values by dotted path.
_LEAVES = {bool, int, float, str, list, tuple, type(None)}

SettingsT = TypeVar("SettingsT")


def build(cls: type[SettingsT], flat: Flat, prefix: str = "") -> SettingsT:
    """A dataclass of settings, from the values whose paths start with `prefix`. Fields that they lack take defaults."""
    known = dict(all_fields(cls, prefix))
    values = {
        path: checked(value, field_at(path, known), path) for path, value in flat.items() if path.startswith(prefix)
    }
    return _build(cls, values, prefix)


def typed_fields(overrides: Mapping[str, Any], known: Mapping[str, Field]) -> Flat:
    """Overrides checked against their fields, with text read as the field's type: "1e-3" becomes a number."""
    typed = {}
    for path, value in flatten(overrides).items():
        field = field_at(path, known)
        if isinstance(value, str):
            value = verbatim_entries(value) if field.verbatim else from_text(value, field.type)
        typed[path] = checked(value, field, path)
    return typed


def flatten(tree: ConfigDict | Mapping[str, Any], prefix: str = "") -> Flat:
    """A nested config's values by dotted path, with references resolved. A field named *_overrides stays a dict."""
    flat: Flat = {}
    for key, value in tree.items():
        path = f"{prefix}{key}"
        if type(value) in _LEAVES:  # Asking whether each is a Mapping would slow a report of many runs.
            flat[path] = value
            continue
        if isinstance(value, ConfigDict):
            value = value.to_dict()
        if isinstance(value, Mapping) and not path.endswith("_overrides"):
            flat |= flatten(value, f"{path}.")
        else:
            flat[path] = value
    return flat


def field_at(path: str, known: Mapping[str, Field]) -> Field:
    """The field at a dotted path, or an error that suggests what was meant."""
    if path in known and not known[path].entry_fields:
        return known[path]
    for holder, field in known.items():
        if field.entry_fields and f"{path}.".startswith(f"{holder}."):
            return _field_of_entry(path, holder, field.entry_fields())
    if (renamed := renamed_path(path)) in known:
        raise UserError(now_called(path, renamed))
    if inside := [name for name in known if name.startswith(f"{path}.")]:
        raise UserError(f"{path} is a section, not a field. Set one of its fields, such as {inside[0]}.")
    leaf = path.rpartition(".")[2]
    meant = [name for name in known if name.rpartition(".")[2] == leaf]
    aliased = [name for name, field in known.items() if difflib.get_close_matches(leaf, field.known_as, cutoff=0.85)]
    meant += sorted(aliased, key=lambda name: name.count("."))
    hint = f" Did you mean {meant[0]}?" if meant else suggestion(path, known)
    raise UserError(f"Unknown field {path}.{hint or ' `jaxformer list fields` shows them all.'}")


def _field_of_entry(path: str, holder: str, fields: Mapping[str, Field]) -> Field:
    name, _, rest = path[len(holder) + 1 :].partition(".")
    if path != holder and not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII):
        raise UserError(f"{name!r} cannot be a name under {holder}. Use letters, digits, - and _.")
    if not rest and name in fields:
        raise UserError(f"{path} lacks a name of your choice, as in {holder}.NAME.{name}.")
    if not rest:
        return Field(None, type=dict)  # A dict of fields, or None to take them all away.
    return field_at(path, {f"{holder}.{name}.{each}": field for each, field in fields.items()})


def _build(cls: Any, flat: Flat, prefix: str) -> Any:
    values = {}
    for field in fields_of(cls):
        path = prefix + field.name
        if field.is_section:
            values[field.name] = _build(field.type, flat, f"{path}.")
        elif field.entry_fields:
            inside = ((key.removeprefix(f"{path}."), x) for key, x in flat.items() if key.startswith(f"{path}."))
            values[field.name] = tuple(sorted((key, x) for key, x in inside if "." in key))
        elif field.kind:
            named = flat.get(path, field.default)
            options = tuple(_option(cls, field, name, flat, prefix) for name in (named if field.is_list else (named,)))
            values[field.name] = options if field.is_list else options[0]
        else:
            values[field.name] = checked(flat.get(path, field.default), field, path)
    built = cls(**values)
    if hasattr(built, "check"):
        built.check()
    return built


def _option(section: Any, field: Field, name: str, flat: Flat, prefix: str) -> Any:
    """An option's settings lie beside the field that names it, as model.rotary.base does beside model.position."""
    assert field.kind
    if name in RENAMED and name not in (known := registry.options(field.kind)) and RENAMED[name] in known:
        raise UserError(now_called(*(f"{prefix}{field.name}={each}" for each in (name, RENAMED[name]))))
    option = registry.lookup(field.kind, name, prefix + field.name)
    if fields_of(option) and any(name == other.name for other in fields_of(section)):
        raise UserError(f"The {field.kind} {name!r} has the name of the field {prefix}{name}. Rename it.")
    return _build(option, flat, f"{prefix}{name}.")
