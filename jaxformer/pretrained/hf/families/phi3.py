"""Phi-3, with Phi-3.5 and Phi-4, which have the same model type."""

from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.families.llama import Llama, llama_keys, llama_weights
from jaxformer.pretrained.hf.hf_model import classes_of
from jaxformer.pretrained.hf.keys import ConfigKey, HfConfig, unsupported
from jaxformer.pretrained.hf.names import QKV, Table, fused, in_layers
from jaxformer.pretrained.hf.rope import Rope

_PLAIN = Rope(fraction=1.0)
_ORIGINAL, _LONGEST = "original_max_position_embeddings", "max_position_embeddings"


class PlainOrLongRope:
    """Under LongRoPE the model's context is the original one, in which transformers uses the short factors."""

    keys = (*_PLAIN.keys, _ORIGINAL)

    def read(self, hf_config: HfConfig) -> Flat:
        rope = dict(hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {})
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        if kind == "default":
            return _PLAIN.read(hf_config)
        if kind not in ("longrope", "su", "yarn"):  # Early Phi-3 files have the other two names for it.
            raise unsupported("rope_type", kind, "default", "longrope")
        original, longest = hf_config.get(_ORIGINAL, 4096), hf_config.get(_LONGEST, 4096)
        short, long, factor = (rope.pop(key, None) for key in ("short_factor", "long_factor", "factor"))
        rope.pop(_ORIGINAL, None)  # transformers lets the outer key replace it.
        plain = _PLAIN.read(hf_config | {"rope_scaling": None, "rope_parameters": rope})
        width, heads = hf_config.get("hidden_size", 3072), hf_config.get("num_attention_heads", 32)
        head = hf_config.get("head_dim") or width // heads
        if 2 * len(short or ()) != (rotated := int(head * plain["rotary.fraction"])):
            raise UserError(f"config.json rotates {rotated} features, so its short_factor needs half as many numbers.")
        return {
            "position": "longrope",
            "max_positions": longest if short == long else min(original, longest),
            "longrope.base": plain["rotary.base"],
            "longrope.short_factors": short,
            "longrope.long_factors": long,
            "longrope.original_length": original,
            "longrope.factor": max(factor or longest / original, 1.0),
            "longrope.extended": short == long,
        }

    def write(self, fields: Flat) -> HfConfig:
        if fields["position"] != "longrope":
            return _PLAIN.write(fields)
        original, factor, long = (fields[f"longrope.{name}"] for name in ("original_length", "factor", "long_factors"))
        extended, longest = fields["longrope.extended"], fields["max_positions"]
        if longest == original and not extended:
            longest = round(original * factor)
        # With the long factors in both places, transformers too uses them for every row.
        short = long if extended else fields["longrope.short_factors"]
        rope = {"type": "longrope", "long_factor": long, "short_factor": short}
        return {
            "rope_theta": fields["longrope.base"],
            "partial_rotary_factor": 2 * len(long) / fields["head_dim"],
            "rope_scaling": rope | ({} if longest == original * factor else {"factor": factor}),
            _ORIGINAL: original,
            _LONGEST: longest,
        }


@register("hf_model", "phi3")
class Phi3(Llama):
    classes = classes_of("Phi3", without=("span",))
    config_keys = (
        *llama_keys(32064, 8192, None, 4096, eps=1e-5, width=3072),
        ConfigKey("sliding_window", "window", None),
        ConfigKey("resid_pdrop", "dropout", 0.0),
        PlainOrLongRope(),
    )
    fixed_keys = {"attention_bias": False, "mlp_bias": False, "lm_head_bias": False}
    fixed_keys |= {"full_attn_mod": 1, "interpolate_factor": 1}
    # auto_map names the code from before transformers had the type, which transformers no longer runs either.
    ignored_keys = (*Llama.ignored_keys, "embd_pdrop", "auto_map")
    weights = llama_weights({"down": "mlp.down_proj"})

    def layer_weights(self, layer: ModelConfig) -> Table:
        attention = fused("self_attn.qkv_proj", QKV, (layer.num_heads, layer.kv_heads, layer.kv_heads))
        feed_forward = fused("mlp.gate_up_proj", ("feed_forward/gate", "feed_forward/up"))
        return in_layers("decoder", "layers", {**attention, **feed_forward})
