"""A run's first weights: the pretrained model's, the method's, and random ones for the rest."""

import dataclasses

import flax.linen as nn
import jax

from jaxformer.adaptation.arrays import Values, stored_paths
from jaxformer.kernels.quantization import quantize
from jaxformer.models.network import random_params
from jaxformer.models.weights import Tree, by_path, nested
from jaxformer.pretrained.weight_matching import grown
from jaxformer.training.static_config import Hyperparams, StaticConfig
from jaxformer.training.step import ADDED, INIT, key_of


def initial_params(structure: StaticConfig, numbers: Hyperparams, pretrained: Values) -> Tree:
    """What a checkpoint holds. The compiler drops the random values that are not used."""
    layout, model = structure.layout, structure.model
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # No mesh divides this one token.
        plain = dataclasses.replace(model, attention_backend="reference")
        random = by_path(nn.unbox(random_params(plain, key_of(numbers, INIT))))
    own: Values = {}
    for path in sorted(random.keys() - layout.borrowed):
        value = grown(path, pretrained[path], random[path].shape) if path in pretrained else random[path]
        names = stored_paths(path, model.quantization)
        own.update(zip(names, [value] if names == [path] else quantize(value, model.quantization), strict=True))
    new = {path: each for path, each in layout.plain.items() if path not in pretrained and path not in layout.borrowed}
    added = structure.adapt.method.start(model, own | numbers["base"], new | layout.added, key_of(numbers, ADDED))
    return nested(own | added)
