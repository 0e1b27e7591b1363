"""Importing and exporting Hugging Face models. An `HfModel` describes one model type, for both directions."""

from jaxformer.pretrained.hf.hf_model import HfModel, classes_of
from jaxformer.pretrained.hf.keys import ConfigKey
from jaxformer.pretrained.hf.layer_types import LayerTypes
from jaxformer.pretrained.hf.names import Exact, Fused, fused, in_layers
from jaxformer.pretrained.hf.rope import Rope

__all__ = ["ConfigKey", "Exact", "Fused", "HfModel", "LayerTypes", "Rope", "classes_of", "fused", "in_layers"]
