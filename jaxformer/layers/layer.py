"""One layer of a stack: the module that runs a block, and makes its parts."""

import dataclasses
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.errors
import flax.linen as nn

from jaxformer.core.errors import UserError
from jaxformer.layers.attention import cross_attention
from jaxformer.layers.cache import with_state
from jaxformer.layers.config import StackConfig
from jaxformer.layers.context import Context, States
from jaxformer.layers.linear import weight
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
            y = _like(x, self.config.block(self, x, context), f"model.block={self.config.block.option_name}")
        if context.memory is not None and not self.has_variable("params", "cross_attention"):
            raise UserError(
                f"model.block={self.config.block.option_name} never reads the encoder. Where context.memory is not"
                " None, add module.cross_attention(x, context) to the stream."
            )
        return constrain(y, "batch", "length", "features"), context.carry, pooled(scores)

    @nn.nowrap
    def norm(self, x: States, name: str) -> States:
        x = constrain(x, "batch", "length", "features")
        return Normalize(self.config, name=name)(x) if name != "attention_norm" or self.config.attention_norm else x

    @nn.nowrap
    def mixer(self, x: States, context: Context, name: str = "attention") -> States:
        mixer = self.config.attention

        def call(module: OptionModule, x: States, context: Context, state: Any) -> tuple[States, Any]:
            if not isinstance(result := mixer(module, x, context, state), tuple):
                raise UserError(
                    f"model.attention={mixer.option_name} must return (output, state). The state may be None."
                )
            return result

        def mix(module: OptionModule, x: States, context: Context) -> States:
            initial = mixer.init_state(self.config, len(x))
            return with_state(module, context, partial(call, module, x, context), initial)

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
        try:
            part = OptionModule(self.config, name=name)
        except flax.errors.NameInUseError:
            raise UserError(
                f"model.block={self.config.block.option_name} makes two parts called {name!r}. Give the second its own"
                ' name, as in module.mlp(x, context, name="second").'
            ) from None
        y = _like(x, part(function, x, dataclasses.replace(context, dropout=within)), "/".join((*self.path, name)))
        if self.config.adapter_size:
            y = Bottleneck(self.config, name=f"{name}_adapter")(y)
        if self.config.layer_scale is not None:
            y = (y * weight(self, f"{name}_scale", y.shape[-1:], mean=self.config.layer_scale)).astype(y.dtype)
        return after(y)


def _like(x: States, y: Any, maker: str) -> States:
    """y in the dtype of x. Another shape would broadcast into the residual stream unnoticed."""
    if (shape := getattr(y, "shape", type(y).__name__)) != x.shape:
        raise UserError(f"{maker} must return one array of its input's shape, {x.shape}, but it returned {shape}.")
    return y.astype(x.dtype)
