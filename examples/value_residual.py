"""Does it help every layer to see the first layer's values, as in ResFormer (arXiv 2410.17897)?"""

from jaxformer import Experiment, grid, load_config, register, setting
from jaxformer.layers.attention import AttentionKind


@register("attention", "value_residual")
class ValueResidual(AttentionKind):
    """Attention over (1 - share) v + share v_first, where v_first are the first layer's values."""

    share: float = setting(0.5, "Of the first layer's values.", minimum=0, maximum=1)

    def mix(self, module, inputs):
        context = inputs.context
        k, v = inputs.keys_values(inputs.source)
        if context.layer_index == 0:
            context.carry["first_values"] = v  # Later layers find what is put in the carry.
        mixed = (1 - self.share) * v + self.share * context.carry["first_values"]
        return super().mix(module, inputs._replace(keys_values=lambda _: (k, mixed)))


def get_experiment(steps=150):
    config = load_config(f"lm_tiny:steps={steps}", {"imports": [__file__]})
    return Experiment(config, grid({"model.attention": ["softmax", "value_residual"]}))
