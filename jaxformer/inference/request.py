"""A command's model and settings, checked before any weight is read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from jaxformer import storage
from jaxformer.checkpoints.checkpoints import split_at
from jaxformer.checkpoints.migration import FORMER_DEFAULTS, as_hashed, with_effect
from jaxformer.checkpoints.usage import Usage
from jaxformer.core import record, registry
from jaxformer.core.common import run_imports_in
from jaxformer.core.errors import UserError
from jaxformer.core.used_code import Choices, choices_of, names_in
from jaxformer.core.validate import Flat, flatten
from jaxformer.inference.loading import PathLike, load
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.settings import Settings, command_settings
from jaxformer.models import weights
from jaxformer.models.config import ModelConfig
from jaxformer.models.fields import model_fields
from jaxformer.parallel import runtime
from jaxformer.pretrained.configured import configured_model, run_saved_imports
from jaxformer.pretrained.model import Pretrained
from jaxformer.pretrained.opening import open_model
from jaxformer.tokenization.rebuilding import as_in_file

MODEL_FIELDS = ("model.", "mesh.")


@dataclass(frozen=True)
class Request(Generic[Settings]):
    """A model that a command will load, with the command's settings."""

    model: PathLike | LoadedModel
    config: Settings
    changes: Flat  # The overrides of the model's architecture and mesh.

    @classmethod
    def of(
        cls,
        model: PathLike | LoadedModel,
        settings: type[Settings],
        overrides: Mapping[str, Any],
        usable: tuple[str, ...],
        chats_as_trained: bool = False,
    ) -> "Request[Settings]":
        """`usable` are the prefixes of the paths in `settings` that the command reads.

        `chats_as_trained` is for a command that turns prompt.chat on for a model that was trained on chats.
        """
        fields = flatten(overrides)
        changes = {path: fields.pop(path) for path in list(fields) if path.startswith(MODEL_FIELDS)}
        if changes and isinstance(model, LoadedModel):
            raise UserError(f"{min(changes)} cannot change in a model that is loaded. Give it to `load`.")
        if model and not isinstance(model, LoadedModel):
            run_imports_in(fields)  # Code that the user names needs no trust, so it comes first.
            run_saved_imports(model)  # They may register a sampler, whose settings are among the overrides.
        run_imports_in(fields)
        if fields.get("decode.sampler", "auto") == "auto" and (sampler := _sampler_of(model, changes)):
            fields["decode.sampler"] = sampler  # So that its settings count, and an evaluation records them.
        may_chat = chats_as_trained and fields.get("prompt.system") and "prompt.chat" not in fields
        if may_chat and _usage_of(model, changes).chats:
            fields["prompt.chat"] = True  # Before the check that a system message has a chat.
        return cls(model, command_settings(settings, fields, (*usable, *MODEL_FIELDS)), changes)

    @property
    def name(self) -> str:
        return self.model.name if isinstance(self.model, LoadedModel) else os.fspath(self.model)

    @property
    def is_local(self) -> bool:
        """Whether its `usage` can be read without asking the hub."""
        return isinstance(self.model, LoadedModel) or storage.path(split_at(self.name)[0]).is_dir()

    def architecture(self) -> ModelConfig:
        if isinstance(self.model, LoadedModel):
            return self.model.config
        changes = {path: x for path, x in self.changes.items() if path.startswith("model.")}
        return configured_model(self.model, changes)[1]

    def usage(self) -> Usage:
        return _usage_of(self.model, self.changes)

    def choices(self) -> Choices:
        """The options that the model may be made of."""
        if isinstance(self.model, LoadedModel):
            return choices_of(self.model.config, *self.model.config.layers) | {"tokenizer:", "hf_model:"}
        base = self.changes.get("model.pretrained")
        fields = open_model(self.name, base and os.fspath(base)).fields
        return names_in([*fields.values(), *self.changes.values()]) | {"hf_model:"}

    def dtype_as_asked(self) -> str:
        """The dtype that was asked for: "auto" if the device decides."""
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

    def opened(self) -> Pretrained | None:
        """None for a model that came loaded."""
        base = self.changes.get("model.pretrained")
        return None if isinstance(self.model, LoadedModel) else open_model(self.name, base and os.fspath(base))

    def identity(self, rebuilt: bool = True) -> dict[str, Any]:
        """A fingerprint that changes whenever the model does. `rebuilt` is as in `identity_of`."""
        if isinstance(self.model, LoadedModel):
            loaded = self.model
            if "sha256" not in loaded.derived:
                loaded.derived["sha256"] = weights.sha256(loaded.params)
            fields = model_fields(loaded.config)
            fields |= {path: FORMER_DEFAULTS[path] for path in fields.keys() - with_effect(fields)}
            return {
                "sha256": loaded.derived["sha256"],
                "fields": record.digest([_as_first_hashed(fields), loaded.usage.hashed()]),
            } | as_hashed(dict(loaded.changes))
        changes = {path: str(value) for path, value in self.changes.items() if path.startswith("model.")}
        return identity_of(self.name, self.config.cache, changes.get("model.pretrained"), rebuilt) | as_hashed(changes)


def _usage_of(model: PathLike | LoadedModel, changes: Flat) -> Usage:
    if isinstance(model, LoadedModel):
        return model.usage
    base = changes.get("model.pretrained")
    return open_model(os.fspath(model), base and os.fspath(base)).usage


def _sampler_of(model: PathLike | LoadedModel, changes: Flat) -> str | None:
    """The sampler that the model's objective named, if that is registered. A model on the hub is not asked."""
    is_local = isinstance(model, LoadedModel) or (model and storage.path(split_at(os.fspath(model))[0]).is_dir())
    name = _usage_of(model, changes).sampler if is_local else None
    return name if name in registry.options("sampler") else None


def identity_of(spec: str, cache: Path, base: str | None = None, rebuilt: bool = True) -> dict[str, Any]:
    """A fingerprint of the weights, the architecture and the tokenizer. Older results' is not of the `rebuilt` one."""
    model = open_model(spec, base)
    assert model.weights
    tokenizer = model.tokenizer_model or b""
    tokenizer = tokenizer if rebuilt else as_in_file(tokenizer)
    read = record.digest([_as_first_hashed(model.fields), model.usage.hashed(), tokenizer.hex()])
    return model.weights.identity(cache) | {"fields": read}


def _as_first_hashed(fields: Flat) -> Flat:
    """Stored evaluations predate the matmul precision. It follows from the model's weights, or is an override.

    Whether the tokenizer is rebuilt shows in the tokenizer, which is hashed too.
    """
    newer = ("model.matmul_precision", "tokenizer.file.rebuild")
    return {path: value for path, value in as_hashed(fields).items() if path not in newer}
