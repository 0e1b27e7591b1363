"""The editable side of a config: defaults, config files, their arguments, and overrides."""

import contextlib
import copy
import inspect
import json
import logging
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from jaxformer.core import record, shipped, user_code, values
from jaxformer.core.errors import UserError, warn_once
from jaxformer.core.settings import Field, all_fields
from jaxformer.core.unset import Default, is_architecture, is_inherited, unset_paths
from jaxformer.core.validate import field_at, flatten, imports_of
from jaxformer.training.config import Config

logger = logging.getLogger(__name__)

ConfigLike: TypeAlias = ConfigDict | Mapping[str, Any] | str | os.PathLike[str]

_folders: list[Path] = []  # Of the config and experiment files that are running, innermost last.


def default_config(imports: Sequence[str] = ()) -> ConfigDict:
    """Every field at its default, the settings of the options that `imports` registers included."""
    config = _section()
    config.imports = _beside_file(imports_of({"imports": imports}))
    return _completed(config)


def load_config(config: ConfigLike, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """An editable config from a shipped name, a Python file or a run's config.json, as `NAME` or `NAME:k=v,...`."""
    if isinstance(config, str | os.PathLike):
        config = _from_file(os.fspath(config))
    return with_overrides(config, overrides or {})


def with_overrides(config: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict:
    """A copy with new values at dotted paths. Text is read as the field's type, and references follow."""
    # deepcopy, unlike ConfigDict(config), leaves no reference shared with the original.
    config = copy.deepcopy(config) if isinstance(config, ConfigDict) else _from_mapping(config)
    if "imports" in overrides:  # First, because it may define the other fields.
        imports = overrides["imports"]
        _assign(config, "imports", values.from_text(imports, tuple[str, ...]) if isinstance(imports, str) else imports)
    _assign(config, "imports", _beside_file(imports_of(flatten(config))))
    config = _completed(config)
    changes = typed_overrides(overrides)
    if changes.get("model.pretrained") and not flatten(config)["model.pretrained"]:
        _forget_architecture(config, changes)
    for path, value in changes.items():
        if path != "imports":
            _assign(config, path, value)
    return config


def _forget_architecture(config: ConfigDict, changes: Mapping[str, Any]) -> None:
    """A config for a model from scratch describes that model, and not the pretrained one that replaces it."""
    known, present, unset = dict(all_fields(Config)), flatten(config), unset_paths(config)
    forgotten = [path for path in present if is_architecture(path, known[path]) and path not in unset]
    for path in forgotten:
        *sections, leaf = path.split(".")
        node = reduce(operator.getitem, sections, config)
        if isinstance(node, ConfigDict):
            with node.unlocked():
                del node[leaf]
        _assign(config, path, Default(known[path].default))
    if lost := [path for path in forgotten if path not in changes and present[path] != known[path].default]:
        warn_once(logger, f"model.pretrained brings its own model, in place of the config's {', '.join(lost)}.")


def typed_overrides(overrides: Mapping[str, Any], known: Mapping[str, Field] | None = None) -> dict[str, Any]:
    """Overrides checked against their fields. The imports that define those fields must have run."""
    known = known or dict(all_fields(Config))
    typed = {}
    for path, value in flatten(overrides).items():
        field = field_at(path, known)
        typed[path] = values.checked(
            values.from_text(value, field.type) if isinstance(value, str) else value, field, path
        )
    return typed


def warn_of_unused(overrides: Mapping[str, Any], configs: Sequence[Config]) -> None:
    """Warns of overrides that set an option which none of the configs chooses."""
    used = {path for config in configs for path in record.to_flat(config)}
    for path in flatten(overrides).keys() - used:
        logger.warning("%s has no effect: the config does not choose %s.", path, path.split(".")[-2])


def call_in_file(path: Path, function: str, call: Callable[[Callable[..., Any]], Any]) -> Any:
    """Runs a config or experiment file and calls one of its functions. Relative imports are sought beside it."""
    _folders.append(path.resolve().parent)
    try:
        found = getattr(user_code.run_file(path), function, None)
        if not callable(found):
            raise UserError(f"{path} defines no {function}().")
        with user_code.blaming(path):
            return call(found)
    finally:
        _folders.pop()


def name_and_arguments(spec: str) -> tuple[str, str]:
    """The two halves of `NAME:k=v,...`. A file's own name may hold a colon."""
    name, _, arguments = (spec, "", "") if os.path.isfile(spec) else spec.partition(":")
    return name, arguments


def call_with_pairs(function: Callable[..., Any], pairs: Mapping[str, str]) -> Any:
    """A value stays text if its argument's default is."""
    parameters = inspect.signature(function).parameters
    if unknown := [key for key in pairs if key not in parameters]:
        takes = ", ".join(parameters) or "none"
        raise UserError(f"{function.__name__}() has no argument {unknown[0]}. It takes: {takes}.")
    return function(
        **{key: x if isinstance(parameters[key].default, str) else values.literal(x) for key, x in pairs.items()}
    )


def pairs_in(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in values.split_commas(text) if part]
    if not all(equals for _, equals, _ in pairs):
        raise UserError(f"Arguments are written key=value,key=value, not {text!r}.")
    return {key.strip(): value for key, _, value in pairs}


def _from_file(spec: str) -> ConfigDict:
    name, arguments = name_and_arguments(spec)
    path = shipped.find("configs", _beside_file([name])[0] if name.endswith((".py", ".json")) else name)
    if path.suffix != ".json":
        return call_in_file(path, "get_config", lambda get_config: _call_get_config(get_config, arguments))
    with user_code.blaming(path):
        return with_overrides(json.loads(path.read_bytes()), pairs_in(arguments))


def _call_get_config(get_config: Callable[..., Any], text: str) -> ConfigDict:
    parameters = inspect.signature(get_config).parameters
    first = next(iter(parameters.values()), None)
    overrides = {}
    if first and len(parameters) == 1 and first.name.startswith(("arg", "config")):
        # ml-collections' own convention: the file gets the text, and reads it as it likes.
        config = get_config(text) if text or first.default is first.empty else get_config()
    else:
        pairs = pairs_in(text)
        overrides = {
            key: value for key, value in pairs.items() if "." in key or (key == "seed" and key not in parameters)
        }
        config = call_with_pairs(get_config, {key: value for key, value in pairs.items() if key not in overrides})
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"get_config() must return a ConfigDict, but it returned {config!r}.")
    return with_overrides(config, overrides)


def _beside_file(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple(str(_folders[-1] / path) if _folders and (_folders[-1] / path).is_file() else path for path in paths)


def _section() -> ConfigDict:
    # Validation checks types, with messages that name the whole path.
    return ConfigDict(type_safe=False, convert_dict=False)


def _from_mapping(tree: Mapping[str, Any]) -> ConfigDict:
    config = _section()
    for path, value in flatten(tree).items():
        _assign(config, path, value)
    return config


def _completed(config: ConfigDict) -> ConfigDict:
    present = flatten(config)
    user_code.run_imports(imports_of(present))
    known = dict(all_fields(Config))
    for path in present:
        field_at(path, known)
    for path in known.keys() - present.keys():
        _assign(config, path, Default(known[path].default) if is_inherited(path) else known[path].default)
    return config


def _assign(node: Any, path: str, value: Any) -> None:
    head, _, rest = path.partition(".")
    if not isinstance(node, ConfigDict):  # A plain dict, which a user may give as a section.
        node[head] = _section() if rest and head not in node else node[head] if rest else value
    elif not rest or head not in node:
        # ignore_type walks the whole tree, so it is only for a section that the user has made.
        with node.unlocked(), node.ignore_type() if node.is_type_safe else contextlib.nullcontext():
            node[head] = _section() if rest else value
    if rest:
        _assign(node[head], rest, value)
