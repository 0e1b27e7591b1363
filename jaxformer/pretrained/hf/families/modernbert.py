"""ModernBERT."""

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.hf_model import HfModel, classes_of
from jaxformer.pretrained.hf.keys import ConfigKey, EqualKeys, HfConfig, sizes, unsupported
from jaxformer.pretrained.hf.layer_types import FULL, SLIDING, LayerTypes, window_of
from jaxformer.pretrained.hf.names import Fused, fused, in_layers
from jaxformer.pretrained.hf.rope import Rope, RopeByLayer
from jaxformer.tokenization.tokenizer import Tokenizer

_GATES = {"gelu": "geglu_exact", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu", "silu": "swiglu"}
_BLOCK = {
    "attention_norm": "attn_norm",
    **fused("attn.Wqkv", ("attention/query", "attention/key", "attention/value")),
    "attention/out": "attn.Wo",
    "feed_forward_norm": "mlp_norm",
    **fused("mlp.Wi", ("feed_forward/gate", "feed_forward/up")),
    "feed_forward/down": "mlp.Wo",
}
_TRANSFORM: dict[str, str | Fused] = {"readout_transform": "head.dense", "readout_norm": "head.norm"}


class LocalLayers(LayerTypes):
    """local_attention counts the keys on both sides, without the query's own."""

    keys = ("layer_types", "local_attention", "global_attn_every_n_layers")

    def meanings(self, hf_config: HfConfig) -> dict[str, Flat]:
        return {FULL: {}, SLIDING: {"window": hf_config.get("local_attention", 128) // 2 + 1}}

    def default_kind(self, hf_config: HfConfig, index: int) -> str:
        if (every := hf_config.get("global_attn_every_n_layers", 3)) < 1:
            raise unsupported("global_attn_every_n_layers", every)
        return SLIDING if index % every else FULL

    def read(self, hf_config: HfConfig) -> Flat:
        """The first layer reads the embeddings' norm, and has none before its attention."""
        changes = super().read(hf_config)["layer_overrides"] or {}
        return {"layer_overrides": changes | {"0": changes.get("0", {}) | {"attention_norm": False}}}

    def write(self, fields: Flat) -> HfConfig:
        written = super().write(fields)
        every = [*written["layer_types"], FULL].index(FULL, 1)  # transformers 4 reads only this.
        return written | {"local_attention": 2 * ((window_of(fields) or 65) - 1), "global_attn_every_n_layers": every}


_LAYERS = LocalLayers(22)


@register("hf_model", "modernbert")
class ModernBert(HfModel):
    classes = classes_of("ModernBert", "ForMaskedLM")
    fixed_fields = {"family": "encoder", "position": "rotary", "norm": "layernorm", "embedding_norm": True}
    fixed_fields |= {"readout_transform": True, "classifier_transform": True}
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 50368),
        *sizes(768, 1152, 22, 12),
        ConfigKey("hidden_activation", "activation", "gelu", _GATES),
        ConfigKey("max_position_embeddings", "max_positions", 8192),
        ConfigKey("norm_eps", "norm_eps", 1e-5),
        EqualKeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), "bias", False),
        ConfigKey("decoder_bias", "readout_bias", True),
        ConfigKey("tie_word_embeddings", "tie_embeddings", True),
        ConfigKey("classifier_pooling", "pooling", "cls", {"cls": "first", "mean": "mean"}),
        ConfigKey("embedding_dropout", "dropout", 0.0),
        ConfigKey("attention_dropout", "attention_dropout", 0.0),
        _LAYERS,
        RopeByLayer(
            _LAYERS.kinds, Rope(160_000.0, base_key="global_rope_theta"), Rope(base_key="local_rope_theta"), True
        ),
    )
    weights = {
        "embedding": "embeddings.tok_embeddings.weight",
        "encoder/embedding_norm": "embeddings.norm",
        **in_layers("encoder", "layers", _BLOCK),
        "encoder/final_norm": "final_norm",
    }
    head_weights = {
        "vocabulary": _TRANSFORM | {"readout_bias": "decoder.bias", "readout": "decoder"},
        "sequence": _TRANSFORM | {"classifier": "classifier"},
        "token": _TRANSFORM | {"classifier": "classifier"},
        "span": _TRANSFORM | {"classifier": "classifier"},
    }
    ignored_keys = (
        *("mlp_dropout", "initializer_cutoff_factor", "reference_compile"),
        *("deterministic_flash_attn", "sparse_prediction", "sparse_pred_ignore_index", "repad_logits_with_grad"),
        *("layer_norm_eps", "position_embedding_type"),  # The first checkpoints have these, and no code reads them.
        "classifier_activation",  # `read` checks it.
    )
    readout = "decoder.weight"

    def read(self, hf_config: HfConfig) -> Flat:
        fields, of_head = super().read(hf_config), hf_config.get("classifier_activation", "gelu")
        if _GATES.get(of_head) != fields["activation"] and hf_config.get("architectures") != ["ModernBertModel"]:
            raise unsupported("classifier_activation", of_head, hf_config.get("hidden_activation", "gelu"))
        return fields

    def write(self, fields: Flat, pad: int | None) -> HfConfig:
        hf_config = super().write(fields, pad)
        return hf_config | {"classifier_activation": hf_config["hidden_activation"]}

    def extra_config(self, model: ModelConfig, tokenizer: Tokenizer | None, hf_config: HfConfig) -> HfConfig:
        """Without these, transformers takes the ids of ModernBERT's own vocabulary."""
        return {"cls_token_id": hf_config.get("bos_token_id"), "sep_token_id": hf_config.get("eos_token_id")}
