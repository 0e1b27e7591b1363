"""Gemma 2 and Gemma 3."""

import logging
from typing import ClassVar

from jaxformer.core.errors import warn_once
from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.pretrained.hf.families.llama import QK_NORMS, Llama
from jaxformer.pretrained.hf.hf_model import HfModel, classes_of
from jaxformer.pretrained.hf.keys import ConfigKey, HfConfig, SubConfig, Translation, sizes, unsupported
from jaxformer.pretrained.hf.layer_types import FULL, SLIDING, LayerTypes
from jaxformer.pretrained.hf.names import in_layers
from jaxformer.pretrained.hf.rope import Rope, RopeByLayer

logger = logging.getLogger(__name__)

_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "feed_forward_output_norm": "post_feedforward_layernorm",
}


class Alternating(LayerTypes):
    """Every so many layers, one has no window."""

    def period(self, hf_config: HfConfig) -> int:
        return 2

    def default_kind(self, hf_config: HfConfig, index: int) -> str:
        return SLIDING if (index + 1) % self.period(hf_config) else FULL

    def read(self, hf_config: HfConfig) -> Flat:
        """As two fields where those can say it. Unlike layer overrides, they suit any depth that the user sets."""
        kinds, window = self.kinds(hf_config), hf_config.get("sliding_window", self.window)
        if not window or SLIDING not in kinds:
            return {}
        every = [*kinds, FULL].index(FULL) + 1
        if any((kind == FULL) != (number % every == 0) for number, kind in enumerate(kinds, 1)):
            return super().read(hf_config)
        return {"window": window, "full_attention_every": every if FULL in kinds else None}


class Patterned(Alternating):
    keys = (*LayerTypes.keys, "sliding_window_pattern")

    def period(self, hf_config: HfConfig) -> int:
        period = hf_config.get("sliding_window_pattern", 6)
        if not isinstance(period, int) or period < 1:
            raise unsupported("sliding_window_pattern", period)
        return period

    def write(self, fields: Flat) -> HfConfig:
        written = super().write(fields)  # The first versions of transformers with Gemma 3 read only the pattern.
        return written | {"sliding_window_pattern": [*written["layer_types"], FULL].index(FULL) + 1}


class QueryScalar:
    """Attention logits are divided by its root, which most sizes of Gemma make that of head_dim."""

    keys = ("query_pre_attn_scalar",)

    def read(self, hf_config: HfConfig) -> Flat:
        scalar = hf_config.get("query_pre_attn_scalar", 256)
        if not isinstance(scalar, int | float) or not scalar > 0:
            raise unsupported("query_pre_attn_scalar", scalar)
        return {"attention_scale": None if scalar == hf_config.get("head_dim", 256) else scalar**-0.5}

    def write(self, fields: Flat) -> HfConfig:
        scale = fields["attention_scale"]  # transformers takes only whole numbers.
        return {"query_pre_attn_scalar": round(scale**-2) if scale else fields["head_dim"]}


def _keys(vocab_size: int, positions: int) -> tuple[Translation, ...]:
    activations = {"gelu_pytorch_tanh": "geglu", "gelu_new": "geglu", "gelu": "geglu_exact", "silu": "swiglu"}
    return (
        ConfigKey("vocab_size", "vocab_size", vocab_size),
        *sizes(2304, 9216, 26, 8),
        ConfigKey("num_key_value_heads", "num_kv_heads", 4),
        ConfigKey("head_dim", "head_dim", 256),
        ConfigKey("hidden_activation", "activation", "gelu_pytorch_tanh", activations),
        ConfigKey("max_position_embeddings", "max_positions", positions),
        ConfigKey("rms_norm_eps", "norm_eps", 1e-6),
        ConfigKey("attention_dropout", "attention_dropout", 0.0),
        ConfigKey("tie_word_embeddings", "tie_embeddings", True),
        ConfigKey("use_bidirectional_attention", "family", False, {False: "decoder", None: "decoder"}),
        QueryScalar(),
    )


@register("hf_model", "gemma2")
class Gemma2(HfModel):
    classes = classes_of("Gemma2", without=("span",))
    config_keys = (
        *_keys(256000, 8192),
        Rope(),
        Alternating(26, 4096),
        ConfigKey("attn_logit_softcapping", "attention_softcap", 50.0),
        ConfigKey("final_logit_softcapping", "logit_softcap", 30.0),
    )
    fixed_fields = Llama.fixed_fields | {"norm": "zero_centered_rmsnorm", "norm_placement": "sandwich"}
    fixed_fields |= {"scale_embeddings": True}
    fixed_keys = {"attention_bias": False}
    ignored_keys: ClassVar[tuple[str, ...]] = ("hidden_act", "sliding_window_size", "_sliding_window_pattern")
    weights = {**Llama.weights, **in_layers("decoder", "layers", _NORMS)}
    head_weights = Llama.head_weights


_PATTERN = Patterned(26, 4096)
_OF_GEMMA3 = (
    *_keys(262208, 131072),
    _PATTERN,
    RopeByLayer(_PATTERN.kinds, Rope(1e6), Rope(base_key="rope_local_base_freq")),
)


@register("hf_model", "gemma3_text")
class Gemma3Text(Gemma2):
    classes = {"Gemma3ForCausalLM": "vocabulary", **classes_of("Gemma3Text", without=("vocabulary", "token", "span"))}
    config_keys = (*_OF_GEMMA3, ConfigKey("final_logit_softcapping", "logit_softcap", None))
    fixed_fields = Gemma2.fixed_fields | {"qk_norm": True}
    fixed_keys = Gemma2.fixed_keys | {"attn_logit_softcapping": None}  # transformers would not apply that cap.
    weights = {**Gemma2.weights, **QK_NORMS}
    has_spare_tokens = True  # The sizes that see no images share the tokenizer of those that do.


@register("hf_model", "gemma3")
class Gemma3(Gemma3Text):
    """The text model of a checkpoint that also sees images."""

    classes = {"Gemma3ForConditionalGeneration": "vocabulary", "Gemma3ForSequenceClassification": "sequence"}
    config_keys = (
        SubConfig(
            "text_config",
            _OF_GEMMA3,
            Gemma3Text.fixed_keys | {"final_logit_softcapping": None},  # Nor, in these classes, this one.
            Gemma3Text.ignored_keys,
            "gemma3_text",
        ),
        ConfigKey("tie_word_embeddings", "tie_embeddings", True),
    )
    fixed_keys = {}
    ignored_keys = ("vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")
    ignored_weights = ("*vision_tower.*", "*multi_modal_projector.*")
    prefix = "language_model.model"  # As on the hub. In memory, and so in adapters, it is the other.
    other_prefixes = dict.fromkeys(("vocabulary", "sequence"), "model.language_model.")
    copies = {"language_model.lm_head.weight": "lm_head.weight"}
    exported_as = "gemma3_text"

    def read(self, hf_config: HfConfig) -> Flat:
        warn_once(logger, "Only the text model of a gemma3 checkpoint is read. Its image encoder is left out.")
        return super().read(hf_config)
