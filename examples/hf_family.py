"""Arcee, a Hugging Face model type: does its squared ReLU beat Llama's gated feed-forward?

With --config.imports=examples/hf_family.py, Arcee's models load, fine-tune and export like any other.
"""

from jaxformer import Experiment, load_config, register
from jaxformer.pretrained.hf import ConfigKey, HfModel, Rope, in_layers

BLOCK = {
    "attention_norm": "input_layernorm",
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/out": "self_attn.o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward/up": "mlp.up_proj",
    "feed_forward/down": "mlp.down_proj",
}


@register("hf_model", "arcee")
class Arcee(HfModel):
    classes = {"ArceeForCausalLM": "vocabulary", "ArceeModel": "embedding"}
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 32000),
        ConfigKey("hidden_size", "width", 2560),
        ConfigKey("intermediate_size", "mlp_dim", 18432),
        ConfigKey("num_hidden_layers", "num_layers", 32),
        ConfigKey("num_attention_heads", "num_heads", 32),
        ConfigKey("num_key_value_heads", "num_kv_heads", None),
        ConfigKey("head_dim", "head_dim", None),
        ConfigKey("hidden_act", "activation", "relu2", {"relu2": "squared_relu"}),
        ConfigKey("max_position_embeddings", "max_positions", 4096),
        ConfigKey("rms_norm_eps", "norm_eps", 1e-5),
        ConfigKey("attention_dropout", "attention_dropout", 0.0),
        ConfigKey("tie_word_embeddings", "tie_embeddings", False),
        Rope(base=10_000.0),
    )
    fixed_fields = {"family": "decoder", "position": "rotary", "norm": "rmsnorm"}
    fixed_keys = {"attention_bias": False, "mlp_bias": False}
    ignored_keys = ("pretraining_tp",)  # transformers no longer reads it.
    weights = {"embedding": "embed_tokens.weight", "decoder/final_norm": "norm"} | in_layers("decoder", "layers", BLOCK)


def get_experiment(steps: int = 150) -> Experiment:
    config = load_config(f"lm_tiny:steps={steps}", {"imports": [__file__], "model.activation": "swiglu"})
    arms = {"llama": {}, "arcee": {"model.activation": "squared_relu"}}  # `export` writes each as that type.
    return Experiment(config, arms)
