"""A stack of blocks with its positions and final norm, unrolled or scanned over the same per-layer weights."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from operator import itemgetter
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformer.core.errors import UserError, warn_once
from jaxformer.core.registry import is_builtin
from jaxformer.kernels.call import Bias, DistanceBias
from jaxformer.kernels.flash import ATTENTION_RESULT
from jaxformer.kernels.flops import is_counting
from jaxformer.layers.attention import AttentionKind
from jaxformer.layers.config import StackConfig
from jaxformer.layers.context import Context, NeedsUnrolling, States
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.layer import Layer
from jaxformer.layers.norms import Normalize
from jaxformer.layers.positions import Positions
from jaxformer.layers.scores import Scores, pooled
from jaxformer.layers.value_residuals import FIRST_VALUES
from jaxformer.parallel.mesh import constrain

logger = logging.getLogger(__name__)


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


def _scan_start(layers: Sequence[StackConfig]) -> int:
    """The first place of a loop. The group that makes the first values of `value_residuals` runs before it."""
    with_values = (layer.value_residuals and isinstance(layer.attention, AttentionKind) for layer in layers)
    first, period = next(itertools.compress(itertools.count(), with_values), None), repeating_period(layers)
    return 0 if first is None else first - first % period + period


def _bias(scheme: Positions, length: int, context: Context, by_distance: bool) -> Bias | None:
    """Within a packed document, places in the row are as far apart as positions are."""
    if by_distance and not context.decoding:
        bias = scheme("bias", jnp.arange(1 - length, length)[None])
        return None if bias is None else DistanceBias(bias[:, 0])
    places = jnp.arange(length)
    bias = scheme("bias", jnp.arange(context.max_cache_len)[None] if context.decoding else places[:, None] - places)
    return None if bias is None else bias[None]


class Stack(nn.Module):
    config: StackConfig
    max_length: int
    order: tuple[int, ...] | None = None  # The layers to run. One that is listed twice shares its weights.
    calls: Iterator[int] = field(default_factory=itertools.count, repr=False)  # Each forward pass makes a new stack.

    @nn.compact
    def __call__(self, x: States, context: Context, dropout: Dropout) -> tuple[States, Scores]:
        config, layers = self.config, self.config.layers
        order = self.order or tuple(range(len(layers)))
        if unknown := set(order) - set(range(len(layers))):
            raise UserError(f"layer_order names layer {min(unknown)}, but model.num_layers is {len(layers)}.")
        if earlier_calls := next(self.calls):  # Or a family that loops would draw the same masks in each round.
            dropout = dropout.fork(len(order) + earlier_calls)
        # FLOPs are those of the shortcut, so that a verified model and an unverified one count alike.
        output_positions = context.output_positions if config.allows("output_positions") or is_counting() else None
        context = replace(context, max_length=self.max_length, output_positions=None, dropout=dropout)
        x = Positions(config, self.max_length, context.causal, name="position")("embed", x, context.positions)
        if config.embedding_norm:
            x = Normalize(config, name="embedding_norm")(x)
        x = constrain(dropout.fork(len(order))(x).astype(config.dtype), "batch", "length", "features")
        biases = self._biases(x.shape[1], context)

        layer_class = Layer if config.remat == "none" or context.cache else self._rematerialised(scanned=False)
        modules = {index: layer_class(layers[index], name=f"layer_{index}") for index in set(order)}
        scan_start = _scan_start([layers[index] for index in order])
        scores: list[Scores] = []
        for place, index in enumerate(order):
            if place == scan_start and (scanned := self._scanned(order[place:], place, x, context, biases)):
                x, scores = scanned[0], scores + scanned[1]
                break
            last = output_positions if place == len(order) - 1 else None
            here = replace(context, place=place, bias=biases[index], dropout=dropout.fork(place), output_positions=last)
            x, carry, of_layer = modules[index](x, here)
            context, scores = replace(context, carry=carry), [*scores, of_layer]

        if not layers[order[-1]].block.ends_in_norm(config):
            x = Normalize(config, name="final_norm")(x)
        return x, pooled(of_layer.of_layer(place) for place, of_layer in enumerate(scores))

    @nn.nowrap
    def _rematerialised(self, scanned: bool) -> Any:
        return nn.remat(Layer, policy=_KEPT_FOR_BACKWARD[self.config.remat], prevent_cse=not scanned)

    @nn.nowrap
    def _biases(self, length: int, context: Context) -> list[Bias | None]:
        """Each layer's position bias. Layers with the same scheme and heads share one, and its weights."""
        causal, layers = context.causal and context.prefix is None, self.config.layers
        takes_diagonals = all(layer.attention.takes_distance_bias for layer in layers)
        shared: dict[Any, Bias | None] = {}
        for layer in layers:
            if (layer.position, layer.num_heads) not in shared:
                scheme = Positions(layer, self.max_length, causal, name=f"position_bias_{len(shared)}")
                # If a scheme looks only at distances, one row of them tells all.
                by_distance = is_builtin(type(layer.position)) or self.config.allows("distance_bias")
                shared[layer.position, layer.num_heads] = _bias(
                    scheme, length, context, takes_diagonals and by_distance
                )
        return [shared[layer.position, layer.num_heads] for layer in layers]

    @nn.nowrap
    def _scanned(
        self, order: Sequence[int], start: int, x: States, context: Context, biases: list[Bias | None]
    ) -> tuple[States, list[Scores]] | None:
        """The layers from place `start` on, `order`, in a loop, if they repeat and the config asks for that.

        Weights are stacked here and nowhere else, so checkpoints and optimizers see them layer by layer.
        """
        if not self.config.scan_layers or self.is_initializing() or context.cache:
            return None
        layers, names = self.config.layers, [f"layer_{index}" for index in order]
        variables = [{kind: tree[name] for kind, tree in self.variables.items() if name in tree} for name in names]
        # Only some layers may have a low-rank update.
        period = repeating_period([(layers[i], jax.tree.map(jnp.shape, variables[p])) for p, i in enumerate(order)])
        if period == len(order):
            return None

        def run_group(x: States, group: tuple[Array, list[Any]]) -> tuple[States, list[Scores]]:
            (first, of_group), scores = group, []
            for offset, index in enumerate(order[:period]):
                # In unrolled layers XLA repeats elementwise work where that saves memory. A loop would keep it all.
                layer = self._rematerialised(scanned=True)(layers[index], parent=None)
                here = replace(context, place=None, bias=biases[index], dropout=context.dropout.fork(first + offset))
                x, carry, of_layer = layer.apply(of_group[offset], x, here)
                if carry.keys() - (context.carry.keys() & {FIRST_VALUES}):
                    raise NeedsUnrolling
                scores.append(of_layer)
            return x, scores

        starts = range(0, len(order), period)
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(variables[i : i + period] for i in starts))
        try:
            x, scores = jax.lax.scan(run_group, x, (jnp.asarray([start + place for place in starts]), stacked))
        except NeedsUnrolling:
            warn_once(logger, "A layer uses its index or the carry, so model.scan_layers has no effect.")
            return None
        by_place = (jax.tree.map(itemgetter(i // period), scores[i % period]) for i in range(len(order)))
        return x, [of_layer.within(*self.path, name) for of_layer, name in zip(by_place, names, strict=True)]
