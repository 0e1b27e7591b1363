"""Seconds from a step's needs: the bounds that no step can beat, and the rougher guess by which a search ranks."""

import math

from jaxformer.kernels.dispatch import PAIRS
from jaxformer.kernels.flops import total
from jaxformer.planning.absent_gpus import GPUS_PER_HOST
from jaxformer.planning.topology import Topology
from jaxformer.planning.usage import Collective, StepUsage
from jaxformer.training.flops import flops_of

GPU_NETWORK = 50e9  # Bytes a second from other hosts: one 400 Gbit/s card for each GPU.
LATENCY = 20e-6  # About the seconds that a collective takes however small it is.


def bounds(usage: StepUsage) -> dict[str, float]:
    """Each resource alone at its peak rate. They may overlap, so only the largest bounds the step."""
    config, topology, devices = usage.config, usage.topology, usage.devices
    chip, layout, memory = topology.chip, usage.compiled.layout, usage.memory
    written = 4 * layout.count(trained_only=True) / (devices / usage.sizes["data"]) + memory.optimizer
    # Kernels skip what short documents cannot see, so attention's own work may not be counted on.
    is_packed = config.objective.name.isolates(config)
    needed = total(part for part in flops_of(usage.compiled) if not (is_packed and PAIRS in part.scope))
    links = chip.interconnect + GPU_NETWORK * (not topology.is_tpu and devices > GPUS_PER_HOST)
    # NVIDIA's switches can add, and then an all-reduce is received only once.
    received = sum(
        each.received / (1 + (each.kind == "all-reduce" and not topology.is_tpu)) for each in usage.collectives
    )
    return {
        "compute": max(needed / devices, usage.flops) / chip.flops,
        "memory": (memory.weights + memory.optimizer + written) / chip.bandwidth,  # All is read once.
        "network": received / links,
    }


def score(usage: StepUsage) -> float:
    """Matmuls, collectives and passes over the weights, one after another. Attention's own work hardly varies."""
    topology, chip, memory = usage.topology, usage.topology.chip, usage.memory
    # Each micro-batch reads the weights twice, and reads and writes their gradients.
    traffic = 2 * (memory.weights + memory.optimizer) + 3 * usage.config.train.microbatches * memory.weights
    network = sum(each.received / _rate(topology, each) + each.times * LATENCY for each in usage.collectives)
    return usage.flops / chip.flops + traffic / chip.bandwidth + network


def _rate(topology: Topology, collective: Collective) -> float:
    links = topology.chip.interconnect
    if topology.is_tpu:  # A group has the links of only those sides of the slice that it extends along.
        sides = sorted(topology.shape, reverse=True)
        along = sum(math.prod(sides[:index]) < collective.group for index in range(len(sides)))
        return links * max(along, 1) / len(sides)
    if collective.span <= GPUS_PER_HOST:
        return links
    # A group's members on one host pool their cards to gather or to reduce, but not to swap.
    pooled = collective.kind in ("all-gather", "reduce-scatter", "all-reduce")
    return min(links, GPU_NETWORK * max(1, pooled * GPUS_PER_HOST * collective.group // collective.span))
