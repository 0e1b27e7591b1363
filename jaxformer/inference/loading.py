"""`load`: a trained model, outside training."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from jaxformer import storage
from jaxformer.adaptation.arrays import Values
from jaxformer.checkpoints.checkpoints import split_at
from jaxformer.core.settings import all_fields
from jaxformer.core.validate import build, flatten, typed_fields
from jaxformer.inference.model import LoadedModel
from jaxformer.kernels.config import Quantization
from jaxformer.models.config import ModelConfig
from jaxformer.models.params import param_infos
from jaxformer.models.weights import nested
from jaxformer.parallel.config import MeshConfig, Precision
from jaxformer.parallel.mesh import mesh_of
from jaxformer.pretrained import weight_matching
from jaxformer.pretrained.adapted import Adapted
from jaxformer.pretrained.configured import PathLike, configured_model, tokenizer_of
from jaxformer.pretrained.frozen import arrays_of, read_frozen
from jaxformer.pretrained.model import Pretrained
from jaxformer.pretrained.opening import open_model


def load(model: PathLike, overrides: Mapping[str, Any] | None = None, *, merge: bool = False) -> LoadedModel:
    """A run, a Hugging Face or PEFT folder, or a hub model. `overrides` are `imports`, `model.*` and `mesh.*`.

    An adapted model comes as it was trained, or with `merge` as plain weights in float32.
    """
    fields = flatten(overrides or {})
    sizes = {"mesh.data": 1} | {path: fields.pop(path) for path in list(fields) if path.startswith("mesh.")}
    mesh = mesh_of(build(MeshConfig, typed_fields(sizes, dict(all_fields(MeshConfig, "mesh."))), "mesh."))
    base, config, arrays = configured_model(model, fields, mesh)
    weights, kind = base.weights, config.quantization
    assert weights
    unmerged = weights if isinstance(weights, Adapted) and not merge else None
    if unmerged and "model.quantization" not in fields:
        config = dataclasses.replace(config, quantization=(kind := unmerged.quantization))
    if unmerged and unmerged.quantization in ("none", kind):
        values = unmerged.variables(arrays, kind, storage.cache_folder())
    else:
        values = base.read(arrays) if kind == "none" else arrays_of(read_frozen(weights, arrays, kind))
    changes = tuple((path, str(value)) for path, value in fields.items())
    return dataclasses.replace(as_loaded(base, config, values, mesh), changes=changes)


def as_loaded(base: Pretrained, config: ModelConfig, values: Values, mesh: Mesh) -> LoadedModel:
    tokenizer, usage = tokenizer_of(base), base.usage
    if not base.hashes:  # It is no run, so its texts are framed as AutoTokenizer frames them.
        usage = usage._replace(opens_texts=False)
    # An exported decoder that reads a source says so by the end of its template.
    if tokenizer and not base.hashes and tokenizer.template(False).after:
        usage = usage._replace(ends_source=True, reads_source=True)
    # An exported adapter has its base's `run`, whose training data is not its own.
    run = storage.absolute(base.run) if base.run and base.run == storage.path(split_at(base.spec)[0]) else None
    return LoadedModel(config, nested(values), tokenizer, usage, base.spec, mesh, run_folder=run)


def same_on_any_device(model: str) -> dict[str, str]:
    """Overrides for a model that judges or indexes, whose numbers must not depend on where it runs."""
    return {"model.dtype": "float32"} if open_model(model).dtype == "auto" else {}


def base_model(
    base: Pretrained, like: ModelConfig, mesh: Mesh, cache: Path | None = None, kind: Quantization = "none"
) -> LoadedModel:
    """The pretrained model with its own head, run in the precision of `like`. Without a `cache` it has no weights."""
    assert base.weights
    fields = {"model.attention_backend": like.attention_backend, "model.quantization": kind}
    model = weight_matching.model_of(base, base.head, fields | Precision.of(like).as_fields())
    if cache is None:
        return as_loaded(base, model, {}, mesh)
    shapes = weight_matching.to_read(base, model, param_infos(model), mesh)
    return as_loaded(base, model, arrays_of(read_frozen(base.weights, shapes, kind, cache)), mesh)
