"""A pretrained model with the user's overrides: its architecture and its tokenizer, before any weight is read."""

import os
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh

from jaxformer import storage
from jaxformer.checkpoints.checkpoints import split_at
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.stored import Arrays
from jaxformer.core import user_code
from jaxformer.core.common import run_imports_in
from jaxformer.core.errors import UserError
from jaxformer.core.settings import all_fields
from jaxformer.core.validate import build, flatten, typed_fields
from jaxformer.models.config import ModelConfig
from jaxformer.models.params import param_infos
from jaxformer.models.precision import resolved
from jaxformer.parallel.mesh import one_device
from jaxformer.parallel.target import target_of
from jaxformer.pretrained import weight_matching
from jaxformer.pretrained.model import Pretrained
from jaxformer.pretrained.opening import open_model
from jaxformer.tokenization.config import TokenizerConfig, load_tokenizer
from jaxformer.tokenization.tokenizer import Tokenizer

PathLike = str | os.PathLike[str]


def configured_model(
    model: PathLike, overrides: Mapping[str, Any] | None = None, mesh: Mesh | None = None
) -> tuple[Pretrained, ModelConfig, Arrays]:
    """The opened model, its config, and the arrays to read. `overrides` are fields under `model`, and `imports`."""
    fields = flatten(overrides or {})
    run_imports_in(fields)  # They may register the model's type.
    fields.pop("imports", None)
    base = open_model(os.fspath(model), (named := fields.pop("model.pretrained", None)) and os.fspath(named))
    if base.lacks:
        raise UserError(f"The parts of {base.spec} have not learnt to work together. Train it, as model.pretrained.")
    if base.run:
        user_code.run_imports(RunFolder(base.run).saved_imports())
    if other := [path for path in fields if not path.startswith("model.") or path == "model.labels"]:
        raise UserError(f"{other[0]} has no effect on a trained model. Only the fields of its architecture can change.")
    changes = typed_fields(fields, dict(all_fields(ModelConfig, "model.")))
    mesh = mesh or one_device()
    config = resolved(weight_matching.model_of(base, base.head, {"model.dtype": base.dtype} | changes), target_of(mesh))
    return base, config, weight_matching.to_read(base, config, param_infos(config), mesh)


def run_saved_imports(model: PathLike) -> None:
    """If the model is a run, executes its copies of the user's files, since it may be made of their options."""
    folder = RunFolder(storage.path(split_at(os.fspath(model))[0]))
    if folder.checkpoints.exists() and folder.manifest():
        user_code.run_imports(folder.saved_imports())


def tokenizer_of(base: Pretrained) -> Tokenizer | None:
    settings = build(TokenizerConfig, base.fields, "tokenizer.")
    if not base.tokenizer_model:
        return None
    return load_tokenizer(settings.kind, base.tokenizer_model, settings.specials, settings.chat_template)
