"""The model type that an export has. One fits if reading our own description back gives our model."""

import dataclasses

from jaxformer.core import registry
from jaxformer.core.errors import UserError
from jaxformer.core.validate import Flat
from jaxformer.models.config import EMBEDDING_DEFAULTS, ModelConfig
from jaxformer.models.fields import model_config, model_fields
from jaxformer.models.transformers import Decoder
from jaxformer.parallel.config import Precision
from jaxformer.pretrained.hf.attention_direction import can_see_all
from jaxformer.pretrained.hf.hf_model import HfModel
from jaxformer.pretrained.hf.importing import under_model
from jaxformer.pretrained.hf.keys import HfConfig

# Where several types fit, these come first, since most tools read them. Then come the user's, and then our others.
_COMMON = (
    *("bert", "clip", "distilbert", "gpt2", "idefics3", "llama", "mistral", "mixtral", "qwen2", "roberta", "t5"),
    *("vit", "whisper", "xlm-roberta"),
)
_OF_TRAINING = ("pretrained", "labels", "dropout", "attention_dropout", "balance_loss", "router_z_loss")
_OF_EXPERTS = (
    *("experts_per_token", "capacity_factor", "normalize_gates", "routed_scale", "router", "expert_balancing"),
    *("shared_experts", "shared_expert_dim", "shared_expert_gate"),
)
_OF_HEADS = {
    "vocabulary": ("tie_embeddings", "scale_readout", "readout_transform", "readout_bias", "logit_softcap"),
    "sequence": ("pooling", "pooler"),
}
_ELSEWHERE = (
    *("layer_overrides", "full_attention_every", "no_position_every", "local_rotary_base"),
    *("start_token", "embedding_pooling", "unit_embeddings", *EMBEDDING_DEFAULTS, "multi_label"),
)
_MAY_DIFFER = (
    "dual_encoder.temperature",  # It is a first value.
    "longrope.short_factors",  # They are written as they are, unless the model does not use them.
)


def choose(model: ModelConfig, pad: int | None, preferred: str | None) -> tuple[HfModel, HfConfig]:
    """The model type that describes the model exactly, with its config."""
    if model.family.option_name == "prefix_decoder" and can_see_all(model):
        hf_model, hf_config = choose(dataclasses.replace(model, family=Decoder()), pad, preferred)
        return hf_model, hf_config | {"is_causal": False}
    fields, obstacles = _explicit(model) | {"layers": [_explicit(layer) for layer in model.layers]}, {}
    known = registry.options("hf_model")
    for name in sorted(
        known, key=lambda name: (name != preferred, name not in _COMMON, registry.is_builtin(known[name]))
    ):
        hf_model = known[name]()
        family = hf_model.fixed_fields.get("family", "decoder")
        is_candidate = name == preferred or not hf_model.exported_as  # An adapter must have its base's names.
        if is_candidate and family == fields["family"] and model.head in hf_model.classes.values():
            hf_config = hf_model.write(fields, pad)
            obstacles[name] = found = _differences(model, hf_model, hf_config)
            if not found:
                return hf_model, hf_config
    if not obstacles:
        raise UserError(f"transformers has no counterpart of model.family={fields['family']} with a {model.head} head.")
    nearest = min(obstacles, key=lambda name: len(obstacles[name]))
    raise UserError(
        f"transformers has no counterpart of this architecture. The nearest is {nearest}, which these options prevent:"
        + "".join(f"\n  {line}" for line in obstacles[nearest])
        + "\nIf jaxformer lacks the type that fits, register an hf_model, and name its file in --config.imports."
    )


def _explicit(model: ModelConfig) -> Flat:
    """The fields under `model`, with each default that depends on others worked out."""
    model = model.attention.explicit(dataclasses.replace(model, family=model.family.explicit(model)))
    flat = {path.removeprefix("model."): value for path, value in model_fields(model).items()}
    flat |= {"num_kv_heads": model.kv_heads, "head_dim": model.head_size, "mlp_dim": model.mlp_size}
    flat |= {"pooling": model.pooling or model.family.pooling, "qkv_bias": model.qkv_bias and not model.bias}
    flat |= {"readout_bias": model.has_readout_bias}
    flat |= {"shared_expert_dim": model.shared_expert_dim or model.mlp_size} if model.shared_experts else {}
    flat |= {"normalize_gates": model.normalize_gates and model.experts_per_token > 1}
    return flat | {"encoder_layers": model.encoder_layers or model.num_layers}


def _differences(model: ModelConfig, hf_model: HfModel, hf_config: HfConfig) -> list[str]:
    try:
        read_back = model_config(under_model(hf_model.read(hf_config)), model.head)
    except UserError as error:
        return [str(error)] * len(_explicit(model))  # Never the nearest, if there is another.
    ignored = {*_OF_TRAINING, *Precision._fields, *_ELSEWHERE, "init", model.init.option_name}
    ignored |= {name for head, names in _OF_HEADS.items() if head != model.head for name in names}
    ignored |= {"classifier_transform"} if model.head in ("vocabulary", "embedding") else set()
    if model.family.modality == "image":  # No other file says how these pool.
        ignored -= {"embedding_pooling"} if model.head == "embedding" else set()
        ignored |= set() if model.family.takes_text_alone else {"vocab_size"}
    lines = []
    for layer, other in zip(model.layers, read_back.layers, strict=False):
        fields, read = _explicit(layer), _explicit(other)
        skipped = ignored | set(_OF_EXPERTS if layer.num_experts == 1 else ())
        skipped |= {"mlp_dim", "activation"} if layer.mlp.option_name == "none" else set()
        if read["max_positions"] is None:
            skipped.add("max_positions")
        for path in (path for path in fields if read.get(path, fields[path]) != fields[path]):
            if path.partition(".")[0] not in skipped and path not in _MAY_DIFFER:
                lines.append(f"model.{path}={fields[path]}, where it has {read[path]}")
    if model.head == "vocabulary" and hf_model.head_activation not in (None, model.activation.option_name):
        lines.append(f"model.activation={model.activation.option_name}, where its head has {hf_model.head_activation}")
    if model.family.option_name == "encoder" and not model.token_types and "token_types" in hf_model.weights:
        lines.append("model.token_types=0, where it has at least 1")
    return list(dict.fromkeys(lines))
