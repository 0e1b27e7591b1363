"""A dataclass of settings as a ConfigDict that users edit.

It records which fields the user has set, even to their default value, so that a pretrained model fills in the others.
"""

import contextlib
import copy
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

from ml_collections import ConfigDict, FieldReference

from jaxformer.core import registry, user_code, values
from jaxformer.core.load import beside_file
from jaxformer.core.renamed import RENAMED, now_called
from jaxformer.core.settings import Field, all_fields
from jaxformer.core.validate import field_at, flatten


class Default(FieldReference):
    """A default that a pretrained model may replace, as long as nobody has assigned to the field."""

    def __init__(self, value: Any) -> None:
        super().__init__(value, field_type=object)
        self.assigned = False

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.assigned = True

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def unset_paths(config: ConfigDict, prefix: str = "") -> set[str]:
    """The tracked fields that nobody has assigned to."""
    paths = set()
    for key, value in config.items(preserve_field_references=True):
        if isinstance(value, ConfigDict):
            paths |= unset_paths(value, f"{prefix}{key}.")
        elif isinstance(value, Default) and not value.assigned:
            paths.add(prefix + key)
    return paths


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
    present["imports"] = beside_file(
        values.checked(present.get("imports", ()), Field((), type=tuple[str, ...]), "imports")
    )
    assign(config, "imports", present["imports"])
    user_code.run_imports(present["imports"])
    known = dict(all_fields(cls))
    for path in _outdated_defaults(config, present, known):
        _delete(config, path)
        del present[path]
    for path in present:
        field_at(path, known)
    for path in known.keys() - present.keys():
        if not known[path].entry_fields:
            is_tracked = path.startswith(tracked) or _is_replaceable(path)
            assign(config, path, Default(known[path].default) if is_tracked else known[path].default)
        elif not any(each.startswith(f"{path}.") for each in present):
            assign(config, path, _Entries(type_safe=False, convert_dict=False))
    return config


def _is_replaceable(path: str) -> bool:
    return not registry.NEWER_NAMES.isdisjoint(path.split(".")[:-1])


def _outdated_defaults(config: ConfigDict, present: Mapping[str, Any], known: Mapping[str, Field]) -> set[str]:
    """The unset settings of a built-in option whose name an import has since taken."""
    changed = {
        path for path, x in present.items() if _is_replaceable(path) and (path not in known or x != known[path].default)
    }
    return changed & unset_paths(config) if changed else changed


def reset(config: ConfigDict, path: str, default: Any) -> None:
    """Makes a tracked field count as unset again."""
    _delete(config, path)
    assign(config, path, Default(default))


def _delete(config: ConfigDict, path: str) -> None:
    *sections, leaf = path.split(".")
    node = reduce(operator.getitem, sections, config)
    if isinstance(node, ConfigDict):
        with node.unlocked():
            del node[leaf]


class _Section(ConfigDict):
    def __getattr__(self, name: str) -> Any:
        if name in RENAMED and name not in self and RENAMED[name] in self:
            raise AttributeError(now_called(name, RENAMED[name]))
        return super().__getattr__(name)


class _Entries(ConfigDict):
    """Its names are the user's, so `config.eval.sets.long.seq_len = 512` makes `long`."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name not in self:
            with self.unlocked():
                self[name] = _Entries(type_safe=False, convert_dict=False)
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
    elif not rest or node.get(head) is None:
        # ignore_type walks the whole tree, so it is only for a section that the user has made.
        with node.unlocked(), node.ignore_type() if node.is_type_safe else contextlib.nullcontext():
            node[head] = _section() if rest else value
    if rest:
        assign(node[head], rest, value)
