"""Whisper."""

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.data.audio import HOP, WINDOW
from jaxformer.data.modalities import FRAMES_A_SECOND, SAMPLE_RATE
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.hf_model import HfModel
from jaxformer.pretrained.hf.keys import (
    GENERATION,
    PREPROCESSOR,
    UNGATED,
    ConfigKey,
    EqualKeys,
    HfConfig,
    check_keys,
    unsupported,
)
from jaxformer.pretrained.hf.names import Table, attention, in_layers, mlp
from jaxformer.tokenization.markup import NO_TIMESTAMPS, languages
from jaxformer.tokenization.tokenizer import Tokenizer

_TOKENS_A_SECOND = FRAMES_A_SECOND // 2
_FRONT = {"sampling_rate": SAMPLE_RATE, "hop_length": HOP, "n_fft": WINDOW, "padding_value": 0, "dither": 0}
_OF_FRONT = (
    *("chunk_length", "feature_size", "n_samples", "nb_max_frames", "mel_filters", "return_attention_mask"),
    *("feature_extractor_type", "processor_class"),
)
_ENGLISH_VOCABULARY = 51864


class Window:
    keys = ("max_source_positions", PREPROCESSOR)

    def read(self, hf_config: HfConfig) -> Flat:
        front, positions = hf_config.get(PREPROCESSOR, {}), hf_config.get("max_source_positions", 1500)
        check_keys(front, _OF_FRONT, _FRONT | {"padding_side": "right"}, PREPROCESSOR)
        if positions % _TOKENS_A_SECOND:
            raise unsupported("max_source_positions", positions)
        seconds = positions // _TOKENS_A_SECOND
        return {"speech.table_seconds": seconds, "speech.seconds": front.get("chunk_length", seconds)}

    def write(self, fields: Flat) -> HfConfig:
        front = {"feature_extractor_type": "WhisperFeatureExtractor", "processor_class": "WhisperProcessor"} | _FRONT
        front |= {"chunk_length": fields["speech.seconds"], "feature_size": fields["speech.mel_bins"]}
        return {"max_source_positions": fields["speech.table_seconds"] * _TOKENS_A_SECOND, PREPROCESSOR: front}


class Decoding:
    """Its suppressed tokens are fields of the model, since it has not learnt to avoid them."""

    keys = (GENERATION,)

    def read(self, hf_config: HfConfig) -> Flat:
        generation = hf_config | hf_config.get(GENERATION, {})
        return {
            "speech.multilingual": generation.get(
                "is_multilingual", generation.get("vocab_size", 51865) > _ENGLISH_VOCABULARY
            ),
            "speech.suppressed": generation.get("suppress_tokens") or [],
            "speech.suppressed_first": generation.get("begin_suppress_tokens") or [],
        }

    def write(self, fields: Flat) -> HfConfig:
        generation = {
            "suppress_tokens": fields["speech.suppressed"],
            "begin_suppress_tokens": fields["speech.suppressed_first"],
        }
        return {GENERATION: generation | {"is_multilingual": fields["speech.multilingual"]}}


def stack(name: str, attentions: dict[str, str]) -> Table:
    block = dict(mlp("final_layer_norm", "fc1", "fc2"))
    for path, module in attentions.items():
        block[f"{path}_norm"] = f"{module}_layer_norm"
        block |= attention(module, "q_proj", "k_proj", "v_proj", "out_proj", path)
    return {**in_layers(name, f"{name}.layers", block), f"{name}/final_norm": f"{name}.layer_norm"}


@register("hf_model", "whisper")
class Whisper(HfModel):
    classes = {"WhisperForConditionalGeneration": "vocabulary"}
    fixed_fields = {"family": "speech", "position": "learned", "norm": "layernorm", "bias": True, "key_bias": False}
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 51865),
        ConfigKey("d_model", "width", 384),
        ConfigKey("encoder_layers", "encoder_layers", 4),
        ConfigKey("decoder_layers", "num_layers", 4),
        EqualKeys(("encoder_attention_heads", "decoder_attention_heads"), "num_heads", 6),
        EqualKeys(("encoder_ffn_dim", "decoder_ffn_dim"), "mlp_dim", 1536),
        ConfigKey("activation_function", "activation", "gelu", UNGATED),
        ConfigKey("max_target_positions", "max_positions", 448),
        ConfigKey("decoder_start_token_id", "start_token", 50257),
        ConfigKey("dropout", "dropout", 0.0),
        ConfigKey("attention_dropout", "attention_dropout", 0.0),
        ConfigKey("tie_word_embeddings", "tie_embeddings", True),
        ConfigKey("num_mel_bins", "speech.mel_bins", 80),
        Window(),
        Decoding(),
    )
    weights = {
        "frames/widen": "encoder.conv1",
        "frames/halve": "encoder.conv2",
        "frames/positions": "encoder.embed_positions.weight",
        "embedding": "decoder.embed_tokens.weight",
        "decoder/position/table": "decoder.embed_positions.weight",
        **stack("encoder", {"attention": "self_attn"}),
        **stack("decoder", {"attention": "self_attn", "cross_attention": "encoder_attn"}),
    }
    head_weights = {"vocabulary": {"readout": "proj_out"}}
    fixed_keys = {"is_encoder_decoder": True, "scale_embedding": False}
    ignored_keys = (
        *("activation_dropout", "encoder_layerdrop", "decoder_layerdrop", "init_std", "num_hidden_layers"),
        *("forced_decoder_ids", "use_weighted_layer_sum", "classifier_proj_size", "median_filter_width"),
        *("apply_spec_augment", "mask_time_prob", "mask_time_length", "mask_time_min_masks", "mask_feature_prob"),
        *("mask_feature_length", "mask_feature_min_masks"),
    )
    readout = "proj_out.weight"

    def stored_shape(self, path: str, shape: tuple[int, ...], model: ModelConfig) -> tuple[int, ...]:
        return (shape[0], -1, 3) if path in ("frames/widen/kernel", "frames/halve/kernel") else shape

    def extra_config(self, model: ModelConfig, tokenizer: Tokenizer | None, hf_config: HfConfig) -> HfConfig:
        generation = hf_config[GENERATION] | {
            key: value for key, value in hf_config.items() if key.endswith("_token_id")
        }
        generation["max_length"] = model.max_positions
        if tokenizer is None or NO_TIMESTAMPS not in (specials := tokenizer.specials):
            return {GENERATION: generation}
        generation |= {
            "no_timestamps_token_id": specials[NO_TIMESTAMPS],
            "prev_sot_token_id": specials.get("<|startofprev|>"),
        }
        if generation["is_multilingual"]:
            generation["lang_to_id"] = {f"<|{code}|>": id_ for code, id_ in languages(tokenizer).items()}
            generation["task_to_id"] = {task: specials[f"<|{task}|>"] for task in ("transcribe", "translate")}
        return {GENERATION: generation, "tokenizer_config.json": {"tokenizer_class": "WhisperTokenizer"}}
