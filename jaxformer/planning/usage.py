"""What one device holds, receives and computes in a step, whether the compiler or the estimator says so."""

import math
from typing import Any, NamedTuple

import jax

from jaxformer.models.weights import Tree
from jaxformer.parallel.mesh import BATCH_AXES
from jaxformer.planning.topology import Topology
from jaxformer.training.compiled import CompiledSteps, state_shardings
from jaxformer.training.config import Config

Sizes = dict[str, int]  # Of the mesh's axes.


class DeviceMemory(NamedTuple):
    """Bytes on one device, by what they hold."""

    weights: int
    optimizer: int
    batch: int
    temporaries: int  # Activations, gradients, gathered weights and padding, at their peak.
    code: int


class Collective(NamedTuple):
    kind: str
    times: int
    size: float  # Bytes of the array on one device: after gathering, or before reducing.
    group: int  # Devices that take part.
    span: int = 0  # How many consecutive devices they are spread over, if that is known.

    @property
    def received(self) -> float:
        """The fewest bytes that the average device must receive, over all the times."""
        if self.kind == "collective-permute":
            return self.times * self.size
        passes = 2 if self.kind == "all-reduce" else 1
        return self.times * self.size * passes * (self.group - 1) / self.group


class StepUsage(NamedTuple):
    """What one train step of a config needs of each device of a topology."""

    config: Config
    topology: Topology
    sizes: Sizes
    compiled: CompiledSteps
    backends: list[str]
    memory: DeviceMemory
    fits: bool
    collectives: list[Collective]
    flops: float  # Of one device's matmuls outside attention kernels, rematerialised ones included.
    estimated: tuple[str, ...] = ()  # Which of "memory" and "work" (the two fields above) the compiler did not give.

    @property
    def size(self) -> int:
        return sum(self.memory)

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def settings(self) -> dict[str, Any]:
        return searched_fields(self.config)


def searched_fields(config: Config) -> dict[str, Any]:
    mesh = {f"mesh.{axis}": size for axis, size in vars(config.mesh).items()}
    return mesh | {"model.remat": config.model.remat, "train.microbatches": config.train.microbatches}


def given_memory(compiled: CompiledSteps, mesh: Any) -> DeviceMemory:
    """The memory of a step's arguments on a mesh, which needs no compiler. The weights include a teacher's."""
    state, (features, _) = compiled.abstract_state, compiled.abstract_inputs
    placed = state_shardings(state, compiled.layout, mesh)
    weights = _bytes_on_device(state.params, placed.params)
    frozen = compiled.frozen_model_weights(mesh)
    frozen_bytes = _bytes_on_device(frozen, jax.tree.map(lambda x: x.sharding, frozen))
    batch = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(features))
    parts = math.prod(mesh.shape[axis] for axis in BATCH_AXES)
    return DeviceMemory(weights + frozen_bytes, _bytes_on_device(state, placed) - weights, batch // parts, 0, 0)


def _bytes_on_device(arrays: Tree, shardings: Tree) -> int:
    pairs = zip(jax.tree.leaves(arrays), jax.tree.leaves(shardings), strict=True)
    return sum(math.prod(where.shard_shape(x.shape)) * x.dtype.itemsize for x, where in pairs)
