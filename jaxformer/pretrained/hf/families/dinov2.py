"""DINOv2."""

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.families.vision import OF_OPENAI, HfVit
from jaxformer.pretrained.hf.keys import UNGATED, ConfigKey, HfConfig
from jaxformer.pretrained.hf.names import Exact, Table, attention, fused, in_layers
from jaxformer.pretrained.hf.preprocessing import ImageProcessor

_ACTIVATION = ConfigKey("hidden_act", "activation", "gelu", UNGATED | {"quick_gelu": "quick_gelu"})
_BLOCK = {
    "attention_norm": "norm1",
    "attention_scale": Exact("layer_scale1.lambda1"),
    "feed_forward_norm": "norm2",
    "feed_forward_scale": Exact("layer_scale2.lambda1"),
}
_PLAIN = {"feed_forward/up": "mlp.fc1", "feed_forward/down": "mlp.fc2"}
_GATED = {**fused("mlp.weights_in", ("feed_forward/gate", "feed_forward/up")), "feed_forward/down": "mlp.weights_out"}


class FeedForward:
    """A SwiGLU has two thirds of the size that mlp_ratio gives, rounded up to a multiple of 8."""

    keys = ("mlp_ratio", "use_swiglu_ffn", "hidden_act")

    def read(self, hf_config: HfConfig) -> Flat:
        size = int(hf_config.get("hidden_size", 768) * hf_config.get("mlp_ratio", 4))
        if hf_config.get("use_swiglu_ffn"):
            return {"activation": "swiglu", "mlp_dim": (size * 2 // 3 + 7) // 8 * 8}
        return _ACTIVATION.read(hf_config) | {"mlp_dim": size}

    def write(self, fields: Flat) -> HfConfig:
        gated = fields["activation"] == "swiglu"
        ratio = (3 * fields["mlp_dim"] + 2) // 2 // fields["width"] if gated else fields["mlp_dim"] // fields["width"]
        return _ACTIVATION.write(fields) | {"use_swiglu_ffn": gated, "mlp_ratio": ratio}


@register("hf_model", "dinov2")
class Dinov2(HfVit):
    classes = {"Dinov2ForImageClassification": "sequence", "Dinov2Model": "embedding"}
    prefix = "dinov2"
    fixed_fields = HfVit.fixed_fields | {"pooling": "first_and_mean"}
    config_keys = (
        ConfigKey("hidden_size", "width", 768),
        ConfigKey("num_hidden_layers", "num_layers", 12),
        ConfigKey("num_attention_heads", "num_heads", 12),
        FeedForward(),
        ConfigKey("layer_norm_eps", "norm_eps", 1e-6),
        ConfigKey("layerscale_value", "layer_scale", 1.0),
        ConfigKey("hidden_dropout_prob", "dropout", 0.0),
        ConfigKey("attention_probs_dropout_prob", "attention_dropout", 0.0),
        ConfigKey("image_size", "vit.table_size", 224),
        ConfigKey("patch_size", "vit.patch_size", 14),
        ImageProcessor("vit", "BitImageProcessor", OF_OPENAI | {"resample": 3, "do_center_crop": True}),
    )
    weights = {**HfVit.weights, **in_layers("vision", "encoder.layer", _BLOCK)}
    # The mask token is for pretraining, and the keys after it are for Dinov2Backbone's feature maps.
    ignored_keys = (
        *("drop_path_rate", "use_mask_token", "out_features", "out_indices", "_out_features"),
        *("_out_indices", "stage_names", "apply_layernorm", "reshape_hidden_states"),
    )
    ignored_weights = ("embeddings.mask_token",)
    resizes_positions = True

    def layer_weights(self, layer: ModelConfig) -> Table:
        return in_layers("vision", "encoder.layer", _GATED if layer.activation.gated else _PLAIN)

    def renamed_weights(self, model: ModelConfig) -> Table:
        gated = {
            f"feed_forward/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down") if model.activation.gated
        }
        projections = attention("attention", "q_proj", "k_proj", "v_proj", "o_proj")
        return in_layers("vision", "encoder.layer", {**projections, **gated})

    def write(self, fields: Flat, pad: int | None) -> HfConfig:
        hf_config = super().write(fields, pad) | {"use_mask_token": False}
        return hf_config | ({} if fields["layer_scale"] is not None else {"layerscale_value": 1.0})
