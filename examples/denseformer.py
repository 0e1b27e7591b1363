"""Does it help every layer to see the outputs of all earlier ones, as in DenseFormer (arXiv 2402.02622)?"""

from jaxformer import Experiment, grid, load_config, register, setting
from jaxformer.layers.block import Block
from jaxformer.layers.linear import weight


@register("block", "denseformer")
class DenseFormer(Block):
    """A trained sum of this block's output, the earlier blocks' and the embeddings. At first it is this block's."""

    dilation: int = setting(1, "The sum takes every such output, counted back from this block's.", minimum=1)

    def __call__(self, module, x, context):
        y, depth = super().__call__(module, x, context), context.layer_index + 1
        context.carry.setdefault("output_0", x)  # Later layers find what is put in the carry.
        context.carry[f"output_{depth}"] = y
        outputs = [context.carry[f"output_{earlier}"] for earlier in range(depth, -1, -self.dilation)]
        shares = weight(module, "shares", (len(outputs),))
        return y + sum(share * output for share, output in zip(shares, outputs, strict=True))


def get_experiment(steps=150):
    config = load_config(f"lm_tiny:layers=4,steps={steps}", {"imports": [__file__]})
    return Experiment(config, grid({"model.block": ["standard", "denseformer"]}))
