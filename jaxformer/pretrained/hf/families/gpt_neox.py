"""GPT-NeoX, which Pythia is."""

from jaxformer.core.registry import register
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.families.gpt2 import Gpt2
from jaxformer.pretrained.hf.hf_model import HfModel, classes_of
from jaxformer.pretrained.hf.keys import UNGATED, ConfigKey, HfConfig, sizes
from jaxformer.pretrained.hf.names import QKV, HfTensor, Table, fused, in_layers, mlp
from jaxformer.pretrained.hf.rope import Rope

_BLOCK: Table = {
    "attention_norm": "input_layernorm",
    "attention/out": "attention.dense",
    **mlp("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
}


@register("hf_model", "gpt_neox")
class GptNeoX(HfModel):
    classes = classes_of("GPTNeoX")
    prefix = "gpt_neox"
    fixed_fields = {"family": "decoder", "position": "rotary", "norm": "layernorm", "bias": True}
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 50432),
        *sizes(6144, 24576, 44, 64),
        ConfigKey("hidden_act", "activation", "gelu", UNGATED),
        ConfigKey("max_position_embeddings", "max_positions", 2048),
        ConfigKey("layer_norm_eps", "norm_eps", 1e-5),
        ConfigKey("hidden_dropout", "dropout", 0.0),
        ConfigKey("attention_dropout", "attention_dropout", 0.0),
        ConfigKey("use_parallel_residual", "parallel_residual", True),
        ConfigKey("tie_word_embeddings", "tie_embeddings", False),
        Rope(fraction=0.25, base_key="rotary_emb_base", fraction_key="rotary_pct"),
    )
    fixed_keys = {"attention_bias": True}
    ignored_keys = (
        *("attention_probs_dropout_prob", "hidden_dropout_prob", "is_decoder"),
        *("rope_theta", "partial_rotary_factor"),  # transformers 4 saved these as copies of the two keys above.
    )
    weights = {
        "embedding": "embed_in.weight",
        **in_layers("decoder", "layers", _BLOCK),
        "decoder/final_norm": "final_layer_norm",
    }
    head_weights = {**Gpt2.head_weights, "vocabulary": {"readout": "embed_out"}}
    readout = "embed_out.weight"
    copies = {"lm_head.weight": readout}
    ignored_weights = ("layers.*.attention.bias", "layers.*.attention.masked_bias", "*rotary_emb.inv_freq")

    def layer_weights(self, layer: ModelConfig) -> Table:
        return in_layers("decoder", "layers", fused("attention.query_key_value", QKV, groups=layer.num_heads))

    def places(self, model: ModelConfig, hf_config: HfConfig, renamed: bool = False) -> dict[str, tuple[str, HfTensor]]:
        """transformers renames the readout as it loads a file."""
        head = self.tensors({"readout": "lm_head"}, model, hf_config) if renamed and model.head == "vocabulary" else ()
        return super().places(model, hf_config, renamed) | {path: ("", tensor) for path, tensor in head}
