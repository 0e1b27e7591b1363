"""BERT, RoBERTa, XLM-R and DistilBERT."""

import dataclasses

from jaxformer.pretrained.hf.architecture import UNGATED, Architecture, Setting, classes_of, in_layers

_FIXED = {
    "family": "encoder",
    "position": "learned",
    "norm": "layernorm",
    "norm_placement": "post",
    "embedding_norm": True,
    "bias": True,
    "readout_transform": True,
    "pooler": "tanh",
}
_EMBEDDINGS = {
    "embedding": "embeddings.word_embeddings.weight",
    "encoder/position/table": "embeddings.position_embeddings.weight",
    "encoder/embedding_norm": "embeddings.LayerNorm",
}
_BODY = {
    **_EMBEDDINGS,
    "token_types": "embeddings.token_type_embeddings.weight",
    **in_layers(
        "encoder",
        "encoder.layer",
        {
            "attention/query": "attention.self.query",
            "attention/key": "attention.self.key",
            "attention/value": "attention.self.value",
            "attention/out": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "feed_forward/up": "intermediate.dense",
            "feed_forward/down": "output.dense",
            "feed_forward_norm": "output.LayerNorm",
        },
    ),
}

BERT = Architecture(
    "bert",
    "bert",
    classes_of("Bert", "ForMaskedLM") | {"BertForPreTraining": "vocabulary"},
    _FIXED,
    settings=(
        Setting("vocab_size", "vocab_size", 30522),
        Setting("hidden_size", "width", 768),
        Setting("num_hidden_layers", "num_layers", 12),
        Setting("num_attention_heads", "num_heads", 12),
        Setting("intermediate_size", "mlp_dim", 3072),
        Setting("hidden_act", "activation", "gelu", UNGATED),
        Setting("max_position_embeddings", "max_positions", 512),
        Setting("type_vocab_size", "token_types", 2),
        Setting("layer_norm_eps", "norm_eps", 1e-12),
        Setting("hidden_dropout_prob", "dropout", 0.1),
        Setting("attention_probs_dropout_prob", "attention_dropout", 0.1),
        Setting("tie_word_embeddings", "tie_embeddings", True),
    ),
    body=_BODY | {"pooler": "pooler.dense"},
    heads={
        "vocabulary": {
            "readout_transform": "cls.predictions.transform.dense",
            "readout_norm": "cls.predictions.transform.LayerNorm",
            "readout": "cls.predictions.decoder",
            "readout_bias": "cls.predictions.bias",
        },
        "sequence": {"classifier": "classifier"},
        "token": {"classifier": "classifier"},
        "span": {"classifier": "qa_outputs"},
    },
    usual={"position_embedding_type": "absolute", "directionality": "bidi"},
    inert=(
        *("classifier_dropout", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"),
        *("pooler_size_per_head", "pooler_type"),
    ),
    unused=("embeddings.position_ids", "embeddings.token_type_ids", "cls.seq_relationship.*"),
    copies={"cls.predictions.decoder.bias": "cls.predictions.bias"},
    readout="cls.predictions.decoder.weight",
)
ROBERTA = dataclasses.replace(
    BERT,
    model_type="roberta",
    prefix="roberta",
    classes=classes_of("Roberta", "ForMaskedLM"),
    body=_BODY,
    heads={
        **BERT.heads,
        "vocabulary": {
            "readout_transform": "lm_head.dense",
            "readout_norm": "lm_head.layer_norm",
            "readout": "lm_head.decoder",
            "readout_bias": "lm_head.bias",
        },
        "sequence": {"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
    },
    unused=(*BERT.unused, "pooler.dense.*"),
    copies={"lm_head.decoder.bias": "lm_head.bias"},
    readout="lm_head.decoder.weight",
    positions_after_pad=True,
    head_activation="gelu_exact",
)
XLM_ROBERTA = dataclasses.replace(ROBERTA, model_type="xlm-roberta", classes=classes_of("XLMRoberta", "ForMaskedLM"))
DISTILBERT = Architecture(
    "distilbert",
    "distilbert",
    classes_of("DistilBert", "ForMaskedLM"),
    _FIXED | {"pooler": "relu", "norm_eps": 1e-12},
    settings=(
        Setting("vocab_size", "vocab_size", 30522),
        Setting("dim", "width", 768),
        Setting("n_layers", "num_layers", 6),
        Setting("n_heads", "num_heads", 12),
        Setting("hidden_dim", "mlp_dim", 3072),
        Setting("activation", "activation", "gelu", UNGATED),
        Setting("max_position_embeddings", "max_positions", 512),
        Setting("dropout", "dropout", 0.1),
        Setting("attention_dropout", "attention_dropout", 0.1),
        Setting("tie_word_embeddings", "tie_embeddings", True),
    ),
    body={
        **_EMBEDDINGS,
        **in_layers(
            "encoder",
            "transformer.layer",
            {
                "attention/query": "attention.q_lin",
                "attention/key": "attention.k_lin",
                "attention/value": "attention.v_lin",
                "attention/out": "attention.out_lin",
                "attention_norm": "sa_layer_norm",
                "feed_forward/up": "ffn.lin1",
                "feed_forward/down": "ffn.lin2",
                "feed_forward_norm": "output_layer_norm",
            },
        ),
    },
    heads={
        **BERT.heads,
        "vocabulary": {
            "readout_transform": "vocab_transform",
            "readout_norm": "vocab_layer_norm",
            "readout_bias": "vocab_projector.bias",
            "readout": "vocab_projector",
        },
        "sequence": {"pooler": "pre_classifier", "classifier": "classifier"},
    },
    # Sinusoids, where they are asked for, are stored in the table of positions.
    inert=("qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds", "tie_weights_"),
    unused=("embeddings.position_ids",),
    readout="vocab_projector.weight",
)
ARCHITECTURES = BERT, ROBERTA, XLM_ROBERTA, DISTILBERT
