"""ViT, CLIP, and Idefics3, which SmolVLM is."""

from jaxformer.core.errors import UserError
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.architecture import (
    UNGATED,
    Architecture,
    HfConfig,
    Inner,
    Setting,
    Table,
    Whole,
    in_layers,
)
from jaxformer.pretrained.hf.llama import LLAMA
from jaxformer.pretrained.hf.preprocessing import ImageProcessor
from jaxformer.tokenization.tokenizer import Tokenizer

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_OF_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_CLIP_BLOCK = {
    "attention_norm": "layer_norm1",
    **{f"attention/{ours}": f"self_attn.{ours[0]}_proj" for ours in ("query", "key", "value")},
    "attention/out": "self_attn.out_proj",
    "feed_forward_norm": "layer_norm2",
    "feed_forward/up": "mlp.fc1",
    "feed_forward/down": "mlp.fc2",
}
_CLIP_TOWER: Table = {
    "patches/project": "vision_model.embeddings.patch_embedding",
    "patches/positions": "vision_model.embeddings.position_embedding.weight",
    **in_layers("vision", "vision_model.encoder.layers", _CLIP_BLOCK),
    "vision/final_norm": "vision_model.post_layernorm",
}


def _stack(prefix: str, width: int, hidden: int, heads: int, activation: str, eps: float) -> tuple[Setting, ...]:
    return (
        Setting("hidden_size", f"{prefix}width", width),
        Setting("intermediate_size", f"{prefix}mlp_dim", hidden),
        Setting("num_hidden_layers", f"{prefix}num_layers", 12),
        Setting("num_attention_heads", f"{prefix}num_heads", heads),
        Setting("hidden_act", f"{prefix}activation", activation, UNGATED | {"quick_gelu": "quick_gelu"}),
        Setting("layer_norm_eps", f"{prefix}norm_eps", eps),
    )


def _tower(family: str, *sizes: object, inert: tuple[str, ...]) -> Inner:
    settings = (
        *_stack(f"{family}.encoder.", *sizes),  # type: ignore[arg-type]
        Setting("attention_dropout", f"{family}.encoder.attention_dropout", 0.0),
        Setting("image_size", f"{family}.table_size", 224),
        Setting("patch_size", f"{family}.patch_size", 32),
    )
    return Inner("vision_config", settings, {"num_channels": 3}, (*inert, "tie_word_embeddings", "problem_type"))


def _stored_shape(path: str, shape: tuple[int, ...], model: ModelConfig) -> tuple[int, ...]:
    side, alone = getattr(model.family, "patch_size", 0), model.family.option_name == "vit"
    if path == "patches/project/kernel":
        return shape[0], 3, side, side
    if alone and path in ("patches/class_token", "patches/positions"):
        return (1, 1, *shape)[-3:]
    return () if path == "logit_scale" else shape


VIT = Architecture(
    "vit",
    "vit",
    {"ViTForImageClassification": "sequence", "ViTModel": "embedding"},
    fixed={"family": "vit", "position": "learned", "norm": "layernorm", "bias": True, "embedding_pooling": "first"},
    settings=(
        *_stack("", 768, 3072, 12, "gelu", 1e-12),
        Setting("hidden_dropout_prob", "dropout", 0.0),
        Setting("attention_probs_dropout_prob", "attention_dropout", 0.0),
        Setting("image_size", "vit.table_size", 224),
        Setting("patch_size", "vit.patch_size", 16),
        ImageProcessor("vit", "ViTImageProcessor", _HALVES | {"resample": 2}),
    ),
    body={
        "patches/project": "embeddings.patch_embeddings.projection",
        "patches/class_token": Whole("embeddings.cls_token"),
        "patches/positions": Whole("embeddings.position_embeddings"),
        **in_layers(
            "vision",
            "encoder.layer",
            {
                "attention_norm": "layernorm_before",
                **{f"attention/{name}": f"attention.attention.{name}" for name in ("query", "key", "value")},
                "attention/out": "attention.output.dense",
                "feed_forward_norm": "layernorm_after",
                "feed_forward/up": "intermediate.dense",
                "feed_forward/down": "output.dense",
            },
        ),
        "vision/final_norm": "layernorm",
    },
    heads={"sequence": {"classifier": "classifier"}},
    usual={"num_channels": 3, "qkv_bias": True},
    inert=("encoder_stride", "pooler_output_size", "pooler_act", "problem_type"),
    unused=("pooler.dense.*",),
    stored_shape=_stored_shape,
)


def _clip_ids(model: ModelConfig, tokenizer: Tokenizer | None, theirs: HfConfig) -> HfConfig:
    """They pool at the first end token or, if its id is 2, at the highest id. We pool at the last token."""
    if tokenizer is None:
        return {"text_config": theirs["text_config"] | {"eos_token_id": theirs.get("eos_token_id", 2)}}
    before, after, _ = tokenizer.template(False)
    if len(after) != 1 or after[0] in (*before, 2):
        raise UserError(
            "CLIP in transformers finds a text's end by a token that only closes texts, and whose id is not 2. This"
            " tokenizer has none. tokenizer.kind=wordpiece has."
        )
    ids = {"bos_token_id": tokenizer.bos, "eos_token_id": after[0], "pad_token_id": theirs["pad_token_id"]}
    return {"text_config": theirs["text_config"] | ids}


_OF_CLIP = ("projection_dim", "initializer_factor", "dropout")
CLIP = Architecture(
    "clip",
    "clip",
    {"CLIPModel": "embedding"},
    fixed={
        "family": "dual_encoder",
        "position": "learned",
        "norm": "layernorm",
        "bias": True,
        "embedding_pooling": "last",
        "dual_encoder.causal_text": True,
        "dual_encoder.patch_bias": False,
        "dual_encoder.encoder.embedding_norm": True,
    },
    settings=(
        Inner(
            "text_config",
            (
                *_stack("", 512, 2048, 8, "quick_gelu", 1e-5),
                Setting("vocab_size", "vocab_size", 49408),
                Setting("max_position_embeddings", "max_positions", 77),
                Setting("attention_dropout", "attention_dropout", 0.0),
            ),
            inert=(*_OF_CLIP, "tie_word_embeddings", "problem_type"),
        ),
        _tower("dual_encoder", 768, 3072, 12, "quick_gelu", 1e-5, inert=_OF_CLIP),
        Setting("projection_dim", "dual_encoder.embedding_dim", 512),
        ImageProcessor("dual_encoder", "CLIPImageProcessor", _OF_OPENAI | {"resample": 3, "do_center_crop": True}),
    ),
    body={
        **_CLIP_TOWER,
        "patches/class_token": Whole("vision_model.embeddings.class_embedding"),
        "vision/embedding_norm": "vision_model.pre_layrnorm",
        "embedding": "text_model.embeddings.token_embedding.weight",
        "decoder/position/table": "text_model.embeddings.position_embedding.weight",
        **in_layers("decoder", "text_model.encoder.layers", _CLIP_BLOCK),
        "decoder/final_norm": "text_model.final_layer_norm",
    },
    heads={
        "embedding": {
            "text_projection": "text_projection",
            "image_projection": "visual_projection",
            "logit_scale": Whole("logit_scale"),
        }
    },
    inert=("logit_scale_init_value", "initializer_factor"),
    unused=("*embeddings.position_ids",),
    stored_shape=_stored_shape,
    of_tokenizer=_clip_ids,
)


def _idefics_files(model: ModelConfig, tokenizer: Tokenizer | None, theirs: HfConfig) -> HfConfig:
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": getattr(model.family, "tile_tokens", 0)}
    template = {"chat_template.json": {"chat_template": tokenizer.chat_template}} if tokenizer else {}
    return {
        "processor_config.json": processor,
        "text_config": theirs["text_config"] | {"model_type": "llama"},
    } | template


class ImageToken:
    keys = ("image_token_id",)

    def read(self, theirs: HfConfig) -> HfConfig:
        return {"vision_language.image_token": theirs.get("image_token_id") or 128257}

    def write(self, ours: HfConfig) -> HfConfig:
        return {"image_token_id": ours["vision_language.image_token"]}


IDEFICS3 = Architecture(
    "idefics3",
    "model",
    {"Idefics3ForConditionalGeneration": "vocabulary"},
    fixed=LLAMA.fixed | {"family": "vision_language", "vision_language.class_token": False},
    settings=(
        Inner(
            "text_config",
            LLAMA.settings,
            LLAMA.usual | {"qk_layer_norms": False, "use_resampler": False, "neftune_noise_alpha": 0},
            (*LLAMA.inert, "_flash_attn_2_enabled", "perceiver_config", "pixel_shuffle_factor", "problem_type"),
            kinds=("llama",),
        ),
        _tower(
            *("vision_language", 1152, 3072, 16, "gelu_pytorch_tanh", 1e-6),
            inert=("use_base_siglip", "max_image_size", "size"),
        ),
        Setting("tie_word_embeddings", "tie_embeddings", False),
        Setting("scale_factor", "vision_language.merge", 2),
        ImageToken(),
        ImageProcessor(
            "vision_language", "Idefics3ImageProcessor", _HALVES | {"resample": 1, "do_image_splitting": True}
        ),
    ),
    body={
        **_CLIP_TOWER,
        "projector/out": "connector.modality_projection.proj",
        **{ours: f"text_model.{theirs}" for ours, theirs in LLAMA.body.items()},
    },
    heads={"vocabulary": {"readout": "lm_head"}},
    inert=("vocab_size", "image_seq_len", "_pad_token_id"),
    stored_shape=_stored_shape,
    of_tokenizer=_idefics_files,
)
ARCHITECTURES = VIT, CLIP, IDEFICS3
