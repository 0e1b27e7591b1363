"""Qwen3, a Hugging Face model type: do its normalised queries and keys beat Llama's plain ones?

With --config.imports=examples/hf_family.py, Qwen3's dense models load, fine-tune and export like any other.
"""

from jaxformer import Experiment, load_config, register
from jaxformer.pretrained.hf import ConfigKey, HfModel, Rope, in_layers

BLOCK = {
    "attention_norm": "input_layernorm",
    "attention/query": "self_attn.q_proj",
    "attention/query_norm": "self_attn.q_norm",
    "attention/key": "self_attn.k_proj",
    "attention/key_norm": "self_attn.k_norm",
    "attention/value": "self_attn.v_proj",
    "attention/out": "self_attn.o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward/gate": "mlp.gate_proj",
    "feed_forward/up": "mlp.up_proj",
    "feed_forward/down": "mlp.down_proj",
}


@register("hf_model", "qwen3")
class Qwen3(HfModel):
    classes = {"Qwen3ForCausalLM": "vocabulary", "Qwen3Model": "embedding"}
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 151936),
        ConfigKey("hidden_size", "width", 4096),
        ConfigKey("intermediate_size", "mlp_dim", 22016),
        ConfigKey("num_hidden_layers", "num_layers", 32),
        ConfigKey("num_attention_heads", "num_heads", 32),
        ConfigKey("num_key_value_heads", "num_kv_heads", 32),
        ConfigKey("head_dim", "head_dim", 128),
        ConfigKey("hidden_act", "activation", "silu", {"silu": "swiglu"}),
        ConfigKey("max_position_embeddings", "max_positions", 32768),
        ConfigKey("rms_norm_eps", "norm_eps", 1e-6),
        ConfigKey("attention_dropout", "attention_dropout", 0.0),
        ConfigKey("tie_word_embeddings", "tie_embeddings", False),
        Rope(base=10_000.0),
    )
    fixed_fields = {"family": "decoder", "position": "rotary", "norm": "rmsnorm", "qk_norm": True}
    fixed_keys = {"attention_bias": False, "use_sliding_window": False}
    ignored_keys = ("sliding_window", "max_window_layers", "layer_types")  # They need use_sliding_window.
    weights = {"embedding": "embed_tokens.weight", "decoder/final_norm": "norm"} | in_layers("decoder", "layers", BLOCK)


def get_experiment(steps: int = 150) -> Experiment:
    config = load_config(f"lm_tiny:steps={steps}", {"imports": [__file__], "model.activation": "swiglu"})
    return Experiment(config, {"llama": {}, "qwen3": {"model.qk_norm": True}})  # `export` writes each as that type.
