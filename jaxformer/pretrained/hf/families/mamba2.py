"""Mamba-2, and the names that it shares with Qwen3-Next."""

import math

from jaxformer.core.registry import register
from jaxformer.core.validate import Flat
from jaxformer.layers.attention_kinds.recurrent import Recurrent
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.hf_model import HfModel
from jaxformer.pretrained.hf.keys import ConfigKey, HfConfig, unsupported
from jaxformer.pretrained.hf.names import Exact, Table, fused, in_layers


def fused_in_mixer(name: str, sizes: dict[str, int], groups: int = 1) -> Table:
    return fused(name, [f"attention/{path}" for path in sizes], list(sizes.values()), groups)


def recurrence(module: str, convolved: dict[str, int]) -> Table:
    """What follows the input projections. transformers has one convolution, over features of these sizes."""
    return {
        **fused_in_mixer(f"{module}.conv1d", {f"{name}_conv": size for name, size in convolved.items()}),
        "attention/log_rate": Exact(f"{module}.A_log"),
        "attention/step_bias": Exact(f"{module}.dt_bias"),
        "attention/norm_scale": f"{module}.norm.weight",
        "attention/out": f"{module}.out_proj",
    }


class WithConvolutions(HfModel):
    def stored_shape(self, path: str, shape: tuple[int, ...], model: ModelConfig) -> tuple[int, ...]:
        return (shape[0], 1, shape[1]) if path.endswith("_conv/kernel") else shape


class UnlimitedSteps:
    keys = ("time_step_limit",)

    def read(self, hf_config: HfConfig) -> Flat:
        # transformers 4 writes a bare Infinity, which is not JSON, and transformers 5 tags it.
        if (limit := hf_config.get("time_step_limit")) not in (None, [0, math.inf], [0, {"__float__": "Infinity"}]):
            raise unsupported("time_step_limit", limit, [0, math.inf])
        return {}

    def write(self, fields: Flat) -> HfConfig:
        return {}


@register("hf_model", "mamba2")
class Mamba2(WithConvolutions):
    classes = {"Mamba2ForCausalLM": "vocabulary", "Mamba2Model": "embedding"}
    config_keys = (
        ConfigKey("vocab_size", "vocab_size", 32768),
        ConfigKey("hidden_size", "width", 4096),
        ConfigKey("num_hidden_layers", "num_layers", 64),
        ConfigKey("num_heads", "num_heads", 128),
        ConfigKey("head_dim", "head_dim", 64),
        ConfigKey("expand", "mamba2.expand", 2),
        ConfigKey("state_size", "mamba2.state_size", 128),
        ConfigKey("n_groups", "mamba2.groups", 8),
        ConfigKey("conv_kernel", "mamba2.conv_size", 4),
        ConfigKey("use_conv_bias", "mamba2.conv_bias", True),
        ConfigKey("use_bias", "bias", False),
        ConfigKey("layer_norm_epsilon", "norm_eps", 1e-5),
        ConfigKey("tie_word_embeddings", "tie_embeddings", False),
        ConfigKey("initializer_range", "normal.std", 0.1),
        UnlimitedSteps(),
    )
    fixed_fields = {"family": "decoder", "attention": "mamba2", "mlp": "none", "position": "none", "norm": "rmsnorm"}
    fixed_keys = {"hidden_act": "silu"}
    ignored_keys = (
        *("chunk_size", "residual_in_fp32"),  # They change only the rounding.
        *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),  # Of the first weights.
        *("time_step_rank", "time_step_scale", "time_step_init_scheme", "intermediate_size"),
        *("norm_before_gate", "rms_norm"),
    )
    weights = {"embedding": "embeddings.weight", "decoder/final_norm": "norm_f"}
    prefix = "backbone"
    copies = {"embedding.weight": "embeddings.weight"}  # As the authors' own code names it.
    peft_refuses = ("out_proj",)

    def layer_weights(self, layer: ModelConfig) -> Table:
        assert isinstance(layer.attention, Recurrent)
        heads, key_dim, value_dim, groups = layer.attention.sizes(layer)
        convolved = {"value": heads * value_dim, "key": groups * key_dim, "query": groups * key_dim}
        block = {
            "attention_norm": "norm",
            **fused_in_mixer("mixer.in_proj", {"gate": heads * value_dim, **convolved, "step": heads}),
            "attention/skip": Exact("mixer.D"),
            **recurrence("mixer", convolved),
        }
        return in_layers("decoder", "layers", block)
