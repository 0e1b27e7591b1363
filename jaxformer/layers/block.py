"""Blocks: how a layer wires its mixer, its MLP and its norms into the residual stream."""

from collections.abc import Callable
from typing import Any

from jaxformer.core.registry import Option, register
from jaxformer.layers.context import Context, States


class Block(Option):
    """`module` is the `Layer`, whose methods make the parts that the config chooses."""

    def __call__(self, module: Any, x: States, context: Context) -> States:
        if module.config.attention.option_name != "none":
            x = self.residual(module, "attention", x, lambda h: module.mixer(h, context), context)
        if context.memory is not None:
            x = self.residual(module, "cross_attention", x, lambda h: module.cross_attention(h, context), context)
        if module.config.mlp.option_name != "none":
            x = self.residual(module, "feed_forward", x, lambda h: module.mlp(h, context), context)
        return x

    def residual(
        self, module: Any, name: str, x: States, branch: Callable[[States], States], context: Context
    ) -> States:
        """Adds one branch to the stream."""
        if module.config.norm_placement == "post":
            return module.norm(x + branch(x), f"{name}_norm")
        return x + branch(module.norm(x, f"{name}_norm"))

    def ends_in_norm(self, config: Any) -> bool:
        """Whether its output is normalised already, so that the stack needs no final norm."""
        is_standard = (type(self).__call__, type(self).residual) == (Block.__call__, Block.residual)
        return is_standard and config.norm_placement == "post"


@register("block", "standard")
class StandardBlock(Block):
    """The mixer, cross-attention if there is an encoder, then the MLP, each a residual branch with one norm."""
