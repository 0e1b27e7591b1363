"""Llama, Mistral, Qwen2, Qwen3 and Mixtral. Their rotary layout is ours, so no weight is reordered."""

from typing import ClassVar

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.hf_model import HfModel, classes_of
from jaxformer.pretrained.hf.keys import ConfigKey, EqualKeys, HfConfig, Translation, sizes, unsupported
from jaxformer.pretrained.hf.layer_types import FULL, SLIDING, LayerTypes, window_of
from jaxformer.pretrained.hf.names import Table, attention, in_layers
from jaxformer.pretrained.hf.rope import Rope

QK_NORMS = in_layers(
    "decoder", "layers", {"attention/query_norm": "self_attn.q_norm", "attention/key_norm": "self_attn.k_norm"}
)


class LaterWindows(LayerTypes):
    """Qwen may give its later layers a window."""

    keys = (*LayerTypes.keys, "use_sliding_window", "max_window_layers")

    def default_kind(self, hf_config: HfConfig, index: int) -> str:
        return SLIDING if index >= hf_config.get("max_window_layers", 28) else FULL

    def read(self, hf_config: HfConfig) -> Flat:
        slides = hf_config.get("use_sliding_window") and hf_config.get("sliding_window", self.window)
        return super().read(hf_config) if slides else {}

    def write(self, fields: Flat) -> HfConfig:
        written, window = super().write(fields), window_of(fields)
        full = written["layer_types"].count(FULL)
        return written | {"use_sliding_window": bool(window), "sliding_window": window, "max_window_layers": full}


class Routing:
    keys = ("num_experts_per_tok", "output_router_logits", "router_aux_loss_coef")

    def read(self, hf_config: HfConfig) -> Flat:
        chosen = hf_config.get("num_experts_per_tok", 2)
        if chosen == 1:  # They scale a lone gate to 1, which leaves the router nothing to learn from.
            raise unsupported("num_experts_per_tok", chosen)
        # Their loss is off unless the logits are asked for, and is larger than ours by the number of choices.
        weight = hf_config.get("router_aux_loss_coef", 0.001) * chosen * hf_config.get("output_router_logits", False)
        return {"experts_per_token": chosen, "balance_loss": float(weight)}

    def write(self, fields: Flat) -> HfConfig:
        chosen = max(fields["experts_per_token"], 2)
        return {"num_experts_per_tok": chosen, "router_aux_loss_coef": fields["balance_loss"] / chosen}


def llama_keys(
    vocab_size: int,
    mlp_dim: int,
    kv_heads: int | None,
    positions: int,
    eps: float = 1e-6,
    *,
    width: int = 4096,
    num_layers: int = 32,
    num_heads: int = 32,
    head_dim: int | None = None,
    tied: bool = False,
) -> tuple[Translation, ...]:
    """Llama's descendants share its keys, but not its defaults."""
    activations = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}
    return (
        ConfigKey("vocab_size", "vocab_size", vocab_size),
        *sizes(width, mlp_dim, num_layers, num_heads),
        ConfigKey("num_key_value_heads", "num_kv_heads", kv_heads),
        ConfigKey("head_dim", "head_dim", head_dim),
        ConfigKey("hidden_act", "activation", "silu", activations),
        ConfigKey("max_position_embeddings", "max_positions", positions),
        ConfigKey("rms_norm_eps", "norm_eps", eps),
        ConfigKey("attention_dropout", "attention_dropout", 0.0),
        ConfigKey("tie_word_embeddings", "tie_embeddings", tied),
    )


def llama_weights(feed_forward: Table) -> Table:
    block = {
        "attention_norm": "input_layernorm",
        **attention("self_attn", "q_proj", "k_proj", "v_proj", "o_proj"),
        "feed_forward_norm": "post_attention_layernorm",
        **{f"feed_forward/{path}": name for path, name in feed_forward.items()},
    }
    return {"embedding": "embed_tokens.weight", **in_layers("decoder", "layers", block), "decoder/final_norm": "norm"}


@register("hf_model", "llama")
class Llama(HfModel):
    classes = classes_of("Llama") | {"LLaMAForCausalLM": "vocabulary"}
    config_keys = (
        *llama_keys(32000, 11008, None, 2048),
        Rope(),
        EqualKeys(("attention_bias", "mlp_bias"), "bias", False),
    )
    fixed_fields = {"family": "decoder", "position": "rotary", "norm": "rmsnorm"}
    fixed_keys = {"rope_interleaved": False, "partial_rotary_factor": 1, "attention_bias": False, "use_mrope": False}
    ignored_keys: ClassVar[tuple[str, ...]] = ("is_llama_config", "max_sequence_length")
    weights = llama_weights({"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"})
    head_weights = {
        "vocabulary": {"readout": "lm_head"},
        "sequence": {"classifier": "score"},
        "token": {"classifier": "score"},
        "span": {"classifier": "qa_outputs"},
    }
    ignored_weights: ClassVar[tuple[str, ...]] = ("*rotary_emb.inv_freq",)
    other_prefixes = {"span": "transformer."}


@register("hf_model", "qwen2")
class Qwen2(Llama):
    classes = classes_of("Qwen2")
    config_keys = (*llama_keys(151936, 22016, 32, 32768), Rope(), LaterWindows(32, 4096))
    fixed_fields = Llama.fixed_fields | {"qkv_bias": True}


@register("hf_model", "qwen3")
class Qwen3(Llama):
    classes = classes_of("Qwen3")
    config_keys = (*llama_keys(151936, 22016, 32, 32768, head_dim=128), Rope(), LaterWindows(32, 4096))
    fixed_fields = Llama.fixed_fields | {"qk_norm": True}
    weights = {**Llama.weights, **QK_NORMS}


@register("hf_model", "mistral")
class Mistral(Llama):
    classes = classes_of("Mistral")
    config_keys = (*llama_keys(32000, 14336, 8, 131072), Rope(), ConfigKey("sliding_window", "window", 4096))
    other_prefixes = {}


@register("hf_model", "mixtral")
class Mixtral(Mistral):
    classes = classes_of("Mixtral")
    config_keys = (
        *llama_keys(32000, 14336, 8, 131072, eps=1e-5),
        Rope(1e6),
        ConfigKey("sliding_window", "window", None),
        ConfigKey("num_local_experts", "num_experts", 8),
        Routing(),
    )
    fixed_fields = Llama.fixed_fields | {"capacity_factor": None, "router_z_loss": 0.0}
    fixed_keys = Llama.fixed_keys | {"router_jitter_noise": 0}
    weights = llama_weights(
        {
            "router": "block_sparse_moe.gate",
            "experts/gate": "block_sparse_moe.experts.{e}.w1",
            "experts/down": "block_sparse_moe.experts.{e}.w2",
            "experts/up": "block_sparse_moe.experts.{e}.w3",
        }
    )
