"""T5, T5 1.1 and Flan-T5."""

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.hf_model import HfModel
from jaxformer.pretrained.hf.keys import ConfigKey, HfConfig, unsupported
from jaxformer.pretrained.hf.names import Fused, Table, attention, in_layers, mlp

# feed_forward_proj, with our activation and the dense_act_fn that goes with it.
_ACTIVATIONS = {
    "relu": ("relu", "relu"),
    "gelu": ("gelu_exact", "gelu"),
    "gelu_new": ("gelu", "gelu_new"),
    "gated-gelu": ("geglu", "gelu_new"),
    "gated-silu": ("swiglu", "silu"),
}


class Depths:
    keys = ("num_layers", "num_decoder_layers")

    def read(self, hf_config: HfConfig) -> Flat:
        encoder = hf_config.get("num_layers", 6)
        return {"encoder_layers": encoder, "num_layers": hf_config.get("num_decoder_layers") or encoder}

    def write(self, fields: Flat) -> HfConfig:
        return {
            "num_layers": fields["encoder_layers"] or fields["num_layers"],
            "num_decoder_layers": fields["num_layers"],
        }


class Activations:
    keys = ("feed_forward_proj", "dense_act_fn", "is_gated_act")

    def read(self, hf_config: HfConfig) -> Flat:
        kind = hf_config.get("feed_forward_proj", "relu")
        if kind not in _ACTIVATIONS:
            raise unsupported("feed_forward_proj", kind, *_ACTIVATIONS)
        fields = {"activation": _ACTIVATIONS[kind][0]}
        for key, value in self.write(fields).items():
            if hf_config.get(key, value) != value:
                raise unsupported(f"feed_forward_proj={kind!r} with {key}", hf_config[key], value)
        return fields

    def write(self, fields: Flat) -> HfConfig:
        kind = next((kind for kind, names in _ACTIVATIONS.items() if names[0] == fields["activation"]), "relu")
        return {"feed_forward_proj": kind, "dense_act_fn": _ACTIVATIONS[kind][1], "is_gated_act": "gated" in kind}


class Tying:
    """The first T5 ties its readout and scales it, and later ones do neither. transformers 5 calls them all tied."""

    keys = ("tie_word_embeddings", "scale_decoder_outputs")

    def read(self, hf_config: HfConfig) -> Flat:
        tied = hf_config.get("scale_decoder_outputs", hf_config.get("tie_word_embeddings", True))
        return {"tie_embeddings": tied, "scale_readout": tied}

    def write(self, fields: Flat) -> HfConfig:
        return dict.fromkeys(self.keys, fields["tie_embeddings"])


def _stack(name: str, attentions: dict[str, str]) -> Table:
    block: dict[str, str | Fused] = {}
    for index, (path, module) in enumerate(attentions.items()):
        block[f"{path}_norm"] = f"layer.{index}.layer_norm"
        block |= attention(f"layer.{index}.{module}", "q", "k", "v", "o", path)
    last = f"layer.{len(attentions)}"
    block |= mlp(f"{last}.layer_norm", f"{last}.DenseReluDense.{{up}}", f"{last}.DenseReluDense.wo")
    block["feed_forward/gate"] = f"{last}.DenseReluDense.wi_0"
    return {
        f"{name}/position_bias_0/table": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        **in_layers(name, f"{name}.block", block),
        f"{name}/final_norm": f"{name}.final_layer_norm",
    }


@register("hf_model", "t5")
class T5(HfModel):
    classes = {
        "T5ForConditionalGeneration": "vocabulary",
        "T5WithLMHeadModel": "vocabulary",
        "T5ForTokenClassification": "token",
        "T5EncoderModel": "embedding",
        "T5Model": "embedding",
    }
    prefix = "transformer"
    fixed_fields = {"family": "encoder_decoder", "position": "relative", "norm": "rmsnorm", "attention_scale": 1.0}
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 32128),
        ConfigKey("d_model", "width", 512),
        ConfigKey("d_kv", "head_dim", 64),
        ConfigKey("d_ff", "mlp_dim", 2048),
        ConfigKey("num_heads", "num_heads", 8),
        ConfigKey("relative_attention_num_buckets", "relative.buckets", 32),
        ConfigKey("relative_attention_max_distance", "relative.max_distance", 128),
        ConfigKey("layer_norm_epsilon", "norm_eps", 1e-6),
        ConfigKey("dropout_rate", "dropout", 0.1),
        ConfigKey("decoder_start_token_id", "start_token", 0),
        Depths(),
        Activations(),
        Tying(),
    )
    weights = {
        "embedding": "shared.weight",
        **_stack("encoder", {"attention": "SelfAttention"}),
        **_stack("decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}),
    }
    head_weights = {"vocabulary": {"readout": "lm_head"}, "token": {"classifier": "classifier"}}
    ignored_keys = ("n_positions", "initializer_factor", "is_encoder_decoder")
    ignored_weights = ("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",)
    copies = {"encoder.embed_tokens.weight": "shared.weight", "decoder.embed_tokens.weight": "shared.weight"}
    other_prefixes = {"vocabulary": ""}

    def placeholders(self, model: ModelConfig) -> dict[str, str]:
        return {"up": "wi_1" if model.activation.gated else "wi"}
