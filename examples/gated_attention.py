"""Does a gate on attention's output help, as in Qwen3-Next (arXiv 2505.06708)?"""

import jax

from jaxformer import Experiment, grid, load_config, log_scalar, register
from jaxformer.layers.attention import AttentionKind
from jaxformer.layers.linear import Linear


@register("attention", "gated")
class Gated(AttentionKind):
    """out(sigmoid(gate(x)) * softmax(q k^T) v), with a gate for each feature of each head."""

    def mix(self, module, inputs):
        heads, scores = super().mix(module, inputs)  # [batch, length, heads, dim]
        config, x = module.config, inputs.source
        gate = jax.nn.sigmoid(Linear(config, config.width, config.num_heads * config.head_size, name="gate")(x))
        log_scalar("gate", gate)
        return heads * gate.reshape(heads.shape), scores


def get_experiment(steps=150):
    config = load_config(f"lm_tiny:steps={steps}", {"imports": [__file__]})
    return Experiment(config, grid({"model.attention": ["softmax", "gated"]}))
