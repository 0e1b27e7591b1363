"""Weights in the type of the computation, made once for generation and not again for each token."""

import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array

PRECAST = "precast"  # A collection of such copies. Applying a model with it mutable fills it.


def precast(module: nn.Module, name: str, weights: Array, dtype: DTypeLike) -> Array:
    """In generation, the module's copy of these weights in `dtype`. Otherwise the weights as they are.

    They may be worked out from parameters, but not from the input. Call it just before they would be cast.
    """
    if weights.dtype == dtype:
        return weights
    if module.is_mutable_collection(PRECAST) and not module.is_initializing():
        module.put_variable(PRECAST, name, weights.astype(dtype))
    return module.get_variable(PRECAST, name, weights)
