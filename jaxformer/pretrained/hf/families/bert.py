"""BERT, RoBERTa, XLM-R and DistilBERT."""

from typing import ClassVar

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.hf_model import HfModel, classes_of
from jaxformer.pretrained.hf.keys import UNGATED, ConfigKey, HfConfig, sizes
from jaxformer.pretrained.hf.names import attention, in_layers, mlp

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
_BLOCK = {
    **attention("attention", "self.query", "self.key", "self.value", "output.dense"),
    "attention_norm": "attention.output.LayerNorm",
    **mlp("output.LayerNorm", "intermediate.dense", "output.dense"),
}
_DISTILLED_BLOCK = {
    **attention("attention", "q_lin", "k_lin", "v_lin", "out_lin"),
    "attention_norm": "sa_layer_norm",
    **mlp("output_layer_norm", "ffn.lin1", "ffn.lin2"),
}
_BODY = {
    **_EMBEDDINGS,
    "token_types": "embeddings.token_type_embeddings.weight",
    **in_layers("encoder", "encoder.layer", _BLOCK),
}


@register("hf_model", "bert")
class Bert(HfModel):
    classes = classes_of("Bert", "ForMaskedLM") | {"BertForPreTraining": "vocabulary"}
    prefix = "bert"
    fixed_fields = _FIXED
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 30522),
        *sizes(768, 3072, 12, 12),
        ConfigKey("hidden_act", "activation", "gelu", UNGATED),
        ConfigKey("max_position_embeddings", "max_positions", 512),
        ConfigKey("type_vocab_size", "token_types", 2),
        ConfigKey("layer_norm_eps", "norm_eps", 1e-12),
        ConfigKey("hidden_dropout_prob", "dropout", 0.1),
        ConfigKey("attention_probs_dropout_prob", "attention_dropout", 0.1),
        ConfigKey("tie_word_embeddings", "tie_embeddings", True),
    )
    weights = _BODY | {"pooler": "pooler.dense"}
    head_weights = {
        "vocabulary": {
            "readout_transform": "cls.predictions.transform.dense",
            "readout_norm": "cls.predictions.transform.LayerNorm",
            "readout": "cls.predictions.decoder",
            "readout_bias": "cls.predictions.bias",
        },
        "sequence": {"classifier": "classifier"},
        "token": {"classifier": "classifier"},
        "span": {"classifier": "qa_outputs"},
    }
    fixed_keys = {"position_embedding_type": "absolute", "directionality": "bidi"}
    ignored_keys = (
        *("pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"),
        *("pooler_size_per_head", "pooler_type"),
    )
    ignored_weights: ClassVar[tuple[str, ...]] = (
        "embeddings.position_ids",
        "embeddings.token_type_ids",
        "cls.seq_relationship.*",
    )
    copies = {"cls.predictions.decoder.bias": "cls.predictions.bias"}
    readout = "cls.predictions.decoder.weight"


@register("hf_model", "roberta")
class Roberta(Bert):
    """RoBERTa's table of positions starts after the row that has the padding token's id."""

    classes = classes_of("Roberta", "ForMaskedLM")
    prefix = "roberta"
    weights = _BODY
    head_weights = {
        **Bert.head_weights,
        "vocabulary": {
            "readout_transform": "lm_head.dense",
            "readout_norm": "lm_head.layer_norm",
            "readout": "lm_head.decoder",
            "readout_bias": "lm_head.bias",
        },
        "sequence": {"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
    }
    ignored_weights = (*Bert.ignored_weights, "pooler.dense.*")
    copies = {"lm_head.decoder.bias": "lm_head.bias"}
    readout = "lm_head.decoder.weight"
    head_activation = "gelu_exact"

    def skipped_positions(self, hf_config: HfConfig) -> int:
        return (hf_config.get("pad_token_id", 1) or 0) + 1

    def read(self, hf_config: HfConfig) -> Flat:
        fields = super().read(hf_config)
        return fields | {"max_positions": fields["max_positions"] - self.skipped_positions(hf_config)}

    def write(self, fields: Flat, pad: int | None) -> HfConfig:
        hf_config = super().write(fields, pad)
        hf_config["max_position_embeddings"] += self.skipped_positions(hf_config)
        return hf_config


@register("hf_model", "xlm-roberta")
class XlmRoberta(Roberta):
    classes = classes_of("XLMRoberta", "ForMaskedLM")


@register("hf_model", "distilbert")
class DistilBert(HfModel):
    classes = classes_of("DistilBert", "ForMaskedLM")
    prefix = "distilbert"
    fixed_fields = _FIXED | {"pooler": "relu", "norm_eps": 1e-12}
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 30522),
        ConfigKey("dim", "width", 768),
        ConfigKey("n_layers", "num_layers", 6),
        ConfigKey("n_heads", "num_heads", 12),
        ConfigKey("hidden_dim", "mlp_dim", 3072),
        ConfigKey("activation", "activation", "gelu", UNGATED),
        ConfigKey("max_position_embeddings", "max_positions", 512),
        ConfigKey("dropout", "dropout", 0.1),
        ConfigKey("attention_dropout", "attention_dropout", 0.1),
        ConfigKey("tie_word_embeddings", "tie_embeddings", True),
    )
    weights = {**_EMBEDDINGS, **in_layers("encoder", "transformer.layer", _DISTILLED_BLOCK)}
    head_weights = {
        **Bert.head_weights,
        "vocabulary": {
            "readout_transform": "vocab_transform",
            "readout_norm": "vocab_layer_norm",
            "readout_bias": "vocab_projector.bias",
            "readout": "vocab_projector",
        },
        "sequence": {"pooler": "pre_classifier", "classifier": "classifier"},
    }
    # Sinusoids, where they are asked for, are stored in the table of positions.
    ignored_keys = ("qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds", "tie_weights_")
    ignored_weights = ("embeddings.position_ids",)
    readout = "vocab_projector.weight"
