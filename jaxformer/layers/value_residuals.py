"""Value residuals: each attention layer mixes the first one's values into its own, as in ResFormer."""

from collections.abc import Callable

import flax.linen as nn
from jaxtyping import Array

from jaxformer.core.errors import UserError
from jaxformer.layers.config import StackConfig
from jaxformer.layers.linear import Linear

FIRST_VALUES = "model.value_residuals"  # Their name in the carry. No later layer changes them.

KeysValues = Callable[[Array], tuple[Array, Array]]


def with_first_values(config: StackConfig, keys_values: KeysValues, carry: dict[str, Array]) -> KeysValues:
    """Values become first + sigmoid(value_mix(x)) (own - first), with a share for each token and key head."""
    first = carry.get(FIRST_VALUES)

    def kept(x: Array) -> tuple[Array, Array]:
        k, v = keys_values(x)
        carry.setdefault(FIRST_VALUES, v)
        return k, v

    if first is None:
        return kept
    # Like a router it makes a few logits, so Muon, LoRA and quantisation leave it alone.
    value_mix = Linear(config, config.width, first.shape[2], ("width", None), "router", biased=True, name="value_mix")

    def mixed(x: Array) -> tuple[Array, Array]:
        k, v = keys_values(x)
        if v.shape != first.shape:
            raise UserError(
                f"model.value_residuals mixes the first layer's values, {first.shape}, into a layer's of {v.shape}."
                " Give both the same num_kv_heads and head_dim, or turn it off for one in model.layer_overrides."
            )
        return k, first + nn.sigmoid(value_mix(x))[..., None] * (v - first)

    return mixed
