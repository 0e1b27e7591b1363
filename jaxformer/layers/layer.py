"""One layer of a stack: the module that runs a block, and makes its parts."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from jaxformer.core.errors import UserError
from jaxformer.layers.attention import cross_attention
from jaxformer.layers.cache import with_state
from jaxformer.layers.config import StackConfig
from jaxformer.layers.context import Context, States
from jaxformer.layers.mlp import Bottleneck
from jaxformer.layers.norms import Normalize
from jaxformer.layers.scores import Scores, collecting, pooled
from jaxformer.parallel.mesh import constrain

# The forks of a layer's dropout for use within each part, and on its output.
_DROPOUT_FORKS = {"attention": (0, 1), "cross_attention": (2, 3), "feed_forward": (5, 4)}


class OptionModule(nn.Module):
    """Holds the weights that an option makes."""

    config: StackConfig

    @nn.compact
    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self, *arguments)


class Layer(nn.Module):
    is_layer = True
    config: StackConfig

    @nn.compact
    def __call__(self, x: States, context: Context) -> tuple[States, dict[str, Any], Scores]:
        """The carry and the scores are outputs, since nothing else leaves a remat or a scan."""
        context = dataclasses.replace(context, carry=dict(context.carry))
        with collecting(context.padding_mask) as scores:
            y = self.config.block(self, x, context)
        if context.memory is not None and not self.has_variable("params", "cross_attention"):
            raise UserError(
                f"model.block={self.config.block.option_name} never reads the encoder. Where context.memory is not"
                " None, add module.cross_attention(x, context) to the stream."
            )
        return constrain(y.astype(x.dtype), "batch", "length", "features"), context.carry, pooled(scores)

    @nn.nowrap
    def norm(self, x: States, name: str) -> States:
        return Normalize(self.config, name=name)(constrain(x, "batch", "length", "features"))

    @nn.nowrap
    def mixer(self, x: States, context: Context, name: str = "attention") -> States:
        mixer = self.config.attention

        def mix(module: OptionModule, x: States, context: Context) -> States:
            initial = mixer.init_state(self.config, len(x))
            return with_state(module, context, lambda state: mixer(module, x, context, state), initial)

        return self._branch(mix, x, context, name)

    @nn.nowrap
    def cross_attention(self, x: States, context: Context) -> States:
        return self._branch(cross_attention, x, context, "cross_attention")

    @nn.nowrap
    def mlp(self, x: States, context: Context, name: str = "feed_forward") -> States:
        return self._branch(self.config.mlp, x, context, name)

    @nn.nowrap
    def _branch(self, function: Callable[..., States], x: States, context: Context, name: str) -> States:
        number = zlib.crc32(name.encode()) >> 2
        within, after = map(context.dropout.fork, _DROPOUT_FORKS.get(name, (number, number + 1)))
        y = OptionModule(self.config, name=name)(function, x, dataclasses.replace(context, dropout=within)).astype(
            x.dtype
        )
        if self.config.adapter_size:
            y = Bottleneck(self.config, name=f"{name}_adapter")(y)
        return after(y)
