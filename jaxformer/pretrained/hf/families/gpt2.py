"""GPT-2."""

from jaxformer.core.registry import register
from jaxformer.pretrained.hf.hf_model import HfModel, classes_of
from jaxformer.pretrained.hf.keys import UNGATED, ConfigKey
from jaxformer.pretrained.hf.names import QKV, Table, fused, in_layers, mlp

_BLOCK: Table = {
    "attention_norm": "ln_1",
    **fused("attn.c_attn", QKV),
    "attention/out": "attn.c_proj",
    **mlp("ln_2", "mlp.c_fc", "mlp.c_proj"),
}


@register("hf_model", "gpt2")
class Gpt2(HfModel):
    classes = classes_of("GPT2", "LMHeadModel")
    prefix = "transformer"
    fixed_fields = {"family": "decoder", "position": "learned", "norm": "layernorm", "bias": True}
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 50257),
        ConfigKey("n_positions", "max_positions", 1024),
        ConfigKey("n_embd", "width", 768),
        ConfigKey("n_layer", "num_layers", 12),
        ConfigKey("n_head", "num_heads", 12),
        ConfigKey("n_inner", "mlp_dim", None),
        ConfigKey("activation_function", "activation", "gelu_new", UNGATED),
        ConfigKey("scale_attn_weights", "attention_scale", True, {True: None, False: 1.0}),
        ConfigKey("layer_norm_epsilon", "norm_eps", 1e-5),
        ConfigKey("embd_pdrop", "dropout", 0.1),  # Of two keys for one field, both are written and the last is read.
        ConfigKey("resid_pdrop", "dropout", 0.1),
        ConfigKey("attn_pdrop", "attention_dropout", 0.1),
        ConfigKey("tie_word_embeddings", "tie_embeddings", True),
    )
    weights = {
        "embedding": "wte.weight",
        "decoder/position/table": "wpe.weight",
        **in_layers("decoder", "h", _BLOCK),
        "decoder/final_norm": "ln_f",
    }
    head_weights = {
        "vocabulary": {"readout": "lm_head"},
        "sequence": {"classifier": "score"},
        "token": {"classifier": "classifier"},
        "span": {"classifier": "qa_outputs"},
    }
    fixed_keys = {"scale_attn_by_inverse_layer_idx": False, "n_special": 0}
    ignored_keys = (
        *("n_ctx", "reorder_and_upcast_attn", "predict_special_tokens", "summary_type", "summary_use_proj"),
        *("summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
    )
    ignored_weights = ("h.*.attn.bias", "h.*.attn.masked_bias")
    inputs_first = True
