"""Each parameter of a model with its role, and in a run with its optimizer and its sharding."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxformer.adaptation.layout import Layout
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.core.settings import needs_user_code
from jaxformer.core.validate import Flat
from jaxformer.models.config import ModelConfig
from jaxformer.models.params import ParamInfo, param_infos
from jaxformer.models.weights import by_path, nested
from jaxformer.objectives.distillation import as_trained
from jaxformer.parallel.mesh import weight_sharding
from jaxformer.pretrained.model import Pretrained
from jaxformer.training.load import load_config
from jaxformer.training.optimizers import Optimizer
from jaxformer.training.resolve import validate
from jaxformer.training.static_config import extra_head_of


def weights_of(source: Pretrained, model: ModelConfig) -> dict[str, dict[str, Any]]:
    """By path. "optimizer" is None for a frozen weight, and "sharding" has the mesh axes that split each side."""
    if not source.run:
        return {path: _row(info) for path, info in param_infos(model).items()}
    run = RunFolder(source.run)
    manifest, config = run.required_manifest(), validate(load_config(stored_fields(run)))
    infos, base_paths = param_infos(model), (manifest.adaptation or {}).get("borrowed", ())
    supplied = {path: infos[path].shape for path in base_paths if path in infos}
    plain = dataclasses.replace(model, quantization="none")
    layout = Layout.of(plain, config.adapt, supplied, extra_head_of(as_trained(config), model))
    rules = _rules(config.optim.name, {path: layout.infos[path] for path in layout.trained})
    sizes = manifest.devices["mesh"]
    mesh: Any = AbstractMesh(tuple(sizes.values()), tuple(sizes))

    def sharding(info: ParamInfo) -> list[list[str]]:
        spec = weight_sharding(mesh, info.shape, info.axes).spec
        sides = [(side,) if isinstance(side, str) else side or () for side in spec]
        return [[axis for axis in side if sizes[axis] > 1] for side in sides]

    return {
        path: _row(info) | {"optimizer": rules.get(path), "sharding": sharding(info)}
        for path, info in layout.infos.items()
    }


def stored_fields(run: RunFolder) -> Flat:
    """A run's config with its own copies of its imports. Untrusted ones are left out, if it uses none."""
    fields = run.config() or {}

    def sections() -> list[Any]:
        config = validate(load_config(fields | {"imports": ()}))
        return [config, *config.model.layers]

    code = run.saved_code()
    return fields | {"imports": code.imports(bool(code.names) and needs_user_code(sections))}


def _row(info: ParamInfo) -> dict[str, Any]:
    return {"shape": list(info.shape), "role": info.role, "layer": info.layer, "axes": list(info.axes)}


def _rules(optimizer: Optimizer, infos: dict[str, ParamInfo]) -> dict[str, str]:
    """The optimizer's name and, if it is an `optax.partition`, the label under which a weight has its state."""
    shapes = {path: jax.ShapeDtypeStruct(info.shape, info.dtype) for path, info in infos.items()}
    state = jax.eval_shape(optimizer.for_params(nested(infos)).build(jnp.zeros(())).init, nested(shapes))
    rules = dict.fromkeys(infos, name := optimizer.option_name)
    for names in (path.split("/") for path in by_path(state)):
        endings = ("/".join(names[start:]) for start in range(len(names)))
        if "inner_states" in names and (path := next((each for each in endings if each in infos), None)):
            label = names[names.index("inner_states") + 1]
            rules[path] = name if label == name else f"{name}: {label}"
    return rules
