"""Config and experiment files, named as NAME or NAME:key=value,..."""

import inspect
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from jaxformer.core import record, shipped, user_code, values
from jaxformer.core.errors import UserError
from jaxformer.core.settings import all_fields
from jaxformer.core.validate import Flat, flatten

logger = logging.getLogger(__name__)

ConfigLike: TypeAlias = ConfigDict | Mapping[str, Any] | str | os.PathLike[str]

_folders: list[Path] = []  # Of the config and experiment files that are running, innermost last.


def warn_of_unused(overrides: Mapping[str, Any], configs: Sequence[Any]) -> None:
    """Warns of overrides that none of the configs reads, such as the settings of an option that none chooses."""
    flats = [record.to_flat(config) for config in configs]
    given = {path: values.literal(x) if isinstance(x, str) else x for path, x in flatten(overrides).items()}
    for path in (path for path, x in flatten(given).items() if x is not None):
        reasons = [_why_unused(path, config, flat) for config, flat in zip(configs, flats, strict=True)]
        if reasons and all(reasons):
            logger.warning("%s has no effect: %s.", path, reasons[0])


def _why_unused(path: str, config: Any, flat: Flat) -> str | None:
    """A section whose recorded fields can still be idle says so in `why_unused(name)`."""
    section, _, name = path.rpartition(".")
    if path in flat:
        node = getattr(config, section, None)
        return node.why_unused(name) if node and hasattr(node, "why_unused") else None
    field = dict(all_fields(type(config))).get(path)
    if field and field.needs and (needed := f"{section}.{field.needs}") in flat:
        return f"{needed} is {flat[needed]}"
    return f"the config does not choose {section.rpartition('.')[2]}"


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


def call_with_pairs(function: Callable[..., Any], pairs: Mapping[str, str], hint: str = "") -> Any:
    """Calls it with arguments given as text. "3" becomes a number, unless the argument's default is text."""
    parameters = inspect.signature(function).parameters
    if unknown := [key for key in pairs if key not in parameters]:
        takes = ", ".join(parameters) or "none"
        raise UserError(f"{function.__name__}() has no argument {unknown[0]}. It takes: {takes}.{hint}")
    return function(
        **{key: x if isinstance(parameters[key].default, str) else values.literal(x) for key, x in pairs.items()}
    )


def pairs_in(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in values.split_commas(text) if part]
    if not all(equals for _, equals, _ in pairs):
        raise UserError(f"Arguments are written key=value,key=value, not {text!r}.")
    return {key.strip(): value for key, _, value in pairs}


def from_file(
    spec: str, finish: Callable[[Any, Mapping[str, str]], Any], check: Callable[[Path, Flat, Flat], Flat]
) -> Any:
    """Reads a config file. `finish` gets its config and its overrides, while imports are still sought beside it.

    JSON may come from someone else's run, so `check` first gets the file, its fields and its overrides.
    """
    name, arguments = name_and_arguments(spec)
    path = shipped.find("configs", beside_file([name])[0] if name.endswith((".py", ".json")) else name)
    if path.suffix != ".json":
        return call_in_file(path, "get_config", lambda get_config: finish(*_call_get_config(get_config, arguments)))
    with user_code.blaming(path):
        fields, overrides = flatten(json.loads(path.read_bytes())), pairs_in(arguments)
        return finish(check(path, fields, overrides), overrides)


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
        arguments = {key: value for key, value in pairs.items() if key not in overrides}
        config = call_with_pairs(get_config, arguments, " A field goes by its whole path, as in train.steps=100.")
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"get_config() must return a ConfigDict, but it returned {config!r}.")
    return config, overrides


def beside_file(paths: Sequence[str]) -> tuple[str, ...]:
    """Relative paths, made absolute if such a file lies beside the config or experiment file that is running."""
    return tuple(str(_folders[-1] / path) if _folders and (_folders[-1] / path).is_file() else path for path in paths)
