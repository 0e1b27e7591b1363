"""Llama, Mistral, Qwen2 and Mixtral. Their rotary layout is ours, so no weight is reordered."""

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.hf_model import HfModel, classes_of
from jaxformer.pretrained.hf.keys import ConfigKey, EqualKeys, HfConfig, Translation, sizes, unsupported
from jaxformer.pretrained.hf.names import Table, attention, in_layers
from jaxformer.pretrained.hf.rope import Rope


class LaterWindows:
    """Qwen2 may give some of its layers a window."""

    keys = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")

    def read(self, hf_config: HfConfig) -> Flat:
        layers, window = hf_config.get("num_hidden_layers", 32), hf_config.get("sliding_window", 4096)
        if not (hf_config.get("use_sliding_window") and window):
            return {}
        kinds = hf_config.get("layer_types")
        sliding = range(hf_config.get("max_window_layers", 28), layers)
        chosen = [index for index, kind in enumerate(kinds) if kind == "sliding_attention"] if kinds else sliding
        return {"layer_overrides": {str(index): {"window": window} for index in chosen} or None}

    def write(self, fields: Flat) -> HfConfig:
        window = next(filter(None, fields["windows"]), None)
        return {
            "use_sliding_window": bool(window),
            "sliding_window": window,
            "max_window_layers": fields["windows"].count(None),
            "layer_types": ["sliding_attention" if each else "full_attention" for each in fields["windows"]],
        }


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


def _keys(
    vocab_size: int, mlp_dim: int, kv_heads: int | None, positions: int, eps: float = 1e-6
) -> tuple[Translation, ...]:
    """These model types share their keys, but not their defaults."""
    activations = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}
    return (
        ConfigKey("vocab_size", "vocab_size", vocab_size),
        *sizes(4096, mlp_dim, 32, 32),
        ConfigKey("num_key_value_heads", "num_kv_heads", kv_heads),
        ConfigKey("head_dim", "head_dim", None),
        ConfigKey("hidden_act", "activation", "silu", activations),
        ConfigKey("max_position_embeddings", "max_positions", positions),
        ConfigKey("rms_norm_eps", "norm_eps", eps),
        ConfigKey("attention_dropout", "attention_dropout", 0.0),
        ConfigKey("tie_word_embeddings", "tie_embeddings", False),
    )


def _weights(feed_forward: Table) -> Table:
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
    config_keys = (*_keys(32000, 11008, None, 2048), Rope(), EqualKeys(("attention_bias", "mlp_bias"), "bias", False))
    fixed_fields = {"family": "decoder", "position": "rotary", "norm": "rmsnorm"}
    fixed_keys = {"rope_interleaved": False, "partial_rotary_factor": 1, "attention_bias": False, "use_mrope": False}
    ignored_keys = ("is_llama_config", "pretraining_tp", "max_sequence_length", "classifier_dropout")
    weights = _weights({"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"})
    head_weights = {
        "vocabulary": {"readout": "lm_head"},
        "sequence": {"classifier": "score"},
        "token": {"classifier": "score"},
        "span": {"classifier": "qa_outputs"},
    }
    ignored_weights = ("*rotary_emb.inv_freq",)
    other_prefixes = {"span": "transformer."}


@register("hf_model", "qwen2")
class Qwen2(Llama):
    classes = classes_of("Qwen2")
    config_keys = (*_keys(151936, 22016, 32, 32768), Rope(), LaterWindows())
    fixed_fields = Llama.fixed_fields | {"qkv_bias": True}


@register("hf_model", "mistral")
class Mistral(Llama):
    classes = classes_of("Mistral")
    config_keys = (*_keys(32000, 14336, 8, 131072), Rope(), ConfigKey("sliding_window", "window", 4096))
    other_prefixes = {}


@register("hf_model", "mixtral")
class Mixtral(Mistral):
    classes = classes_of("Mixtral")
    config_keys = (
        *_keys(32000, 14336, 8, 131072, eps=1e-5),
        Rope(1e6),
        ConfigKey("sliding_window", "window", None),
        ConfigKey("num_local_experts", "num_experts", 8),
        Routing(),
    )
    fixed_fields = Llama.fixed_fields | {"capacity_factor": None, "router_z_loss": 0.0}
    fixed_keys = Llama.fixed_keys | {"router_jitter_noise": 0}
    weights = _weights(
        {
            "router": "block_sparse_moe.gate",
            "experts/gate": "block_sparse_moe.experts.{e}.w1",
            "experts/down": "block_sparse_moe.experts.{e}.w2",
            "experts/up": "block_sparse_moe.experts.{e}.w3",
        }
    )
