"""Qwen3-Next: Gated DeltaNet in most layers and gated attention in the others, with experts."""

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.layers.attention_kinds.recurrent import Recurrent
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.families.llama import llama_keys
from jaxformer.pretrained.hf.families.mamba2 import WithConvolutions, fused_in_mixer, recurrence
from jaxformer.pretrained.hf.families.qwen_moe import Qwen3Moe, SparseLayers
from jaxformer.pretrained.hf.hf_model import classes_of
from jaxformer.pretrained.hf.keys import ConfigKey, HfConfig, unsupported
from jaxformer.pretrained.hf.layer_types import FULL, LayerTypes
from jaxformer.pretrained.hf.names import Table, in_layers
from jaxformer.pretrained.hf.rope import Rope

LINEAR = "linear_attention"


class Mixers(LayerTypes):
    keys = ("layer_types", "full_attention_interval")

    def meanings(self, hf_config: HfConfig) -> dict[str, Flat]:
        return {LINEAR: {"attention": "gated_deltanet"}, FULL: {}}

    def default_kind(self, hf_config: HfConfig, index: int) -> str:
        if (interval := hf_config.get("full_attention_interval", 4)) < 1:
            raise unsupported("full_attention_interval", interval)
        return LINEAR if (index + 1) % interval else FULL

    def kind_of(self, layer: Flat) -> str:
        return LINEAR if layer["attention"] == "gated_deltanet" else FULL


@register("hf_model", "qwen3_next")
class Qwen3Next(WithConvolutions, Qwen3Moe):
    classes = classes_of("Qwen3Next")
    config_keys = (
        *llama_keys(151936, 5632, 2, 32768, width=2048, num_layers=48, num_heads=16, head_dim=256),
        ConfigKey("hidden_act", "activation", "silu", {"silu": "swiglu"}),  # Their convolutions take it too.
        Rope(fraction=0.25),
        Mixers(48),
        ConfigKey("linear_num_key_heads", "gated_deltanet.key_heads", 16),
        ConfigKey("linear_num_value_heads", "gated_deltanet.value_heads", 32),
        ConfigKey("linear_key_head_dim", "gated_deltanet.key_dim", 128),
        ConfigKey("linear_value_head_dim", "gated_deltanet.value_dim", 128),
        ConfigKey("linear_conv_kernel_dim", "gated_deltanet.conv_size", 4),
        SparseLayers(48, 5632, 512, 512, 10, normalized=True),
        ConfigKey("shared_expert_intermediate_size", "shared_expert_dim", 512),
    )
    fixed_fields = Qwen3Moe.fixed_fields | {"norm": "zero_centered_rmsnorm", "attention_gate": True}
    fixed_fields |= {"shared_experts": 1, "shared_expert_gate": True}
    fixed_keys = Qwen3Moe.fixed_keys | {"use_sliding_window": False, "sliding_window": None}
    ignored_weights = (*Qwen3Moe.ignored_weights, "mtp.*")  # For multi-token prediction. transformers skips them too.

    def write(self, fields: Flat, pad: int | None) -> HfConfig:
        # A key may be for one kind of layer, whichever kind model.attention names. Attention's heads come last.
        for layer in sorted(fields["layers"], key=lambda layer: layer["attention"] != "gated_deltanet"):
            fields = fields | layer
        sparse = next((layer for layer in fields["layers"] if layer["num_experts"] > 1), fields)
        return super().write(fields | {"shared_expert_dim": sparse["shared_expert_dim"] or sparse["mlp_dim"]}, pad)

    def layer_weights(self, layer: ModelConfig) -> Table:
        block = {f"feed_forward/shared/{name}": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}
        block["feed_forward/shared_gate"] = "mlp.shared_expert_gate"
        if not isinstance(layer.attention, Recurrent):
            gated = fused_in_mixer("self_attn.q_proj", {"query": 1, "gate": 1}, layer.num_heads)
            return in_layers("decoder", "layers", {**block, **gated})
        heads, key_dim, value_dim, groups = layer.attention.sizes(layer)
        sizes = {"query": groups * key_dim, "key": groups * key_dim, "value": heads * value_dim}
        mixer = {
            **fused_in_mixer("linear_attn.in_proj_qkvz", sizes | {"gate": heads * value_dim}, groups),
            **fused_in_mixer("linear_attn.in_proj_ba", {"beta": 1, "step": 1}, groups),
            **recurrence("linear_attn", sizes),
        }
        return in_layers("decoder", "layers", {**block, **mixer})
