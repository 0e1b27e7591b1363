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
from jaxformer.core.errors import UserError
from jaxformer.core.renamed import RENAMED, now_called
from jaxformer.core.settings import Field, all_fields
from jaxformer.core.unset import Default
from jaxformer.core.validate import field_at, flatten

logger = logging.getLogger(__name__)

ConfigLike: TypeAlias = ConfigDict | Mapping[str, Any] | str | os.PathLike[str]

_folders: list[Path] = []  # Of the config and experiment files that are running, innermost last.
_IMPORTS = Field((), type=tuple[str, ...])
Finish: TypeAlias = Callable[[ConfigDict | Mapping[str, Any], Mapping[str, Any]], ConfigDict]  # Applies overrides.


def editable(
    cls: type, config: ConfigDict | Mapping[str, Any], imports: Any = None, tracked: tuple[str, ...] = ()
) -> ConfigDict:
    """A copy of `config` with every field of the dataclass `cls`, those of the options that its imports register too.

    `imports` replaces the config's own. Under the `tracked` prefixes, `unset_paths` can tell defaults from set values.
    """
    # deepcopy, unlike ConfigDict(config), leaves no reference shared with the original.
    config = copy.deepcopy(config) if isinstance(config, ConfigDict) else _from_mapping(config)
    if imports is not None:
        assign(config, "imports", values.from_text(imports, tuple[str, ...]) if isinstance(imports, str) else imports)
    present = flatten(config)
    present["imports"] = _beside_file(values.checked(present.get("imports", ()), _IMPORTS, "imports"))
    assign(config, "imports", present["imports"])
    user_code.run_imports(present["imports"])
    known = dict(all_fields(cls))
    for path in present:
        field_at(path, known)
    for path in known.keys() - present.keys():
        assign(config, path, Default(known[path].default) if path.startswith(tracked) else known[path].default)
    return config


def reset(config: ConfigDict, path: str, default: Any) -> None:
    """Makes a tracked field count as unset again."""
    *sections, leaf = path.split(".")
    node = reduce(operator.getitem, sections, config)
    if isinstance(node, ConfigDict):
        with node.unlocked():
            del node[leaf]
    assign(config, path, Default(default))


def warn_of_unused(overrides: Mapping[str, Any], configs: Sequence[Any]) -> None:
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


def from_file(spec: str, finish: Finish) -> ConfigDict:
    """Reads NAME or NAME:k=v,... `finish` runs while relative imports are still sought beside the file."""
    name, arguments = name_and_arguments(spec)
    path = shipped.find("configs", _beside_file([name])[0] if name.endswith((".py", ".json")) else name)
    if path.suffix != ".json":
        return call_in_file(path, "get_config", lambda get_config: finish(*_call_get_config(get_config, arguments)))
    with user_code.blaming(path):
        return finish(json.loads(path.read_bytes()), pairs_in(arguments))


def _call_get_config(get_config: Callable[..., Any], text: str) -> tuple[Any, dict[str, str]]:
    """The config, and those of the arguments that are overrides of it."""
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
    return config, overrides


def _beside_file(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple(str(_folders[-1] / path) if _folders and (_folders[-1] / path).is_file() else path for path in paths)


class _Section(ConfigDict):
    def __getattr__(self, name: str) -> Any:
        if name in RENAMED and name not in self and RENAMED[name] in self:
            raise AttributeError(now_called(name, RENAMED[name]))
        return super().__getattr__(name)


def _section() -> ConfigDict:
    # Validation checks types, with messages that name the whole path.
    return _Section(type_safe=False, convert_dict=False)


def _from_mapping(tree: Mapping[str, Any]) -> ConfigDict:
    config = _section()
    for path, value in flatten(tree).items():
        assign(config, path, value)
    return config


def assign(node: Any, path: str, value: Any) -> None:
    """Sets a dotted path. Fields that refer to it follow."""
    head, _, rest = path.partition(".")
    if not isinstance(node, ConfigDict):  # A plain dict, which a user may give as a section.
        node[head] = _section() if rest and head not in node else node[head] if rest else value
    elif not rest or head not in node:
        # ignore_type walks the whole tree, so it is only for a section that the user has made.
        with node.unlocked(), node.ignore_type() if node.is_type_safe else contextlib.nullcontext():
            node[head] = _section() if rest else value
    if rest:
        assign(node[head], rest, value)
