"""is_causal=False in config.json lets each token of a decoder see all others, as under our prefix_decoder's heads."""

from jaxformer.core.validate import Flat
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.keys import unsupported


def can_see_all(model: ModelConfig) -> bool:
    """Not as a language model, whose own tokens stay causal here, nor with a window, which only looks back."""
    plain = all(layer.attention.has_prefix and not layer.window for layer in model.layers)
    return plain and model.head != "vocabulary"


def read_direction(is_causal: object, model: ModelConfig) -> Flat:
    family = model.family.option_name
    if is_causal is None or (family, is_causal) in (("decoder", True), ("encoder", False)):
        return {}
    if (family, is_causal) == ("decoder", False) and can_see_all(model):
        return {"family": "prefix_decoder"}
    raise unsupported("is_causal", is_causal, beside=f"a {model.head} head on this model's layers")
