"""A step's usage by arithmetic: for GPUs, which cannot be compiled for in their absence, and to prune a search."""

import dataclasses
import math
from collections import Counter
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jaxformer.config.model import ModelConfig
from jaxformer.config.schema import Config, MeshConfig
from jaxformer.kernels.call import AttentionCall
from jaxformer.kernels.choice import BACKENDS, choose
from jaxformer.kernels.dispatch import choosing_only
from jaxformer.kernels.quantization import Quantized
from jaxformer.kernels.sharded import wants_ring
from jaxformer.layers.stack import repeating_period
from jaxformer.objectives.causal_lm import CausalLm
from jaxformer.objectives.sft import Sft
from jaxformer.parallel.mesh import BATCH_AXES, make_mesh
from jaxformer.parallel.target import targeting
from jaxformer.planning import blank
from jaxformer.planning.arithmetic import Mixing, Step, Weight
from jaxformer.planning.topology import Topology
from jaxformer.planning.usage import Memory, Outcome, Sizes, bytes_on_device
from jaxformer.training.programs import state_shardings


class Estimator:
    """Knows a config's arrays and attention backends, and estimates it under any mesh, remat and micro-batches."""

    @staticmethod
    def covers(config: Config) -> bool:
        """Of any other config it knows the arrays, and its guess of the rest only stands in for the compiler's."""
        return (
            config.model.family.option_name == "decoder"
            and isinstance(config.objective.name, CausalLm | Sft)
            and not config.others
        )

    def __init__(self, config: Config, topology: Topology) -> None:
        whole = dataclasses.replace(config.train, microbatches=1)
        alone = dataclasses.replace(config, mesh=MeshConfig(data=1), train=whole)
        with targeting(topology.target), choosing_only():
            self.programs = blank.trace(alone, make_mesh(alone, jax.devices("cpu")[:1]))
        self.topology, self.model = topology, self.programs.structure.model
        self._layers = Counter(self.model.layers)
        self._scanned = self.model.scan_layers and repeating_period(self.model.layers) < self.model.num_layers
        self._calls = {layer: _call_of(layer, alone, topology) for layer in self._layers}
        self._mixings: dict[int, dict[ModelConfig, Mixing]] = {}
        self._share = self.programs.layout.share_of_flops()
        self._batch_bytes = sum(x.nbytes for x in jax.tree.leaves(blank.features(config)))
        self._layouts: dict[tuple[int, ...], tuple[int, int, Counter[Weight]]] = {}

    def __call__(self, config: Config, sizes: Sizes) -> Outcome:
        key = tuple(sizes.values())
        if key not in self._layouts:
            self._layouts[key] = self._layout(sizes)
        weight_bytes, optimizer_bytes, weights = self._layouts[key]
        parts, length = math.prod(sizes[axis] for axis in BATCH_AXES), config.data.seq_len
        if (ring := sizes["context"]) not in self._mixings:
            self._mixings[ring] = {layer: self._mixing(layer, length, ring) for layer in self._layers}
        mixing = self._mixings[ring]
        step = Step(
            self.model,
            self._layers,
            self._scanned,
            mixing,
            weights,
            sizes,
            length,
            config.model.remat,
            config.train.microbatches,
            tokens=config.train.batch_size // (parts * config.train.microbatches) * length // sizes["context"],
            share=self._share,
        )
        memory = Memory(weight_bytes, optimizer_bytes, self._batch_bytes // parts, int(step.temporaries()), 0)
        collectives = [collective for collective in step.collectives() if collective.group > 1 and collective.times]
        backends = sorted({each.backend for each in mixing.values() if each.backend})
        fits = sum(memory) <= self.topology.bytes_available
        return Outcome(
            config,
            self.topology,
            sizes,
            self.programs,
            backends,
            memory,
            fits,
            collectives,
            step.flops(),
            ("memory", "work"),
        )

    def _mixing(self, layer: ModelConfig, length: int, parts: int) -> Mixing:
        if (call := self._calls[layer]) is None:
            return Mixing()
        ring, keys, size = wants_ring(call, parts), call.k.shape[1], call.q.dtype.itemsize
        name = choose(call, layer.attention_backend, self.topology.target, ring).backend
        if ring and BACKENDS[name].flash:
            return Mixing(name, math.ceil(min(parts - 1, call.mask.distances()[1] * parts / length)))
        seen = layer.attention.mixing_products(layer, length) / (2 * layer.num_heads * layer.head_size)
        return Mixing(
            name,
            pair_bytes=0 if BACKENDS[name].platform else (4 + size) * seen,
            mask_bytes=(1 + size) * keys * (name == "cudnn" and call.mask.key_segments is not None),
            bias_bytes=8 * call.q.shape[1] * keys * (call.bias is not None),
        )

    def _layout(self, sizes: Sizes) -> tuple[int, int, Counter[Weight]]:
        """The bytes of weights and of optimizer state on a device, and its share of each weight."""
        mesh: Any = AbstractMesh(tuple(sizes.values()), tuple(sizes))
        state, layout = self.programs.abstract_state, self.programs.layout
        placed = state_shardings(state, layout, mesh)
        weights = Counter[Weight]()
        for path, array in layout.stored(False).items():
            axes, held = array.axes, array.on(mesh).sharding.shard_shape(array.shape)
            packed = None if path.rpartition("/")[2] not in Quantized._fields else np.dtype(array.dtype).itemsize
            used = [array.shape[i] if axis == "width" else held[i] for i, axis in enumerate(axes)]
            sharers = mesh.size // sizes["tensor"] // (sizes["expert"] if "experts" in axes else 1)
            weights[
                Weight(math.prod(held), math.prod(used), sharers, "/layer_" in path, path in layout.trained, packed)
            ] += 1
        weight_bytes = bytes_on_device(state.params, placed.params)
        return weight_bytes, bytes_on_device(state, placed) - weight_bytes, weights


def _call_of(layer: ModelConfig, config: Config, topology: Topology) -> AttentionCall | None:
    """The shapes that a layer gives to attention in training, from a model of that layer alone."""
    alone = dataclasses.replace(
        config, model=dataclasses.replace(layer, num_layers=1, encoder_layers=None, full_attention_every=None)
    )
    with targeting(topology.target), choosing_only() as calls:
        blank.trace(alone, make_mesh(alone, jax.devices("cpu")[:1]))
    return calls[-1] if calls else None
