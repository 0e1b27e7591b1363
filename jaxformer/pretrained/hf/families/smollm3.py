"""SmolLM3, a Llama in which some layers have no positions."""

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.families.llama import Llama, llama_keys
from jaxformer.pretrained.hf.hf_model import classes_of
from jaxformer.pretrained.hf.keys import EqualKeys, HfConfig, unsupported
from jaxformer.pretrained.hf.layer_types import FULL, SLIDING, LayerTypes, layer_count, window_of
from jaxformer.pretrained.hf.rope import Rope

_LAYERS = 36


class NoPositions:
    keys = ("no_rope_layers", "no_rope_layer_interval")

    def read(self, hf_config: HfConfig) -> Flat:
        count, every = layer_count(hf_config, _LAYERS), hf_config.get("no_rope_layer_interval", 4)
        listed = hf_config.get("no_rope_layers")  # Despite its name, 1 is a layer that rotates.
        if listed is None or (every and listed[:count] == [int((index + 1) % every > 0) for index in range(count)]):
            return {"no_position_every": every}
        if len(listed) < count:
            raise unsupported(f"num_hidden_layers={count} with no_rope_layers", listed)
        return {"layer_overrides": {str(i): {"position": "none"} for i in range(count) if not listed[i]} or None}

    def write(self, fields: Flat) -> HfConfig:
        listed = [int(layer["position"] != "none") for layer in fields["layers"]]
        return {"no_rope_layers": listed, "no_rope_layer_interval": fields["no_position_every"] or 4}


class Windows(LayerTypes):
    """Unless layer_types says otherwise, use_sliding_window is for the layers that have no positions."""

    keys = (*LayerTypes.keys, "use_sliding_window")

    def default_kind(self, hf_config: HfConfig, index: int) -> str:
        listed = hf_config.get("no_rope_layers")
        rotates = listed[index] if listed else (index + 1) % (hf_config.get("no_rope_layer_interval", 4) or 1)
        return SLIDING if hf_config.get("use_sliding_window") and not rotates else FULL

    def write(self, fields: Flat) -> HfConfig:
        return super().write(fields) | {"use_sliding_window": bool(window_of(fields))}


@register("hf_model", "smollm3")
class SmolLm3(Llama):
    classes = classes_of("SmolLM3")
    config_keys = (
        *llama_keys(128256, 11008, 4, 32768, width=2048, num_layers=_LAYERS, num_heads=16, tied=True),
        EqualKeys(("attention_bias", "mlp_bias"), "bias", False),
        Rope(2e6),
        NoPositions(),
        Windows(_LAYERS),
    )
    ignored_keys = (*Llama.ignored_keys, "max_window_layers")
