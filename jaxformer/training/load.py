"""The root config as users edit it: a ConfigDict, from defaults or a file, with overrides."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxformer.checkpoints import trust
from jaxformer.checkpoints.migration import FORMER_DEFAULTS, upgraded_fields
from jaxformer.core.editable import assign, editable, reset, unset_paths
from jaxformer.core.errors import warn_once
from jaxformer.core.load import ConfigLike, from_file
from jaxformer.core.settings import all_fields
from jaxformer.core.validate import Flat, flatten, typed_fields
from jaxformer.pretrained.inherited import INHERITED, architecture_fields
from jaxformer.training.config import Config

logger = logging.getLogger(__name__)


def default_config(imports: Sequence[str] = ()) -> ConfigDict:
    """Every field at its default, the settings of the options that `imports` registers included."""
    return with_overrides({"imports": imports}, {})


def load_config(config: ConfigLike, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """An editable config from a shipped name, a Python file or a run's config.json, as `NAME` or `NAME:k=v,...`."""

    def check(file: Path, fields: Flat, arguments: Flat) -> Flat:
        return trust.checked_config(file, fields, {**arguments, **(overrides or {})})

    if isinstance(config, str | os.PathLike):
        config = from_file(os.fspath(config), with_overrides, check)
    return with_overrides(config, overrides or {})


def with_overrides(config: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict:
    """A copy with new values at dotted paths. Text is read as the field's type, and references follow."""
    imports = overrides["imports"] or () if "imports" in overrides else None  # They may define the other fields.
    config = config if isinstance(config, ConfigDict) else upgraded_fields(flatten(config))
    config = editable(Config, config, imports, tracked=(*INHERITED, *FORMER_DEFAULTS, "prompt.chat"))
    changes = typed_overrides(overrides)
    if changes.get("model.pretrained") and not flatten(config)["model.pretrained"]:
        _forget_architecture(config, changes)
    for path, value in changes.items():
        if path != "imports":
            assign(config, path, value)
    return config


def typed_overrides(overrides: Mapping[str, Any]) -> Flat:
    """Overrides checked against the root's fields. The imports that define those fields must have run."""
    return typed_fields(overrides, dict(all_fields(Config)))


def _forget_architecture(config: ConfigDict, changes: Flat) -> None:
    """A config for a model from scratch describes that model, and not the pretrained one that replaces it."""
    fields, present, unset = architecture_fields(), flatten(config), unset_paths(config)
    forgotten = [path for path in present if path in fields and path not in unset]
    for path in forgotten:
        reset(config, path, fields[path].default)
    if lost := [path for path in forgotten if path not in changes and present[path] != fields[path].default]:
        warn_once(logger, f"model.pretrained brings its own model, in place of the config's {', '.join(lost)}.")
