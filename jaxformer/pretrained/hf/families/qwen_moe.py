"""Qwen3-MoE, and the keys and names of experts that it shares with Qwen3-Next."""

from dataclasses import dataclass

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.families.llama import QK_NORMS, Qwen3, llama_keys, llama_weights
from jaxformer.pretrained.hf.hf_model import classes_of
from jaxformer.pretrained.hf.keys import HfConfig, unsupported
from jaxformer.pretrained.hf.layer_types import layer_count
from jaxformer.pretrained.hf.rope import Rope

_PROJECTIONS = ("gate", "up", "down")
# For `llama_weights`. A layer has either the dense names or the others.
FEED_FORWARD = {name: f"mlp.{name}_proj" for name in _PROJECTIONS} | {"router": "mlp.gate"}
FEED_FORWARD |= {f"experts/{name}": f"mlp.experts.{{e}}.{name}_proj" for name in _PROJECTIONS}


@dataclass(frozen=True)
class SparseLayers:
    """The model's fields are those of its layers with experts, and each dense layer is an override.

    List it after `llama_keys`, whose mlp_dim it replaces. Its attributes are transformers' defaults.
    """

    num_layers: int
    dense_dim: int
    expert_dim: int
    experts: int
    chosen: int
    normalized: bool
    keys = (
        *("num_experts", "num_local_experts", "num_experts_per_tok", "norm_topk_prob", "moe_intermediate_size"),
        *("decoder_sparse_step", "mlp_only_layers", "output_router_logits", "router_aux_loss_coef"),
    )

    def read(self, hf_config: HfConfig) -> Flat:
        get = hf_config.get
        experts = get("num_local_experts", get("num_experts", self.experts))  # transformers 5 writes the first.
        chosen = get("num_experts_per_tok", self.chosen)
        normalized, step = get("norm_topk_prob", self.normalized), get("decoder_sparse_step", 1)
        if experts == 1 or experts != get("num_experts", experts):
            raise unsupported("num_experts", get("num_experts", experts))
        if experts and chosen == 1 and normalized:  # A lone gate of 1 leaves the router nothing to learn from.
            raise unsupported("norm_topk_prob=True with num_experts_per_tok", chosen)
        if step < 1:
            raise unsupported("decoder_sparse_step", step)
        dense = {"num_experts": 1, "mlp_dim": get("intermediate_size", self.dense_dim)}
        if not experts:
            return dense
        layers, listed = range(layer_count(hf_config, self.num_layers)), get("mlp_only_layers") or ()
        overrides = {str(index): dense for index in layers if index in listed or (index + 1) % step}
        # Their loss is off unless the logits are asked for, and is larger than ours by the number of choices.
        balance = get("router_aux_loss_coef", 0.001) * chosen * get("output_router_logits", False)
        return {
            "num_experts": experts,
            "experts_per_token": chosen,
            "normalize_gates": normalized,
            "mlp_dim": get("moe_intermediate_size", self.expert_dim),
            "balance_loss": float(balance),
            "router_z_loss": 0.0,
            "capacity_factor": None,
            "layer_overrides": overrides or None,
        }

    def write(self, fields: Flat) -> HfConfig:
        layers = fields["layers"]
        dense = [index for index, layer in enumerate(layers) if layer["num_experts"] == 1]
        sparse = next((layer for layer in layers if layer["num_experts"] > 1), layers[0] | {"num_experts": 0})
        return {
            "num_experts": sparse["num_experts"],
            "num_experts_per_tok": sparse["experts_per_token"],
            "norm_topk_prob": sparse["normalize_gates"],
            "moe_intermediate_size": sparse["mlp_dim"],
            "intermediate_size": layers[dense[0] if dense else 0]["mlp_dim"],
            "decoder_sparse_step": 1,
            "mlp_only_layers": dense,
            "router_aux_loss_coef": fields["balance_loss"] / sparse["experts_per_token"],
        }


class OneWindow:
    """Unlike in Qwen3, all layers have the window or none has."""

    keys = ("use_sliding_window", "sliding_window")

    def read(self, hf_config: HfConfig) -> Flat:
        return {"window": hf_config.get("sliding_window", 4096) if hf_config.get("use_sliding_window") else None}

    def write(self, fields: Flat) -> HfConfig:
        return {"use_sliding_window": bool(fields["window"]), "sliding_window": fields["window"]}


@register("hf_model", "qwen3_moe")
class Qwen3Moe(Qwen3):
    classes = classes_of("Qwen3Moe")
    config_keys = (
        *llama_keys(151936, 6144, 4, 32768, width=2048, num_layers=24),
        Rope(),
        OneWindow(),
        SparseLayers(24, 6144, 768, 128, 8, normalized=False),
    )
    fixed_keys = Qwen3.fixed_keys | {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}
    ignored_keys = (*Qwen3.ignored_keys, "max_window_layers")
    weights = {**llama_weights(FEED_FORWARD), **QK_NORMS}
    stacked_experts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
