"""The estimate's formulas: what one device keeps, receives and multiplies in a step."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxformer.config.model import ModelConfig
from jaxformer.kernels.cross_entropy import ACCELERATOR_CHUNK
from jaxformer.layers.experts import capacity_of
from jaxformer.planning.usage import Collective, Sizes


class Weight(NamedTuple):
    """How many numbers of an array one device has."""

    held: int
    used: int  # Once it is gathered along the width.
    sharers: int  # Devices that add up their gradients of it.
    in_block: bool
    trained: bool
    packed: int | None  # The bytes of each, if they are part of a quantised matrix. Others are cast before they move.


class Mixing(NamedTuple):
    """How a layer's attention runs on a mesh."""

    backend: str | None = None  # None if it takes no softmax over keys.
    hops: int | None = None  # Of its ring. Without one, each device gathers the row.
    pair_bytes: float = 0  # For each query and head: the softmax weights that plain XLA keeps for the backward pass.
    mask_bytes: float = 0  # For each query: a dense mask.
    bias_bytes: float = 0  # For each head: a dense bias and its gradient.


class Step(NamedTuple):
    model: ModelConfig
    layers: Counter[ModelConfig]
    scanned: bool
    mixing: dict[ModelConfig, Mixing]
    weights: Counter[Weight]
    sizes: Sizes
    length: int
    remat: str
    microbatches: int
    tokens: int  # Of one micro-batch on one device.
    share: float  # Of full training's matmuls.

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.model.dtype).itemsize

    def temporaries(self) -> float:
        held = sum(weight.held * count for weight, count in self.weights.items() if weight.trained)
        in_blocks = [(weight, count) for weight, count in self.weights.items() if weight.in_block]
        bytes_in_blocks = sum(w.held * count * (w.packed or self.itemsize) for w, count in in_blocks)
        gathered = sum(w.used * count for w, count in in_blocks if w.used > w.held) / self.model.num_layers
        table = max(weight.used for weight in self.weights if not weight.in_block)

        gradients = 4 * held * (1 + (self.microbatches > 1))
        copies = bytes_in_blocks * self.scanned
        kept = self.tokens * sum(count * self._kept(layer, self.remat) for layer, count in self.layers.items())
        block = self.tokens * max(self._kept(layer, "none") for layer in self.layers) + 3 * self.itemsize * gathered
        block += self.itemsize * (self.model.quantization != "none") * 3 * self.model.width * self.model.hidden_size
        logits = min(self.tokens * (self.model.vocab_size or 0) / self.sizes["tensor"], ACCELERATOR_CHUNK)
        loss = (4 + self.itemsize) * (logits + table)
        bias = max(self.mixing[layer].bias_bytes * layer.num_heads for layer in self.layers) / self.sizes["tensor"]
        return gradients + copies + kept + bias + max(block, loss)

    def _kept(self, layer: ModelConfig, remat: str) -> float:
        """Bytes for each token that a block leaves for its backward pass."""
        tensor, size = self.sizes["tensor"], self.itemsize
        if remat == "full":
            return size * layer.width
        heads, kv_heads = layer.num_heads / tensor, max(layer.kv_heads / tensor, 1)
        routed, shared = self._networks(layer)
        hidden = layer.hidden_size / tensor
        if remat == "matmuls":  # The experts' matmuls have a batch axis, so they are done again.
            projections = (heads + 2 * kv_heads) * layer.head_size + shared * hidden * (1 + layer.activation.gated)
            return size * (2 * layer.width + projections)
        numbers = 4 * layer.width + 2 * (heads + kv_heads) * layer.head_size + 2 * routed * layer.width
        numbers += (routed + shared) * hidden * (2 + layer.activation.gated)
        mixing = self.mixing[layer]
        return size * numbers + self.sizes["context"] * (heads * mixing.pair_bytes + mixing.mask_bytes)

    def _networks(self, layer: ModelConfig) -> tuple[float, int]:
        """Feed-forwards that run for each token: experts' slots, the empty ones too, and dense ones."""
        if layer.num_experts == 1:
            return 0, 1
        return layer.num_experts * capacity_of(layer, self.length) / self.length, layer.shared_experts

    def flops(self) -> float:
        forward, products = float(self.model.width * (self.model.vocab_size or 0)), 0.0
        for layer, count in self.layers.items():
            routed, shared = self._networks(layer)
            matrix, widening = layer.width * layer.hidden_size, 1 + layer.activation.gated
            attention = layer.attention.products(layer, 1)
            forward += count * (attention + (routed + shared) * (widening + 1) * matrix)
            # The backward pass needs the result of no dense feed-forward's last matmul, but gates need the experts'.
            products += count * (self.remat != "none") * routed * (widening + 1) * matrix
            products += count * (self.remat == "full") * (attention + shared * widening * matrix)
        products += self.share * 3 * forward
        return 2 * products * self.tokens * self.microbatches / self.sizes["tensor"]

    def collectives(self) -> Iterator[Collective]:
        sizes, size, parts = self.sizes, self.itemsize, self.microbatches
        axes = list(sizes)
        span = {axis: math.prod(sizes[inner] for inner in axes[index:]) for index, axis in enumerate(axes)}
        for weight, count in self.weights.items():
            shards = weight.used // weight.held
            gathered = (weight.packed or size) * weight.used
            yield Collective("all-gather", count * parts * (1 + weight.in_block), gathered, shards, span["fsdp"])
            if not weight.trained:
                continue
            yield Collective("reduce-scatter", count * parts, size * weight.used, shards, span["fsdp"])
            yield Collective("all-reduce", count * parts, size * weight.held, weight.sharers // shards, span["data"])
        stream, again = size * self.tokens * self.model.width, self.remat != "none"
        for layer, count in self.layers.items():
            times, (routed, shared) = count * parts, self._networks(layer)
            sums = 2 + (self.remat == "full") + 2 * bool(shared) + (2 + again) * routed
            yield Collective("all-reduce", times, sums * stream, sizes["tensor"], span["tensor"])
            if routed:
                yield Collective(
                    "all-to-all", times * (4 + 2 * again), routed * stream, sizes["expert"], span["expert"]
                )
            keys = 2 * self.tokens * max(layer.kv_heads / sizes["tensor"], 1) * layer.head_size
            if (hops := self.mixing[layer].hops) is None:
                row = size * keys * sizes["context"]
                yield Collective("all-gather", times * (1 + again), row, sizes["context"], span["context"])
            else:  # Keys and values go round in each pass, and their gradients follow them in float32.
                hop = keys * ((2 + again) * size + 4)
                yield Collective("collective-permute", times * hops, hop, sizes["context"], span["context"])
