"""Does a second norm, on each branch's output, help, as in Gemma 2 (arXiv 2408.00118)?"""

from jaxformer import Experiment, grid, load_config, register
from jaxformer.layers.block import Block


@register("block", "sandwich")
class Sandwich(Block):
    """x + norm(branch(norm(x)))"""

    def residual(self, module, name, x, branch, context):
        y = branch(module.norm(x, f"{name}_norm"))
        return x + module.norm(y, f"{name}_output_norm")


def get_experiment(steps=150):
    config = load_config(f"lm_tiny:steps={steps}", {"imports": [__file__]})
    return Experiment(config, grid({"model.block": ["standard", "sandwich"]}))
