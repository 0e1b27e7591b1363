"""A command's model and settings, checked before any weight is read."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxformer.core import record, user_code
from jaxformer.core.errors import UserError
from jaxformer.core.load import warn_of_unused
from jaxformer.core.validate import Flat, build, flatten
from jaxformer.inference.loading import PathLike, load, opened
from jaxformer.inference.model import LoadedModel
from jaxformer.models import weights
from jaxformer.models.family import Family
from jaxformer.models.fields import model_fields
from jaxformer.parallel import runtime
from jaxformer.pretrained.opening import open_model
from jaxformer.training.config import Config
from jaxformer.training.load import load_config


@dataclass(frozen=True)
class Request:
    model: PathLike | LoadedModel
    config: Config  # Its `model` and its `mesh` are not used.
    changes: Flat  # Under those two.

    @classmethod
    def of(cls, model: PathLike | LoadedModel, overrides: Mapping[str, Any], usable: tuple[str, ...]) -> "Request":
        """`usable` are the beginnings of the paths that the command reads."""
        fields = flatten(overrides)
        changes = {path: fields.pop(path) for path in list(fields) if path.startswith(("model.", "mesh."))}
        if changes and isinstance(model, LoadedModel):
            raise UserError(f"{min(changes)} cannot change in a model that is loaded. Give it to `load`.")
        flat = flatten(load_config({}, fields))
        config = build(Config, flat)
        if unused := [path for path in fields if not path.startswith((*usable, "imports", "cache_dir"))]:
            known = ", ".join(path + "*" * path.endswith(".") for path in (*usable, "model.", "mesh."))
            raise UserError(f"{unused[0]} has no effect here. These have: {known}.")
        warn_of_unused(fields, [config])
        return cls(
            model, dataclasses.replace(config, user_source=user_code.source_behind(config.imports, config)), changes
        )

    @property
    def name(self) -> str:
        return self.model.name if isinstance(self.model, LoadedModel) else os.fspath(self.model)

    def family(self) -> Family:
        if isinstance(self.model, LoadedModel):
            return self.model.config.family
        return opened(self.model, {path: x for path, x in self.changes.items() if path.startswith("model.")})[1].family

    def dtype_as_asked(self) -> str:
        """It is "auto" if the device decides."""
        if isinstance(self.model, LoadedModel):
            return self.model.config.dtype
        base = self.changes.get("model.pretrained")
        return self.changes.get("model.dtype") or open_model(self.name, base and os.fspath(base)).dtype

    def load(self) -> LoadedModel:
        """On every device, unless the mesh says otherwise."""
        runtime.keep_freed_memory()
        runtime.use_compilation_cache(self.config.cache)
        if isinstance(self.model, LoadedModel):
            return self.model
        takes_the_rest = any(path.startswith("mesh.") and str(size) == "-1" for path, size in self.changes.items())
        return load(self.model, {"mesh.data": 1 if takes_the_rest else -1} | self.changes)

    def identity(self) -> dict[str, Any]:
        """It changes whenever the model does."""
        if isinstance(self.model, LoadedModel):
            loaded = self.model
            if "sha256" not in loaded.derived:
                loaded.derived["sha256"] = weights.sha256(loaded.params)
            return {
                "sha256": loaded.derived["sha256"],
                "fields": record.digest([_as_first_hashed(model_fields(loaded.config)), loaded.usage.hashed()]),
            } | dict(loaded.changes)
        changes = {path: str(value) for path, value in self.changes.items() if path.startswith("model.")}
        return identity_of(self.name, self.config, changes.get("model.pretrained")) | changes


def identity_of(spec: str, config: Config, base: str | None = None) -> dict[str, Any]:
    model = open_model(spec, base)
    assert model.weights
    read = record.digest([_as_first_hashed(model.fields), model.usage.hashed(), (model.tokenizer_model or b"").hex()])
    return model.weights.identity(config.cache) | {"fields": read}


def _as_first_hashed(fields: Flat) -> Flat:
    """Stored evaluations predate the matmul precision. It follows from the model's weights, or is an override."""
    return {path: value for path, value in fields.items() if path != "model.matmul_precision"}
