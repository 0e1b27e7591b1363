"""Whisper."""

from typing import Any

from jaxformer.core.validate import Flat
from jaxformer.data.audio import HOP, WINDOW
from jaxformer.data.modalities import FRAMES_A_SECOND, SAMPLE_RATE
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.architecture import (
    GENERATION,
    PREPROCESSOR,
    UNGATED,
    Architecture,
    HfConfig,
    Setting,
    Table,
    check_keys,
    in_layers,
    not_understood,
)
from jaxformer.tokenization.markup import NO_TIMESTAMPS, languages
from jaxformer.tokenization.tokenizer import Tokenizer

_TOKENS_A_SECOND = FRAMES_A_SECOND // 2
_FRONT = {"sampling_rate": SAMPLE_RATE, "hop_length": HOP, "n_fft": WINDOW, "padding_value": 0, "dither": 0}
_OF_FRONT = (
    *("chunk_length", "feature_size", "n_samples", "nb_max_frames", "mel_filters", "return_attention_mask"),
    *("feature_extractor_type", "processor_class"),
)
_ENGLISH_VOCABULARY = 51864


class Alike(Setting):
    """A size that they set for each stack, and we for both."""

    @property
    def keys(self) -> tuple[str, ...]:
        return f"encoder_{self.key}", f"decoder_{self.key}"

    def read(self, theirs: HfConfig) -> Flat:
        first, second = (theirs.get(key, self.default) for key in self.keys)
        if first != second:
            raise not_understood(f"{self.keys[0]}={first} with {self.keys[1]}", second)
        return {self.field: first}

    def write(self, ours: Flat) -> HfConfig:
        return dict.fromkeys(self.keys, ours[self.field])


class Window:
    keys = ("max_source_positions", PREPROCESSOR)

    def read(self, theirs: HfConfig) -> Flat:
        front, positions = theirs.get(PREPROCESSOR, {}), theirs.get("max_source_positions", 1500)
        check_keys(front, _OF_FRONT, _FRONT | {"padding_side": "right"}, PREPROCESSOR)
        if positions % _TOKENS_A_SECOND:
            raise not_understood("max_source_positions", positions)
        seconds = positions // _TOKENS_A_SECOND
        return {"speech.table_seconds": seconds, "speech.seconds": front.get("chunk_length", seconds)}

    def write(self, ours: Flat) -> HfConfig:
        front = {"feature_extractor_type": "WhisperFeatureExtractor", "processor_class": "WhisperProcessor"} | _FRONT
        front |= {"chunk_length": ours["speech.seconds"], "feature_size": ours["speech.mel_bins"]}
        return {"max_source_positions": ours["speech.table_seconds"] * _TOKENS_A_SECOND, PREPROCESSOR: front}


class Decoding:
    """What is never written belongs to the model: it has not learnt to avoid those tokens."""

    keys = (GENERATION,)

    def read(self, theirs: HfConfig) -> Flat:
        its = theirs | theirs.get(GENERATION, {})
        return {
            "speech.multilingual": its.get("is_multilingual", its.get("vocab_size", 51865) > _ENGLISH_VOCABULARY),
            "speech.suppressed": its.get("suppress_tokens") or [],
            "speech.suppressed_first": its.get("begin_suppress_tokens") or [],
        }

    def write(self, ours: Flat) -> HfConfig:
        its = {"suppress_tokens": ours["speech.suppressed"], "begin_suppress_tokens": ours["speech.suppressed_first"]}
        return {GENERATION: its | {"is_multilingual": ours["speech.multilingual"]}}


def _generation(model: ModelConfig, tokenizer: Tokenizer | None, theirs: HfConfig) -> HfConfig:
    its = theirs[GENERATION] | {key: value for key, value in theirs.items() if key.endswith("_token_id")}
    its["max_length"] = model.max_positions
    if tokenizer is None or NO_TIMESTAMPS not in (specials := tokenizer.specials):
        return {GENERATION: its}
    its |= {"no_timestamps_token_id": specials[NO_TIMESTAMPS], "prev_sot_token_id": specials.get("<|startofprev|>")}
    if its["is_multilingual"]:
        its["lang_to_id"] = {f"<|{code}|>": id_ for code, id_ in languages(tokenizer).items()}
        its["task_to_id"] = {task: specials[f"<|{task}|>"] for task in ("transcribe", "translate")}
    return {GENERATION: its, "tokenizer_config.json": {"tokenizer_class": "WhisperTokenizer"}}


def _stack(name: str, attentions: dict[str, str]) -> Table:
    block: dict[str, Any] = {
        "feed_forward_norm": "final_layer_norm",
        "feed_forward/up": "fc1",
        "feed_forward/down": "fc2",
    }
    for ours, theirs in attentions.items():
        block |= {f"{ours}_norm": f"{theirs}_layer_norm", f"{ours}/out": f"{theirs}.out_proj"}
        block |= {f"{ours}/{part}": f"{theirs}.{part[0]}_proj" for part in ("query", "key", "value")}
    return {**in_layers(name, f"{name}.layers", block), f"{name}/final_norm": f"{name}.layer_norm"}


def _stored_shape(path: str, shape: tuple[int, ...], model: ModelConfig) -> tuple[int, ...]:
    return (shape[0], -1, 3) if path in ("frames/widen/kernel", "frames/halve/kernel") else shape


WHISPER = Architecture(
    "whisper",
    "model",
    {"WhisperForConditionalGeneration": "vocabulary"},
    fixed={"family": "speech", "position": "learned", "norm": "layernorm", "bias": True, "key_bias": False},
    settings=(
        Setting("vocab_size", "vocab_size", 51865),
        Setting("d_model", "width", 384),
        Setting("encoder_layers", "encoder_layers", 4),
        Setting("decoder_layers", "num_layers", 4),
        Alike("attention_heads", "num_heads", 6),
        Alike("ffn_dim", "mlp_dim", 1536),
        Setting("activation_function", "activation", "gelu", UNGATED),
        Setting("max_target_positions", "max_positions", 448),
        Setting("decoder_start_token_id", "start_token", 50257),
        Setting("dropout", "dropout", 0.0),
        Setting("attention_dropout", "attention_dropout", 0.0),
        Setting("tie_word_embeddings", "tie_embeddings", True),
        Setting("num_mel_bins", "speech.mel_bins", 80),
        Window(),
        Decoding(),
    ),
    body={
        "frames/widen": "encoder.conv1",
        "frames/halve": "encoder.conv2",
        "frames/positions": "encoder.embed_positions.weight",
        "embedding": "decoder.embed_tokens.weight",
        "decoder/position/table": "decoder.embed_positions.weight",
        **_stack("encoder", {"attention": "self_attn"}),
        **_stack("decoder", {"attention": "self_attn", "cross_attention": "encoder_attn"}),
    },
    heads={"vocabulary": {"readout": "proj_out"}},
    usual={"is_encoder_decoder": True, "scale_embedding": False},
    inert=(
        *("activation_dropout", "encoder_layerdrop", "decoder_layerdrop", "init_std", "num_hidden_layers"),
        *("forced_decoder_ids", "use_weighted_layer_sum", "classifier_proj_size", "median_filter_width"),
        *("apply_spec_augment", "mask_time_prob", "mask_time_length", "mask_time_min_masks", "mask_feature_prob"),
        *("mask_feature_length", "mask_feature_min_masks"),
    ),
    readout="proj_out.weight",
    stored_shape=_stored_shape,
    of_tokenizer=_generation,
)
ARCHITECTURES = (WHISPER,)
