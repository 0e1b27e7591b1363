"""BART."""

from typing import Any

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.decoding import generation_of, read_decoding
from jaxformer.pretrained.hf.families.whisper import stack
from jaxformer.pretrained.hf.hf_model import HfModel
from jaxformer.pretrained.hf.keys import GENERATION, UNGATED, ConfigKey, EqualKeys, HfConfig
from jaxformer.pretrained.hf.names import Exact
from jaxformer.tokenization.tokenizer import Tokenizer


class FirstToken:
    keys = (GENERATION,)

    def read(self, hf_config: HfConfig) -> Flat:
        return {"first_token": generation_of(hf_config).get("forced_bos_token_id")}

    def write(self, fields: Flat) -> HfConfig:
        return {GENERATION: {"forced_bos_token_id": fields["first_token"]}}


@register("hf_model", "bart")
class Bart(HfModel):
    """facebook/bart-base and bart-large call themselves a BartModel, and their readout is the embedding table."""

    classes = {"BartForConditionalGeneration": "vocabulary", "BartModel": "vocabulary"}
    fixed_fields = {"family": "encoder_decoder", "position": "learned", "norm": "layernorm", "norm_placement": "post"}
    fixed_fields |= {"embedding_norm": True, "bias": True, "readout_bias": True}
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 50265),
        ConfigKey("d_model", "width", 1024),
        ConfigKey("encoder_layers", "encoder_layers", 12),
        ConfigKey("decoder_layers", "num_layers", 12),
        EqualKeys(("encoder_attention_heads", "decoder_attention_heads"), "num_heads", 16),
        EqualKeys(("encoder_ffn_dim", "decoder_ffn_dim"), "mlp_dim", 4096),
        ConfigKey("activation_function", "activation", "gelu", UNGATED),
        ConfigKey("max_position_embeddings", "max_positions", 1024),
        ConfigKey("scale_embedding", "scale_embeddings", False),
        ConfigKey("decoder_start_token_id", "start_token", 2),
        ConfigKey("dropout", "dropout", 0.1),
        ConfigKey("attention_dropout", "attention_dropout", 0.0),
        ConfigKey("init_std", "normal.std", 0.02),
        FirstToken(),
    )
    weights = {
        "embedding": "shared.weight",
        **{f"{side}/position/table": f"{side}.embed_positions.weight" for side in ("encoder", "decoder")},
        **{f"{side}/embedding_norm": f"{side}.layernorm_embedding" for side in ("encoder", "decoder")},
        **stack("encoder", {"attention": "self_attn"}),
        **stack("decoder", {"attention": "self_attn", "cross_attention": "encoder_attn"}),
    }
    head_weights = {"vocabulary": {"readout_bias": Exact("final_logits_bias")}}
    fixed_keys = {"is_encoder_decoder": True, "tie_word_embeddings": True}
    # These are from when one class served BART, Marian and Pegasus.
    fixed_keys |= dict.fromkeys(("add_final_layer_norm", "normalize_before", "static_position_embeddings"), False)
    fixed_keys |= {"add_bias_logits": False, "normalize_embedding": True, "extra_pos_embeddings": 2}
    ignored_keys = (
        *("activation_dropout", "classif_dropout", "encoder_layerdrop", "decoder_layerdrop"),
        *("num_hidden_layers", "force_bos_token_to_be_generated", "replacing_rate", "student_decoder_layers"),
        "student_encoder_layers",
    )
    ignored_weights = ("*coder.version",)
    copies = {"encoder.embed_tokens.weight": "shared.weight", "decoder.embed_tokens.weight": "shared.weight"}
    bias_buffer = "final_logits_bias"
    has_spare_tokens = True  # bart-large-cnn has no embedding for <mask>.

    def decoding(self, hf_config: HfConfig) -> dict[str, Any]:
        return read_decoding(hf_config)

    def skipped_positions(self, hf_config: HfConfig) -> int:
        return 2

    def stored_shape(self, path: str, shape: tuple[int, ...], model: ModelConfig) -> tuple[int, ...]:
        return (1, *shape) if path == "readout_bias" else shape

    def extra_config(self, model: ModelConfig, tokenizer: Tokenizer | None, hf_config: HfConfig) -> HfConfig:
        return {"eos_token_id": hf_config.get("eos_token_id", 2)}
