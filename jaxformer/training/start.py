"""A run's first weights: the pretrained model's, the method's, and random ones for the rest."""

import dataclasses

import flax.linen as nn
import jax

from jaxformer.adaptation.arrays import Values, quantized_paths
from jaxformer.core.settings import join_traced
from jaxformer.kernels.quantization import quantize
from jaxformer.models.network import random_params
from jaxformer.models.weights import EXTRA_HEAD, Tree, by_path, nested
from jaxformer.pretrained.weight_matching import grown
from jaxformer.training.static_config import Hyperparams, KeyStream, StaticConfig, extra_head_of, key_of


def initial_params(static: StaticConfig, hyperparams: Hyperparams, pretrained: Values) -> Tree:
    """What a checkpoint holds. The compiler drops the random values that are not used."""
    layout, model = static.layout, static.model
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # No mesh divides this one token.
        plain = dataclasses.replace(model, attention_backend="reference")
        random = by_path(nn.unbox(random_params(plain, key_of(hyperparams, KeyStream.INIT))))
        params: Values = {}
        if extra_head := extra_head_of(join_traced(static.objective, hyperparams["objective"]), plain):
            made = extra_head[0].init(key_of(hyperparams, KeyStream.EXTRA_HEAD), *extra_head[1])
            params = by_path({EXTRA_HEAD: nn.unbox(made.get("params", {}))})
    for path in sorted(random.keys() - layout.base_paths):
        value = grown(path, pretrained[path], random[path].shape) if path in pretrained else random[path]
        if model.quantization != "none" and layout.plain[path].is_quantizable:
            params.update(zip(quantized_paths(path), quantize(value, model.quantization), strict=True))
        else:
            params[path] = value
    new = {
        path: info for path, info in layout.plain.items() if path not in pretrained and path not in layout.base_paths
    }
    weights, key = params | hyperparams["base_params"], key_of(hyperparams, KeyStream.ADAPTATION)
    return nested(params | static.adapt.method.start(model, weights, new | layout.added, key))
