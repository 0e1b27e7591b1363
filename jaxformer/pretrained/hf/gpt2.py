"""GPT-2."""

from jaxformer.pretrained.hf.architecture import UNGATED, Architecture, Part, Setting, classes_of, in_layers

GPT2 = Architecture(
    "gpt2",
    "transformer",
    classes_of("GPT2", "LMHeadModel"),
    fixed={"family": "decoder", "position": "learned", "norm": "layernorm", "bias": True},
    settings=(
        Setting("vocab_size", "vocab_size", 50257),
        Setting("n_positions", "max_positions", 1024),
        Setting("n_embd", "width", 768),
        Setting("n_layer", "num_layers", 12),
        Setting("n_head", "num_heads", 12),
        Setting("n_inner", "mlp_dim", None),
        Setting("activation_function", "activation", "gelu_new", UNGATED),
        Setting("scale_attn_weights", "attention_scale", True, {True: None, False: 1.0}),
        Setting("layer_norm_epsilon", "norm_eps", 1e-5),
        Setting("embd_pdrop", "dropout", 0.1),  # Of two keys for one field, both are written and the last is read.
        Setting("resid_pdrop", "dropout", 0.1),
        Setting("attn_pdrop", "attention_dropout", 0.1),
        Setting("tie_word_embeddings", "tie_embeddings", True),
    ),
    body={
        "embedding": "wte.weight",
        "decoder/position/table": "wpe.weight",
        **in_layers(
            "decoder",
            "h",
            {
                "attention_norm": "ln_1",
                "attention/query": Part("attn.c_attn", 0, 3),
                "attention/key": Part("attn.c_attn", 1, 3),
                "attention/value": Part("attn.c_attn", 2, 3),
                "attention/out": "attn.c_proj",
                "feed_forward_norm": "ln_2",
                "feed_forward/up": "mlp.c_fc",
                "feed_forward/down": "mlp.c_proj",
            },
        ),
        "decoder/final_norm": "ln_f",
    },
    heads={
        "vocabulary": {"readout": "lm_head"},
        "sequence": {"classifier": "score"},
        "token": {"classifier": "classifier"},
        "span": {"classifier": "qa_outputs"},
    },
    usual={"scale_attn_by_inverse_layer_idx": False, "n_special": 0},
    inert=(
        *("n_ctx", "reorder_and_upcast_attn", "predict_special_tokens", "summary_type", "summary_use_proj"),
        *("summary_activation", "summary_proj_to_labels", "summary_first_dropout", "classifier_dropout"),
    ),
    unused=("h.*.attn.bias", "h.*.attn.masked_bias"),
    inputs_first=True,
)
ARCHITECTURES = (GPT2,)
