"""Multi-head, grouped-query and multi-query attention, over the input itself or over another sequence."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformer.core.registry import Option, register
from jaxformer.kernels import dispatch
from jaxformer.kernels.blockwise import largest_logit
from jaxformer.kernels.call import AttentionCall, Bias, DistanceBias, Mask
from jaxformer.kernels.step_attention import step_attention
from jaxformer.layers.cache import KVCache, of_source, remember
from jaxformer.layers.context import Context
from jaxformer.layers.dropout import Dropout
from jaxformer.layers.linear import Linear, weight
from jaxformer.layers.norms import Normalize
from jaxformer.layers.precast import precast
from jaxformer.layers.scores import Scores
from jaxformer.models.config import ModelConfig
from jaxformer.parallel.mesh import constrain

PREFIX_STD = 0.02

Heads = Float[Array, "batch length heads dim"]
Projections = tuple[Callable[[Array], Heads], Callable[[Array], tuple[Heads, Heads]]]


class Inputs(NamedTuple):
    """What a kind of attention mixes. Queries and keys are normalised, if the config says so, but not yet rotated."""

    q: Heads
    source: Float[Array, "batch keys width"]
    keys_values: Callable[[Array], tuple[Heads, Heads]]  # Of the source.
    context: Context
    bias: Any  # None, [1, heads, length, length] or a DistanceBias. In a step of generation, one row: by distance.
    dropout: Dropout
    project: Any = None  # The second of the kind's own `projections`.


class AttentionKind(Option):
    """Softmax attention. Another kind overrides how heads are made, or how they are mixed."""

    has_prefix: ClassVar[bool] = True  # Whether it honours `Context.prefix`.

    @property
    def goes_by_mask(self) -> bool:
        """Whether the mask alone decides what a token sees, wherever in a row its text starts."""
        return type(self).mix is AttentionKind.mix

    @property
    def takes_distance_bias(self) -> bool:
        """Whether `Inputs.bias` may be a `DistanceBias`. Otherwise it is the whole matrix."""
        return self.goes_by_mask

    def projections(self, config: ModelConfig, source_width: int) -> Projections:
        """The functions that give queries, and keys with values."""
        query = to_heads(config, "query", config.width, config.num_heads)
        key, value = (to_heads(config, name, source_width, config.kv_heads) for name in ("key", "value"))
        return query, lambda source: (key(source), value(source))

    def rotate(self, config: ModelConfig, x: Heads, positions: Array) -> Heads:
        return config.position.rotate(x, positions)

    def mix(self, module: "Attention", inputs: Inputs) -> tuple[Heads, Scores]:
        config, context = module.config, inputs.context
        k, v = inputs.keys_values(inputs.source)
        q, k = (self.rotate(config, x, context.positions) for x in (inputs.q, k))
        if context.max_cache_len:
            past = remember(module, context, *self.kept(config, k, v, inputs), config.window, config.global_tokens)
            if context.stepping:
                return self.recall(module, q, past, inputs)
        mask = Mask(context.causal, config.window, context.segment_ids, context.segment_ids, context.prefix)
        mask = dataclasses.replace(mask, shared=context.shared)
        if config.window and config.global_tokens:
            first = jnp.broadcast_to(context.positions < config.global_tokens, q.shape[:2])
            mask = dataclasses.replace(mask, global_queries=first, global_keys=first)
        return module.softmax(q, k, v, mask, inputs)

    def kept(self, config: ModelConfig, k: Heads, v: Heads, inputs: Inputs) -> tuple[Heads, Heads]:
        """What the cache holds of each token, for `recall` to attend over."""
        return k, v

    def recall(self, module: "Attention", q: Heads, past: KVCache, inputs: Inputs) -> tuple[Heads, Scores]:
        return module.recall(q, past, inputs)

    def check_model(self, config: ModelConfig) -> None:
        """Raises UserError if this kind does not fit a layer's other fields."""

    def products(self, config: ModelConfig, length: int, causal: bool = True) -> float:
        """Multiplications for each token of a row, with the projections'."""
        weights = 2 * config.width * (config.num_heads + config.kv_heads) * config.head_size
        return weights + self.mixing_products(config, length, causal)

    def mixing_products(self, config: ModelConfig, length: int, causal: bool = True) -> float:
        reach = min(config.window + config.global_tokens if config.window else length, length)
        earlier = reach - reach * (reach - 1) / (2 * length)
        return 2 * config.num_heads * config.head_size * (earlier if causal else 2 * earlier - 1)


@register("attention", "softmax")
class Softmax(AttentionKind):
    """A softmax over the keys that the mask lets through."""


def to_heads(
    config: ModelConfig, name: str, inputs: int, count: int, dim: int | None = None
) -> Callable[[Array], Heads]:
    dim = dim or config.head_size
    biased = (config.bias or config.qkv_bias) and (config.key_bias or name != "key")
    linear = Linear(config, inputs, count * dim, ("width", "heads"), biased=biased, name=name)
    return lambda x: constrain(linear(x), "batch", "length", "heads").reshape(*x.shape[:-1], count, dim)


class Attention(nn.Module):
    """out(softmax(query(x) key(y)^T / sqrt(dim) + bias) value(y)), where y is x or the context's memory."""

    config: ModelConfig
    cross: bool = False

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch length width"],
        context: Context,
        bias: Bias | None,
        dropout: Dropout,
    ) -> tuple[Float[Array, "batch length width"], Scores]:
        config, memory = self.config, context.memory if self.cross else None
        kind, source = (config.attention, x) if memory is None else (Softmax(), memory.states)
        query, project = kind.projections(config, source.shape[-1])
        query_norm, key_norm = (
            Normalize(config, name=name) if config.qk_norm else jnp.asarray for name in ("query_norm", "key_norm")
        )

        def keys_values(states: Array) -> tuple[Heads, Heads]:
            k, v = project(states)
            return key_norm(k), v

        inputs = Inputs(query_norm(query(x)), source, keys_values, context, bias, dropout, project)
        if memory is None:
            mixed, scores = kind.mix(self, inputs)
        else:
            mixed, scores = self._consult(inputs, memory.segment_ids)
        mixed = constrain(mixed.reshape(*x.shape[:-1], -1), "batch", "length", "heads")
        return Linear(config, mixed.shape[-1], config.width, ("heads", "width"), "output", name="out")(mixed), scores

    @nn.nowrap
    def _consult(self, inputs: Inputs, source_segments: Array) -> tuple[Heads, Scores]:
        context = inputs.context
        k, v = of_source(self, context, "heads", lambda: [x.swapaxes(1, 2) for x in inputs.keys_values(inputs.source)])
        if context.stepping:
            return self.recall(inputs.q, KVCache(k, v, source_segments - 1), inputs)
        segments = jnp.ones(inputs.q.shape[:2], jnp.int32) if context.segment_ids is None else context.segment_ids
        mask = Mask(False, None, segments, source_segments)
        return self.softmax(inputs.q, k.swapaxes(1, 2), v.swapaxes(1, 2), mask, inputs)

    @nn.nowrap
    def recall(self, q: Heads, past: KVCache, inputs: Inputs) -> tuple[Heads, Scores]:
        """`softmax` for a step of generation."""
        config, distance = self.config, inputs.context.positions - past.positions
        bias = None if inputs.bias is None else inputs.bias[0, :, 0][:, distance].swapaxes(0, 1)
        if not self.cross and (slopes := config.position.slopes(config.num_heads)) is not None:
            bias = (0 if bias is None else bias) - slopes[:, None] * distance[:, None]
        scale, softcap = config.logit_scale(q.shape[-1]), config.attention_softcap
        k, v, visible = past.keys, past.values, past.positions >= 0
        if config.prefix_tokens and not self.cross:
            k, v, bias = self._prefixed(k.swapaxes(1, 2), v.swapaxes(1, 2), bias)
            k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
            visible = jnp.pad(visible, ((0, 0), (config.prefix_tokens, 0)), constant_values=True)
        return step_attention(q, k, v, visible, bias, scale, softcap), Scores()

    @nn.nowrap
    def _prefixed(self, k: Heads, v: Heads, bias: Any) -> tuple[Heads, Heads, Any]:
        """Trained keys and values come first. They have no position, so nothing rotates or biases them."""
        count = self.config.prefix_tokens

        def joined(name: str, x: Heads) -> Heads:
            own = weight(self, name, (count, x.shape[2] * x.shape[3]), (None, "heads"), std=PREFIX_STD)
            own = precast(self, name, own, x.dtype).astype(x.dtype).reshape(count, *x.shape[2:])
            return jnp.concatenate([jnp.broadcast_to(own, (len(x), *own.shape)), x], axis=1)

        if isinstance(bias, DistanceBias):
            bias = bias.behind(count)
        elif bias is not None:
            bias = jnp.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(count, 0)])
        return joined("prefix_keys", k), joined("prefix_values", v), bias

    @nn.nowrap
    def softmax(self, q: Heads, k: Heads, v: Heads, mask: Mask, inputs: Inputs) -> tuple[Heads, Scores]:
        config, bias = self.config, inputs.bias
        if config.prefix_tokens and not self.cross:
            (k, v, bias), mask = self._prefixed(k, v, bias), mask.behind(config.prefix_tokens)
        call = AttentionCall(
            *(q, k, v, mask, bias, inputs.dropout.keys, config.attention_dropout, config.attention_softcap),
            scale=config.logit_scale(q.shape[-1]),
            slopes=None if self.cross else config.position.slopes(config.num_heads),
        )
        peaks = {f"max_{self.name}_logit": largest_logit(call)} if inputs.context.watch_logits else {}
        if self.is_mutable_collection("intermediates"):
            # Values that each mark one key come out as the weights themselves.
            marks = jnp.broadcast_to(jnp.eye(k.shape[1], dtype=v.dtype)[:, None], (*k.shape[:3], k.shape[1]))
            self.sow("intermediates", "weights", dispatch.run(dataclasses.replace(call, v=marks), "reference"))
        return dispatch.run(call, config.attention_backend), Scores(peaks=peaks)
