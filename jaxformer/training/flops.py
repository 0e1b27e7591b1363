"""The FLOPs of a training step: those of the objective's loss, and of its gradient in the trained weights."""

import dataclasses
from functools import lru_cache
from typing import Any

import jax

from jaxformer.adaptation.arrays import as_stored
from jaxformer.kernels.flops import Flops, count_flops
from jaxformer.models.params import ParamInfo, param_infos
from jaxformer.models.weights import nested
from jaxformer.objectives.model import Features
from jaxformer.parallel.target import target
from jaxformer.training.compiled import CompiledSteps
from jaxformer.training.static_config import Hyperparams, StaticConfig
from jaxformer.training.step import training_scores


def step_flops(static: StaticConfig, features: Features, hyperparams: Hyperparams) -> tuple[Flops, ...]:
    """For a whole batch of these features. Only shapes are read, and each structure is traced once."""
    hyperparams = {name: value for name, value in hyperparams.items() if name not in ("base_params", "frozen_models")}
    leaves, tree = jax.tree.flatten((features, hyperparams))
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in leaves)
    return _traced(static.on(target()), tree, shapes)


def flops_of(compiled: CompiledSteps) -> tuple[Flops, ...]:
    return step_flops(compiled.static, *compiled.abstract_inputs)


@lru_cache(64)
def _traced(static: StaticConfig, tree: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> tuple[Flops, ...]:
    layout, (features, hyperparams) = static.layout, jax.tree.unflatten(tree, shapes)
    if static.model.scan_layers:  # In a scan, frozen layers would count like the trained ones beside them.
        static = dataclasses.replace(static, model=dataclasses.replace(static.model, scan_layers=False))
    kept = _shapes(layout.stored(False))
    trained = {path: kept.pop(path) for path in sorted(layout.trained)}
    frozen = {name: _shapes(as_stored(param_infos(model), model.quantization)) for name, model in static.frozen_models}
    hyperparams |= {"base_params": _shapes(layout.stored(True)), "frozen_models": frozen}

    def losses(trained: dict[str, Any], kept: dict[str, Any], features: Features, hyperparams: Hyperparams) -> Any:
        keys = jax.random.split(jax.random.key(0), len(jax.tree.leaves(features)[0]))
        return training_scores(static, nested(trained | kept), hyperparams, (features, keys)).losses

    return tuple(count_flops(losses, trained, kept, features, hyperparams))


def _shapes(arrays: dict[str, ParamInfo]) -> dict[str, jax.ShapeDtypeStruct]:
    return {path: jax.ShapeDtypeStruct(array.shape, array.dtype) for path, array in arrays.items()}
