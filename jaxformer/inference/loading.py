"""`load`: a trained model, outside training."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from jaxformer.adaptation.arrays import Values, declared_by
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.stored import Arrays
from jaxformer.core import user_code
from jaxformer.core.errors import UserError
from jaxformer.core.validate import build, flatten
from jaxformer.inference.model import LoadedModel
from jaxformer.kernels.config import Quantization
from jaxformer.models.config import ModelConfig
from jaxformer.models.precision import resolved
from jaxformer.models.weights import nested
from jaxformer.parallel.config import MeshConfig, Precision
from jaxformer.parallel.mesh import mesh_of, one_device
from jaxformer.parallel.target import target_of
from jaxformer.pretrained import weight_matching
from jaxformer.pretrained.adapted import Adapted
from jaxformer.pretrained.frozen import arrays_of, read_frozen
from jaxformer.pretrained.opening import Pretrained, open_model
from jaxformer.tokenization.config import TokenizerConfig
from jaxformer.tokenization.tokenizer import Tokenizer, load_tokenizer
from jaxformer.training.config import Config
from jaxformer.training.load import typed_overrides

PathLike = str | os.PathLike[str]


def load(model: PathLike, overrides: Mapping[str, Any] | None = None, *, merge: bool = False) -> LoadedModel:
    """A run, a Hugging Face or PEFT folder, or a hub model. `overrides` are fields under `model` and `mesh`.

    An adapted model comes as it was trained, or with `merge` as plain weights in float32.
    """
    fields = flatten(overrides or {})
    sizes = typed_overrides({path: fields.pop(path) for path in list(fields) if path.startswith("mesh.")})
    mesh = mesh_of(MeshConfig(**{"data": 1} | {path.removeprefix("mesh."): size for path, size in sizes.items()}))
    base, config, arrays = opened(model, fields, mesh)
    weights, kind = base.weights, config.quantization
    assert weights
    apart = weights if isinstance(weights, Adapted) and not merge else None
    if apart and "model.quantization" not in fields:
        config = dataclasses.replace(config, quantization=(kind := apart.quantization))
    if apart and apart.quantization in ("none", kind):
        values = apart.variables(arrays, kind, Config().cache)
    else:
        values = base.read(arrays) if kind == "none" else arrays_of(read_frozen(weights, arrays, kind))
    changes = tuple((path, str(value)) for path, value in fields.items())
    return dataclasses.replace(as_loaded(base, config, values, mesh), changes=changes)


def as_loaded(base: Pretrained, config: ModelConfig, values: Values, mesh: Mesh) -> LoadedModel:
    tokenizer, usage = tokenizer_of(base), base.usage
    # An exported decoder that reads a source says so by the end of its template.
    if tokenizer and not base.hashes and tokenizer.template(False).after:
        usage = usage._replace(ends_source=True, reads_source=True)
    return LoadedModel(config, nested(values), tokenizer, usage, base.spec, mesh)


def opened(
    model: PathLike, overrides: Mapping[str, Any] | None = None, mesh: Mesh | None = None
) -> tuple[Pretrained, ModelConfig, Arrays]:
    """Everything but the weights' values. A run's saved `imports` are executed, since its model may be made of them."""
    fields = flatten(overrides or {})
    base = open_model(os.fspath(model), (named := fields.pop("model.pretrained", None)) and os.fspath(named))
    if base.lacks:
        raise UserError(f"The parts of {base.spec} have not learnt to work together. Train it, as model.pretrained.")
    if base.run:
        user_code.run_imports(RunFolder(base.run).saved_imports())
    changes = typed_overrides(fields)
    if other := [path for path in changes if not path.startswith("model.") or path == "model.labels"]:
        raise UserError(f"{other[0]} has no effect on a trained model. Only the fields of its architecture can change.")
    mesh = mesh or one_device()
    config = resolved(weight_matching.model_of(base, base.head, {"model.dtype": base.dtype} | changes), target_of(mesh))
    return base, config, weight_matching.to_read(base, config, declared_by(config), mesh)


def same_on_any_device(model: str) -> dict[str, str]:
    """Overrides for a model that judges or indexes, whose numbers must not depend on where it runs."""
    return {"model.dtype": "float32"} if open_model(model).dtype == "auto" else {}


def tokenizer_of(base: Pretrained) -> Tokenizer | None:
    settings = build(TokenizerConfig, base.fields, "tokenizer.")
    if not base.tokenizer_model:
        return None
    return load_tokenizer(settings.kind, base.tokenizer_model, settings.specials, settings.chat_template)


def base_model(
    base: Pretrained, like: ModelConfig, mesh: Mesh, cache: Path | None = None, kind: Quantization = "none"
) -> LoadedModel:
    """The pretrained model with its own head, run in the precision of `like`. Without a `cache` it has no weights."""
    assert base.weights
    fields = {"model.attention_backend": like.attention_backend, "model.quantization": kind}
    model = weight_matching.model_of(base, base.head, fields | Precision.of(like).as_fields())
    if cache is None:
        return as_loaded(base, model, {}, mesh)
    wanted = weight_matching.to_read(base, model, declared_by(model), mesh)
    return as_loaded(base, model, arrays_of(read_frozen(base.weights, wanted, kind, cache)), mesh)
