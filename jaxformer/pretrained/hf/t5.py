"""T5, T5 1.1 and Flan-T5."""

from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.architecture import Architecture, HfConfig, Setting, Table, in_layers, not_understood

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

    def read(self, theirs: HfConfig) -> Flat:
        encoder = theirs.get("num_layers", 6)
        return {"encoder_layers": encoder, "num_layers": theirs.get("num_decoder_layers") or encoder}

    def write(self, ours: Flat) -> HfConfig:
        return {"num_layers": ours["encoder_layers"] or ours["num_layers"], "num_decoder_layers": ours["num_layers"]}


class FeedForward:
    keys = ("feed_forward_proj", "dense_act_fn", "is_gated_act")

    def read(self, theirs: HfConfig) -> Flat:
        kind = theirs.get("feed_forward_proj", "relu")
        if kind not in _ACTIVATIONS:
            raise not_understood("feed_forward_proj", kind, *_ACTIVATIONS)
        ours = {"activation": _ACTIVATIONS[kind][0]}
        for key, value in self.write(ours).items():
            if theirs.get(key, value) != value:
                raise not_understood(f"feed_forward_proj={kind!r} with {key}", theirs[key], value)
        return ours

    def write(self, ours: Flat) -> HfConfig:
        kind = next((kind for kind, names in _ACTIVATIONS.items() if names[0] == ours["activation"]), "relu")
        return {"feed_forward_proj": kind, "dense_act_fn": _ACTIVATIONS[kind][1], "is_gated_act": "gated" in kind}


class Tying:
    """The first T5 ties its readout and scales it, and later ones do neither. transformers 5 calls them all tied."""

    keys = ("tie_word_embeddings", "scale_decoder_outputs")

    def read(self, theirs: HfConfig) -> Flat:
        tied = theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings", True))
        return {"tie_embeddings": tied, "scale_readout": tied}

    def write(self, ours: Flat) -> HfConfig:
        return dict.fromkeys(self.keys, ours["tie_embeddings"])


def _stack(name: str, attentions: dict[str, str]) -> Table:
    block = {}
    for index, (ours, theirs) in enumerate(attentions.items()):
        block[f"{ours}_norm"] = f"layer.{index}.layer_norm"
        block |= {f"{ours}/{part}": f"layer.{index}.{theirs}.{part[0]}" for part in ("query", "key", "value", "out")}
    last = f"layer.{len(attentions)}"
    block["feed_forward_norm"] = f"{last}.layer_norm"
    block |= {
        f"feed_forward/{a}": f"{last}.DenseReluDense.{b}" for a, b in (("gate", "wi_0"), ("up", "{up}"), ("down", "wo"))
    }
    return {
        f"{name}/position_bias_0/table": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        **in_layers(name, f"{name}.block", block),
        f"{name}/final_norm": f"{name}.final_layer_norm",
    }


T5 = Architecture(
    "t5",
    "transformer",
    {
        "T5ForConditionalGeneration": "vocabulary",
        "T5WithLMHeadModel": "vocabulary",
        "T5ForTokenClassification": "token",
        "T5EncoderModel": "embedding",
        "T5Model": "embedding",
    },
    fixed={"family": "encoder_decoder", "position": "relative", "norm": "rmsnorm", "attention_scale": 1.0},
    settings=(
        Setting("vocab_size", "vocab_size", 32128),
        Setting("d_model", "width", 512),
        Setting("d_kv", "head_dim", 64),
        Setting("d_ff", "mlp_dim", 2048),
        Setting("num_heads", "num_heads", 8),
        Setting("relative_attention_num_buckets", "relative.buckets", 32),
        Setting("relative_attention_max_distance", "relative.max_distance", 128),
        Setting("layer_norm_epsilon", "norm_eps", 1e-6),
        Setting("dropout_rate", "dropout", 0.1),
        Setting("decoder_start_token_id", "start_token", 0),
        Depths(),
        FeedForward(),
        Tying(),
    ),
    body={
        "embedding": "shared.weight",
        **_stack("encoder", {"attention": "SelfAttention"}),
        **_stack("decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}),
    },
    heads={"vocabulary": {"readout": "lm_head"}, "token": {"classifier": "classifier"}},
    inert=("n_positions", "initializer_factor", "classifier_dropout", "is_encoder_decoder"),
    unused=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",),
    copies={"encoder.embed_tokens.weight": "shared.weight", "decoder.embed_tokens.weight": "shared.weight"},
    other_prefixes={"vocabulary": ""},
)
ARCHITECTURES = (T5,)
