"""ViT, CLIP, and Idefics3, which SmolVLM is."""

from typing import Any, ClassVar

from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.families.llama import Llama
from jaxformer.pretrained.hf.hf_model import HfModel
from jaxformer.pretrained.hf.keys import UNGATED, ConfigKey, HfConfig, SubConfig, sizes
from jaxformer.pretrained.hf.names import Exact, Table, attention, in_layers, mlp
from jaxformer.pretrained.hf.preprocessing import ImageProcessor
from jaxformer.tokenization.tokenizer import Tokenizer

_CLASSIC = {"position": "learned", "norm": "layernorm", "bias": True}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
OF_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_OF_CLIP = ("projection_dim", "initializer_factor", "dropout")
_CLIP_BLOCK = {
    "attention_norm": "layer_norm1",
    **attention("self_attn", "q_proj", "k_proj", "v_proj", "out_proj"),
    **mlp("layer_norm2", "mlp.fc1", "mlp.fc2"),
}
_VIT_BLOCK = {
    "attention_norm": "layernorm_before",
    **attention("attention", "attention.query", "attention.key", "attention.value", "output.dense"),
    **mlp("layernorm_after", "intermediate.dense", "output.dense"),
}
_CLIP_TOWER: Table = {
    "patches/project": "vision_model.embeddings.patch_embedding",
    "patches/positions": "vision_model.embeddings.position_embedding.weight",
    **in_layers("vision", "vision_model.encoder.layers", _CLIP_BLOCK),
    "vision/final_norm": "vision_model.post_layernorm",
}


def _stack(prefix: str, width: int, hidden: int, heads: int, activation: str, eps: float) -> tuple[ConfigKey, ...]:
    return (
        *sizes(width, hidden, 12, heads, prefix),
        ConfigKey("hidden_act", f"{prefix}activation", activation, UNGATED | {"quick_gelu": "quick_gelu"}),
        ConfigKey("layer_norm_eps", f"{prefix}norm_eps", eps),
    )


def _tower(family: str, *defaults: Any, ignored_keys: tuple[str, ...]) -> SubConfig:
    config_keys = (
        *_stack(f"{family}.encoder.", *defaults),
        ConfigKey("attention_dropout", f"{family}.encoder.attention_dropout", 0.0),
        ConfigKey("image_size", f"{family}.table_size", 224),
        ConfigKey("patch_size", f"{family}.patch_size", 32),
    )
    return SubConfig("vision_config", config_keys, {"num_channels": 3}, (*ignored_keys, "tie_word_embeddings"))


class WithPatches(HfModel):
    def stored_shape(self, path: str, shape: tuple[int, ...], model: ModelConfig) -> tuple[int, ...]:
        side, alone = getattr(model.family, "patch_size", 0), model.family.option_name == "vit"
        if path == "patches/project/kernel":
            return shape[0], 3, side, side
        if alone and path in ("patches/class_token", "patches/positions"):
            return (1, 1, *shape)[-3:]
        return () if path == "logit_scale" else shape


@register("hf_model", "vit")
class HfVit(WithPatches):
    classes = {"ViTForImageClassification": "sequence", "ViTModel": "embedding"}
    prefix = "vit"
    fixed_fields = _CLASSIC | {"family": "vit", "embedding_pooling": "first"}
    config_keys = (
        *_stack("", 768, 3072, 12, "gelu", 1e-12),
        ConfigKey("hidden_dropout_prob", "dropout", 0.0),
        ConfigKey("attention_probs_dropout_prob", "attention_dropout", 0.0),
        ConfigKey("image_size", "vit.table_size", 224),
        ConfigKey("patch_size", "vit.patch_size", 16),
        ImageProcessor("vit", "ViTImageProcessor", _HALVES | {"resample": 2}),
    )
    weights = {
        "patches/project": "embeddings.patch_embeddings.projection",
        "patches/class_token": Exact("embeddings.cls_token"),
        "patches/positions": Exact("embeddings.position_embeddings"),
        **in_layers("vision", "encoder.layer", _VIT_BLOCK),
        "vision/final_norm": "layernorm",
    }
    head_weights = {"sequence": {"classifier": "classifier"}}
    fixed_keys = {"num_channels": 3, "qkv_bias": True}
    ignored_keys: ClassVar[tuple[str, ...]] = ("encoder_stride", "pooler_output_size", "pooler_act")
    ignored_weights = ("pooler.dense.*",)

    def renamed_weights(self, model: ModelConfig) -> Table:
        projections = attention("attention", "q_proj", "k_proj", "v_proj", "o_proj")
        return in_layers(
            "vision", "layers", {**_VIT_BLOCK, **projections, **mlp("layernorm_after", "mlp.fc1", "mlp.fc2")}
        )


@register("hf_model", "clip")
class HfClip(WithPatches):
    classes = {"CLIPModel": "embedding"}
    prefix = "clip"
    fixed_fields = _CLASSIC | {
        "family": "dual_encoder",
        "embedding_pooling": "last",
        "dual_encoder.causal_text": True,
        "dual_encoder.patch_bias": False,
        "dual_encoder.encoder.embedding_norm": True,
    }
    config_keys = (
        SubConfig(
            "text_config",
            (
                *_stack("", 512, 2048, 8, "quick_gelu", 1e-5),
                ConfigKey("vocab_size", "vocab_size", 49408),
                ConfigKey("max_position_embeddings", "max_positions", 77),
                ConfigKey("attention_dropout", "attention_dropout", 0.0),
            ),
            ignored_keys=(*_OF_CLIP, "tie_word_embeddings"),
        ),
        _tower("dual_encoder", 768, 3072, 12, "quick_gelu", 1e-5, ignored_keys=_OF_CLIP),
        ConfigKey("projection_dim", "dual_encoder.embedding_dim", 512),
        ImageProcessor("dual_encoder", "CLIPImageProcessor", OF_OPENAI | {"resample": 3, "do_center_crop": True}),
    )
    weights = {
        **_CLIP_TOWER,
        "patches/class_token": Exact("vision_model.embeddings.class_embedding"),
        "vision/embedding_norm": "vision_model.pre_layrnorm",
        "embedding": "text_model.embeddings.token_embedding.weight",
        "decoder/position/table": "text_model.embeddings.position_embedding.weight",
        **in_layers("decoder", "text_model.encoder.layers", _CLIP_BLOCK),
        "decoder/final_norm": "text_model.final_layer_norm",
    }
    head_weights = {
        "embedding": {
            "text_projection": "text_projection",
            "image_projection": "visual_projection",
            "logit_scale": Exact("logit_scale"),
        }
    }
    ignored_keys = ("logit_scale_init_value", "initializer_factor")
    ignored_weights = ("*embeddings.position_ids",)

    def extra_config(self, model: ModelConfig, tokenizer: Tokenizer | None, hf_config: HfConfig) -> HfConfig:
        """They pool at the first end token or, if its id is 2, at the highest id. We pool at the last token."""
        if tokenizer is None:
            return {"text_config": hf_config["text_config"] | {"eos_token_id": hf_config.get("eos_token_id", 2)}}
        before, after, _ = tokenizer.template(False)
        if len(after) != 1 or after[0] in (*before, 2):
            raise UserError(
                "CLIP in transformers finds a text's end by a token that only closes texts, and whose id is not 2. This"
                " tokenizer has none. tokenizer.kind=wordpiece has."
            )
        ids = {"bos_token_id": tokenizer.bos, "eos_token_id": after[0], "pad_token_id": hf_config["pad_token_id"]}
        return {"text_config": hf_config["text_config"] | ids}


class ImageToken:
    keys = ("image_token_id",)

    def read(self, hf_config: HfConfig) -> Flat:
        return {"vision_language.image_token": hf_config.get("image_token_id") or 128257}

    def write(self, fields: Flat) -> HfConfig:
        return {"image_token_id": fields["vision_language.image_token"]}


@register("hf_model", "idefics3")
class Idefics3(WithPatches):
    classes = {"Idefics3ForConditionalGeneration": "vocabulary"}
    fixed_fields = Llama.fixed_fields | {"family": "vision_language", "vision_language.class_token": False}
    config_keys = (
        SubConfig(
            "text_config",
            Llama.config_keys,
            Llama.fixed_keys | {"qk_layer_norms": False, "use_resampler": False, "neftune_noise_alpha": 0},
            (*Llama.ignored_keys, "perceiver_config", "pixel_shuffle_factor"),
            model_type="llama",
        ),
        _tower(
            *("vision_language", 1152, 3072, 16, "gelu_pytorch_tanh", 1e-6),
            ignored_keys=("use_base_siglip", "max_image_size", "size"),
        ),
        ConfigKey("tie_word_embeddings", "tie_embeddings", False),
        ConfigKey("scale_factor", "vision_language.merge", 2),
        ImageToken(),
        ImageProcessor(
            "vision_language", "Idefics3ImageProcessor", _HALVES | {"resample": 1, "do_image_splitting": True}
        ),
    )
    weights = {
        **_CLIP_TOWER,
        "projector/out": "connector.modality_projection.proj",
        **{path: f"text_model.{name}" for path, name in Llama.weights.items()},
    }
    ignored_keys = ("vocab_size", "image_seq_len", "_pad_token_id")

    def extra_config(self, model: ModelConfig, tokenizer: Tokenizer | None, hf_config: HfConfig) -> HfConfig:
        processor = {"processor_class": "Idefics3Processor", "image_seq_len": getattr(model.family, "tile_tokens", 0)}
        template = {"chat_template.json": {"chat_template": tokenizer.chat_template}} if tokenizer else {}
        return {
            "processor_config.json": processor,
            "text_config": hf_config["text_config"] | {"model_type": "llama"},
        } | template
