"""A stack of blocks with its positions and final norm, unrolled or scanned over the same per-layer weights."""

import dataclasses
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformer.core.registry import can_cache
from jaxformer.kernels.call import Bias, DistanceBias
from jaxformer.kernels.flash import ATTENTION_RESULT
from jaxformer.layers.block import Block
from jaxformer.layers.context import Context
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.norms import Normalize
from jaxformer.layers.positions import Positions
from jaxformer.layers.scores import Scores, pooled
from jaxformer.models.config import ModelConfig
from jaxformer.parallel.mesh import constrain


def _is_costly(primitive: Any, *operands: Any, **params: Any) -> bool:
    """Matmuls, and the results of attention and of other kernels, which unlike elementwise work come in several."""
    policies = jax.checkpoint_policies
    costly = policies.save_from_both_policies(policies.dots_saveable, policies.save_only_these_names(ATTENTION_RESULT))
    is_kernel = primitive.multiple_results and primitive.name != "custom_jvp_call"  # That one is such as ReLU.
    return is_kernel or costly(primitive, *operands, **params)


_KEPT_FOR_BACKWARD = {
    "none": _is_costly,
    "matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


def repeating_period(layers: Sequence[Any]) -> int:
    """The size of the smallest group of layers that the stack repeats: all of them if nothing repeats."""
    sizes = (size for size in range(1, len(layers) + 1) if len(layers) % size == 0)
    return next(size for size in sizes if layers[size:] == layers[:-size])


def _bias(scheme: Positions, length: int, context: Context, by_distance: bool) -> Bias | None:
    """Within a packed document, places in the row are as far apart as positions are."""
    if by_distance and not context.stepping:
        bias = scheme("bias", jnp.arange(1 - length, length)[None])
        return None if bias is None else DistanceBias(bias[:, 0])
    places = jnp.arange(length)
    bias = scheme("bias", jnp.arange(context.max_cache_len)[None] if context.stepping else places[:, None] - places)
    return None if bias is None else bias[None]


class Stack(nn.Module):
    config: ModelConfig
    max_length: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length width"], context: Context, dropout: Dropout
    ) -> tuple[Float[Array, "batch length width"], Scores]:
        config, layers = self.config, self.config.layers
        wanted, context = (
            context.output_positions,
            dataclasses.replace(context, max_length=self.max_length, output_positions=None),
        )
        if context.padding_mask is None and context.segment_ids is not None:
            context = dataclasses.replace(context, padding_mask=context.segment_ids != 0)
        x = Positions(config, self.max_length, context.causal, name="position")("embed", x, context.positions)
        if config.embedding_norm:
            x = Normalize(config, name="embedding_norm")(x)
        x = constrain(dropout.fork(len(layers))(x).astype(config.dtype), "batch", "length", "features")
        biases = self._biases(x.shape[1], context)

        period = len(layers)
        if config.scan_layers and not (self.is_initializing() or context.max_cache_len):
            # Only some layers may have a low-rank update.
            shapes = [jax.tree.map(jnp.shape, self._variables_of(index)) for index in range(len(layers))]
            period = repeating_period(list(zip(layers, shapes, strict=True)))
        if period < len(layers):
            x, scores = self._scanned(period, x, context, biases, dropout)
        else:
            scores = []
            for index, layer in enumerate(layers):
                own = dataclasses.replace(context, output_positions=wanted) if index == len(layers) - 1 else context
                x, seen = self._block_class()(layer, name=f"layer_{index}")(x, own, biases[index], dropout.fork(index))
                scores.append(seen)

        if config.norm_placement == "pre":
            x = Normalize(config, name="final_norm")(x)
        return x, pooled(seen.of_layer(index) for index, seen in enumerate(scores))

    @nn.nowrap
    def _block_class(self, scanned: bool = False) -> Any:
        # In unrolled layers XLA repeats elementwise work where that saves memory. A loop would keep every result.
        if self.config.remat == "none" and not scanned:
            return Block
        return nn.remat(Block, policy=_KEPT_FOR_BACKWARD[self.config.remat], prevent_cse=not scanned)

    @nn.nowrap
    def _biases(self, length: int, context: Context) -> list[Bias | None]:
        """Each layer's position bias. Layers with the same scheme and heads share one, and its weights."""
        causal, layers = context.causal and context.prefix is None, self.config.layers
        takes_diagonals = all(layer.attention.takes_distance_bias for layer in layers)
        shared: dict[Any, Bias | None] = {}
        for layer in self.config.layers:
            if (layer.position, layer.num_heads) not in shared:
                scheme = Positions(layer, self.max_length, causal, name=f"position_bias_{len(shared)}")
                # A scheme that can use the cache looks only at distances, so one row of them tells all.
                by_distance = takes_diagonals and can_cache(type(layer.position))
                shared[layer.position, layer.num_heads] = _bias(scheme, length, context, by_distance)
        return [shared[layer.position, layer.num_heads] for layer in self.config.layers]

    @nn.nowrap
    def _variables_of(self, index: int) -> dict[str, Any]:
        name = f"layer_{index}"
        return {collection: tree[name] for collection, tree in self.variables.items() if name in tree}

    @nn.nowrap
    def _scanned(
        self, period: int, x: Array, context: Context, biases: list[Bias | None], dropout: Dropout
    ) -> tuple[Array, list[Scores]]:
        """Weights are stacked here and nowhere else, so checkpoints and optimizers see them layer by layer."""
        layers = self.config.layers

        def run_group(x: Array, group: tuple[Array, list[Any]]) -> tuple[Array, list[Scores]]:
            first, variables = group
            scores = []
            for offset in range(period):
                block = self._block_class(scanned=True)(layers[offset], parent=None)
                x, seen = block.apply(variables[offset], x, context, biases[offset], dropout.fork(first + offset))
                scores.append(seen)
            return x, scores

        starts = range(0, len(layers), period)
        groups = [[self._variables_of(first + offset) for offset in range(period)] for first in starts]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *groups)
        x, scores = jax.lax.scan(run_group, x, (jnp.asarray(starts), stacked))
        return x, [jax.tree.map(itemgetter(i // period), scores[i % period]) for i in range(len(layers))]
