"""A rough guess of a step's usage under any mesh, by which a search ranks the settings that it will compile."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxformer.kernels.cross_entropy import ACCELERATOR_CHUNK
from jaxformer.kernels.dispatch import choosing_only
from jaxformer.kernels.flops import total
from jaxformer.kernels.sharded import wants_ring
from jaxformer.layers.stack import repeating_period
from jaxformer.parallel.config import MeshConfig
from jaxformer.parallel.mesh import BATCH_AXES
from jaxformer.parallel.target import targeting
from jaxformer.planning import blank
from jaxformer.planning.forward import Matmul, forward_pass
from jaxformer.planning.topology import Topology
from jaxformer.planning.usage import Collective, DeviceMemory, Sizes, StepUsage, given_memory
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training.config import Config
from jaxformer.training.flops import flops_of
from jaxformer.training.mesh import checked_mesh


class Weight(NamedTuple):
    """How many numbers of an array one device has."""

    held: int
    used: int  # Once it is gathered along the width.
    sharers: int  # Devices of one copy of the model that add up their gradients of it.
    in_block: bool
    trained: bool


class Estimator:
    """Traces a config once, and scales what it finds to any mesh, remat and micro-batches."""

    def __init__(self, config: Config, topology: Topology, opened: OpenedModels | None = None) -> None:
        whole = dataclasses.replace(config.train, microbatches=1)
        alone = dataclasses.replace(config, mesh=MeshConfig(data=1), train=whole)
        with targeting(topology.target), choosing_only():
            self.compiled = blank.trace(alone, checked_mesh(alone, jax.devices("cpu")[:1]), opened)
            self._matmuls, self._calls = forward_pass(self.compiled)
        self.topology, self._model = topology, (model := self.compiled.static.model)
        self._itemsize = jnp.dtype(model.dtype).itemsize
        self._scanned = model.scan_layers and repeating_period(model.layers) < model.num_layers
        parts = flops_of(self.compiled)
        self._passes = total(parts) / (sum(part.forward for part in parts) or 1)  # 3 if every weight is trained.
        self._layouts: dict[tuple[int, ...], tuple[DeviceMemory, Counter[Weight]]] = {}

    def __call__(self, config: Config, sizes: Sizes) -> StepUsage:
        if (key := tuple(sizes.values())) not in self._layouts:
            mesh: Any = AbstractMesh(key, tuple(sizes))
            self._layouts[key] = given_memory(self.compiled, mesh), self._weights(mesh)
        (given, weights), parts, remat = self._layouts[key], config.train.microbatches, config.model.remat
        # Of the batch's tokens, the share that a device works on at a time.
        share = 1 / (parts * sizes["context"] * math.prod(sizes[axis] for axis in BATCH_AXES))
        temporaries = share * self._activations(remat, sizes["tensor"]) + self._beside_activations(weights, parts)
        temporaries += 1.5 * min(share * self._loss_bytes / sizes["tensor"], 4 * ACCELERATOR_CHUNK)
        memory = given._replace(temporaries=int(temporaries))
        collectives = [
            each
            for each in (*self._of_weights(weights, sizes, parts), *self._of_activations(sizes, parts, share, remat))
            if each.group > 1 and each.times
        ]
        flops = share * parts * self._flops(remat) / sizes["tensor"]
        fits = sum(memory) <= self.topology.bytes_available
        backends = self.compiled.attention_backends
        return StepUsage(
            config, self.topology, sizes, self.compiled, backends, memory, fits, collectives, flops, ("memory", "work")
        )

    @property
    def _loss_bytes(self) -> int:
        return sum(each.output_bytes for each in self._matmuls if not each.in_model)

    def _activations(self, remat: str, tensor: int) -> float:
        """Bytes that the whole batch would leave on a device for the backward pass."""

        def kept(matmul: Matmul, remat: str) -> float:
            if matmul.writes_stream:  # A block has two of these. It keeps the first's result, and its own input.
                stream = (
                    matmul.output_bytes / (2 if remat == "full" else 1) * (remat == "none" or not matmul.of_experts)
                )
                is_attention = "heads" in matmul.axes
                has_input = remat == "none" and (is_attention or not self._scanned)
                return stream + has_input * (1 if is_attention else 2) * matmul.input_bytes / tensor
            repeated = remat == "full" or (remat == "matmuls" and matmul.of_experts)
            return 0 if repeated else matmul.output_bytes / tensor

        matmuls = [each for each in self._matmuls if each.in_model]
        blocks = self._model.num_layers + (self._model.encoder_layers or 0)
        at_work = 2 * sum(kept(each, "none") for each in matmuls) / blocks  # One block's arrays, and their gradients.
        return sum(kept(each, remat) for each in matmuls) + at_work

    def _beside_activations(self, weights: Counter[Weight], parts: int) -> float:
        """Gradients, copies of the blocks' weights, and the largest table with its gradient."""
        gradients = 4 * sum(weight.held * count for weight, count in weights.items() if weight.trained)
        in_blocks = [(weight, count) for weight, count in weights.items() if weight.in_block]
        copies = sum(weight.held * count for weight, count in in_blocks)
        gathered = sum(weight.used * count for weight, count in in_blocks if weight.used > weight.held)
        gathered = 3 * gathered // self._model.num_layers if self._scanned else gathered
        table = max(weight.used for weight in weights if not weight.in_block)
        return gradients * (1 + (parts > 1)) + self._itemsize * (copies + gathered + table) + 4 * table

    def _flops(self, remat: str) -> float:
        def is_repeated(matmul: Matmul) -> bool:
            # The backward pass needs the result of no dense feed-forward's last matmul, but gates need the experts'.
            is_last = matmul.writes_stream and "hidden" in matmul.axes
            return remat != "none" if matmul.of_experts else remat == "full" and matmul.in_model and not is_last

        return sum(each.flops * (self._passes + is_repeated(each)) for each in self._matmuls)

    def _of_weights(self, weights: Counter[Weight], sizes: Sizes, parts: int) -> Iterator[Collective]:
        for weight, count in weights.items():
            size, shards = self._itemsize * weight.used, weight.used // weight.held
            yield Collective("all-gather", count * parts * 2, size, shards, _span(sizes, "fsdp"))
            if weight.trained:
                yield Collective("reduce-scatter", count * parts, size, weight.sharers, _span(sizes, "fsdp"))
                size = weight.held * (4 if parts > 1 else self._itemsize)
                yield Collective("all-reduce", count, size, sizes["data"], _span(sizes, "data"))

    def _of_activations(self, sizes: Sizes, parts: int, share: float, remat: str) -> Iterator[Collective]:
        again, ring = remat != "none", sizes["context"]
        for matmul in (each for each in self._matmuls if each.writes_stream):
            size = share * matmul.output_bytes
            yield Collective("all-reduce", parts * 2, size, sizes["tensor"], _span(sizes, "tensor"))
            if matmul.of_experts:
                yield Collective("all-to-all", parts * (4 + 2 * again), size, sizes["expert"], _span(sizes, "expert"))
        for call in self._calls:
            keys = 2 * share * math.prod(call.k.shape) / min(sizes["tensor"], call.k.shape[2])
            if wants_ring(call, ring):  # Keys and values go round in each pass, and their gradients in float32.
                hops = math.ceil(min(ring - 1, call.mask.distances()[1] * ring / call.k.shape[1]))
                size = keys * ((2 + again) * self._itemsize + 4)
                yield Collective("collective-permute", parts * hops, size, ring, _span(sizes, "context"))
            else:
                size = keys * ring * self._itemsize
                yield Collective("all-gather", parts * (2 + again), size, ring, _span(sizes, "context"))

    def _weights(self, mesh: Any) -> Counter[Weight]:
        layout, weights = self.compiled.layout, Counter[Weight]()
        for path, array in layout.stored(False).items():
            held = array.on(mesh).sharding.shard_shape(array.shape)
            used = [array.shape[i] if axis == "width" else held[i] for i, axis in enumerate(array.axes)]
            sharers = (
                mesh.shape["fsdp"] * mesh.shape["context"] * (1 if "experts" in array.axes else mesh.shape["expert"])
            )
            weights[Weight(math.prod(held), math.prod(used), sharers, "/layer_" in path, path in layout.trained)] += 1
        return weights


def _span(sizes: Sizes, axis: str) -> int:
    """How many consecutive devices the members of a group along a mesh axis are spread over."""
    return math.prod(list(sizes.values())[list(sizes).index(axis) :])
