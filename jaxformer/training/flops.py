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


def step_flops(structure: StaticConfig, features: Features, numbers: Hyperparams) -> tuple[Flops, ...]:
    """For a whole batch of these features. Only shapes are read, and each structure is traced once."""
    numbers = {name: value for name, value in numbers.items() if name not in ("base", "frozen")}
    leaves, tree = jax.tree.flatten((features, numbers))
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in leaves)
    return _traced(structure.on(target()), tree, shapes)


def flops_of(programs: CompiledSteps) -> tuple[Flops, ...]:
    return step_flops(programs.structure, *programs.abstract_inputs)


@lru_cache(64)
def _traced(structure: StaticConfig, tree: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> tuple[Flops, ...]:
    layout, (features, numbers) = structure.layout, jax.tree.unflatten(tree, shapes)
    if structure.model.scan_layers:  # In a scan, frozen layers would count like the trained ones beside them.
        structure = dataclasses.replace(structure, model=dataclasses.replace(structure.model, scan_layers=False))
    kept = _shapes(layout.stored(False))
    trained = {path: kept.pop(path) for path in sorted(layout.trained)}
    others = {name: _shapes(as_stored(param_infos(model), model.quantization)) for name, model in structure.others}
    numbers |= {"base": _shapes(layout.stored(True)), "frozen": others}

    def losses(trained: dict[str, Any], kept: dict[str, Any], features: Features, numbers: Hyperparams) -> Any:
        keys = jax.random.split(jax.random.key(0), len(jax.tree.leaves(features)[0]))
        return training_scores(structure, nested(trained | kept), numbers, (features, keys)).losses

    return tuple(count_flops(losses, trained, kept, features, numbers))


def _shapes(arrays: dict[str, ParamInfo]) -> dict[str, jax.ShapeDtypeStruct]:
    return {path: jax.ShapeDtypeStruct(array.shape, array.dtype) for path, array in arrays.items()}
