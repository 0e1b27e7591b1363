"""Does it help to shrink what deeper layers read, as in LayerNorm Scaling (arXiv 2502.05795)?"""

from jaxformer import Experiment, grid, load_config, register
from jaxformer.layers.block import Block


@register("block", "norm_scaling")
class NormScaling(Block):
    """x + branch(norm(x) / sqrt(depth)), where the first layer's depth is 1."""

    def residual(self, module, name, x, branch, context):
        depth = context.layer_index + 1
        return x + branch(module.norm(x, f"{name}_norm") * depth**-0.5)


def get_experiment(steps=150):
    config = load_config(f"lm_tiny:layers=4,steps={steps}", {"imports": [__file__]})
    return Experiment(config, grid({"model.block": ["standard", "norm_scaling"]}))
