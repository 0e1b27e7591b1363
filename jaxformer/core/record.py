"""A validated config as plain data: what config.json holds, and what two configs are compared by."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from jaxformer.core.settings import Field, fields_of
from jaxformer.core.validate import Flat
from jaxformer.models.config import ModelConfig
from jaxformer.parallel.config import FLOAT32, PATHS
from jaxformer.training.config import Config


def digest(value: Any) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def to_flat(config: Config) -> Flat:
    """Every field that has an effect. The settings of options that were not chosen are left out."""
    return {path: value for path, _, value in _entries(config)}


def of_model(model: ModelConfig) -> Flat:
    """The deciding fields of a model, or of one of its layers."""
    return {path: value for path, field, value in _walk(model, "model.") if not field.execution}


def deciding(config: Config) -> Flat:
    """The fields that decide a run's result."""
    also = "eval.every" if config.eval.selects else None  # It decides which steps can be chosen.
    return {path: value for path, field, value in _entries(config) if not field.execution or path == also}


def defaults(config: Config) -> Flat:
    """The default of each field in `to_flat`."""
    return {path: _plain(field.default) for path, field, _ in _entries(config)}


def identity(config: Config) -> Flat:
    """The deciding fields that differ from their defaults, so a field added by a release renames nothing."""
    # float32 was the default before "auto", so it is left out too, and stored trials keep their names.
    default, former = defaults(config), FLOAT32.as_fields().items()
    return {path: x for path, x in deciding(config).items() if x != default[path] and (path, x) not in former}


def changed_fields(config: Config, prefixes: tuple[str, ...]) -> Flat:
    """The part of `identity` whose paths start so."""
    return {path: value for path, value in identity(config).items() if path.startswith(prefixes)}


def changes(stored: Flat, config: Config) -> dict[str, tuple[Any, Any]]:
    """(old, new) for each field that differs. A field that `stored` predates had its default.

    A precision of "auto" differs from nothing, since it means whatever is stored.
    """
    old = defaults(config) | stored
    new = {path: value for path, value in to_flat(config).items() if not (path in PATHS and value == "auto")}
    return {path: (old[path], value) for path, value in new.items() if old[path] != value}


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


def _entries(config: Config) -> Iterable[tuple[str, Field, Any]]:
    layers = {}
    for index, change in enumerate(config.model.layer_changes):
        if change:
            layers[str(index)] = nest(
                {path: value for path, _, value in _walk(config.model.layers[index], "", dict(change))}
            )
    for path, field, value in _walk(config, ""):
        yield path, field, (layers or None) if path == "model.layer_overrides" else value


def _walk(node: Any, prefix: str, only: Mapping[str, Any] | None = None) -> Iterable[tuple[str, Field, Any]]:
    for field in fields_of(type(node)):
        value = getattr(node, field.name)
        if only is not None and field.name not in only:
            continue
        if field.needs and getattr(node, field.needs) == getattr(type(node), field.needs):
            continue
        if field.is_section:
            yield from _walk(value, f"{prefix}{field.name}.")
        elif field.kind:
            yield prefix + field.name, field, value.option_name
            yield from _walk(value, f"{prefix}{value.option_name}.")
        else:
            yield prefix + field.name, field, _plain(value)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
