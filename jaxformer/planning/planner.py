"""`plan`: what a config would need of a topology, and whether it fits."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.core.load import ConfigLike
from jaxformer.kernels.flops import total
from jaxformer.models.weights import matches
from jaxformer.parallel.mesh import axis_sizes
from jaxformer.planning import blank, timing
from jaxformer.planning.compiler import measure
from jaxformer.planning.estimate import Estimator
from jaxformer.planning.search import candidates, examine
from jaxformer.planning.topology import Topology, devices_of, gpu_memory_fraction, topology_named
from jaxformer.planning.usage import StepUsage, searched_fields
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training.compiled import CompiledSteps
from jaxformer.training.config import Config
from jaxformer.training.flops import flops_of
from jaxformer.training.load import typed_overrides
from jaxformer.training.mesh import check_fits_mesh
from jaxformer.training.resolve import resolve


def plan(
    config: ConfigLike, topology: str, *, overrides: Mapping[str, Any] | None = None, search: bool = False
) -> dict[str, Any]:
    """Compiles the train step for a TPU slice such as v5e-256, or for GPUs such as h100-8.

    It needs neither the hardware nor the data. `search` varies the mesh, model.remat and train.microbatches, except
    where `overrides` sets them, and answers for the best setting that fits or else for the smallest.
    """
    hardware = topology_named(topology)
    typed, opened = resolve(config, overrides)
    if not search:
        return plan_as_it_is(typed, opened, hardware)
    given = typed_overrides(overrides or {})
    kept = {path: value for path, value in searched_fields(typed).items() if path in given and value not in (0, -1)}
    _check_divides(kept, hardware)
    devices_of(hardware.name)  # A missing compiler is reported before any work is done.
    ranked = candidates(typed, Estimator(typed, hardware, opened), kept)
    tried = examine(ranked, lambda guess: measure(guess.config, hardware, opened))
    listed = [
        {"overrides": each.settings, "fits": each.fits, "bytes_per_device": each.size, "score": timing.score(each)}
        for each in tried
    ]
    found = {"overrides": tried[0].settings if tried[0].fits else None, "candidates": len(ranked), "tried": listed}
    return _describe(tried[0], opened) | {"search": found}


def plan_as_it_is(config: Config, opened: OpenedModels, hardware: Topology) -> dict[str, Any]:
    _check_divides(searched_fields(config), hardware)
    # A mistake in the mesh is told without a compiler.
    check_fits_mesh(config, axis_sizes(config.mesh, hardware.chips, hardware.chip.kind))
    return _describe(measure(config, hardware, opened), opened)


def _check_divides(fields: Mapping[str, Any], topology: Topology) -> None:
    named = {path: size for path, size in fields.items() if path.startswith("mesh.") and size > 1}
    if topology.chips % math.prod(named.values()):
        asked = " x ".join(f"{path}={size}" for path, size in named.items())
        raise UserError(f"{asked} does not divide the {topology.chips} devices of {topology.name}.")


def _describe(usage: StepUsage, opened: OpenedModels) -> dict[str, Any]:
    config, topology, compiled = usage.config, usage.topology, usage.compiled
    model, lengths = compiled.static.model, config.objective.name.lengths(config)
    bounds = timing.bounds(usage)
    collectives: dict[str, dict[str, int]] = {}
    for each in sorted(usage.collectives):
        totals = collectives.setdefault(each.kind, {"count": 0, "bytes": 0})
        totals["count"] += each.times
        totals["bytes"] += round(each.received)
    return {
        "topology": topology.name,
        "device_kind": topology.target.kind,
        "devices": usage.devices,
        "mesh": usage.sizes,
        "estimated": list(usage.estimated),
        "parameters": compiled.layout.count(),
        "trainable_parameters": compiled.layout.count(trained_only=True),
        "active_parameters": _active_parameters(compiled),
        "dtype": model.dtype,
        "attention_backends": usage.backends,
        "memory": usage.memory._asdict(),
        "bytes_per_device": usage.size,
        "bytes_available": topology.bytes_available,
        "bytes_over": max(usage.size - topology.bytes_available, 0),
        "fits": usage.fits,
        "tokens_per_step": config.train.batch_size * lengths.tokens,
        "flops_per_step": total(flops_of(compiled)),
        "executed_flops_per_step": usage.flops * usage.devices,
        "collectives": collectives,
        "bounds": bounds,
        "min_step_seconds": max(bounds.values()),
        "notes": [*blank.assumptions(config, opened), *_notes(usage)],
    }


def _active_parameters(compiled: CompiledSteps) -> int:
    """The parameters that one token uses: all but those of the experts that it is not routed to."""
    params, idle = compiled.layout.plain | compiled.layout.added, 0
    for index, layer in enumerate(compiled.static.model.layers):
        if layer.num_experts > 1:
            experts = sum(
                math.prod(x.shape) for path, x in params.items() if matches(path, [f"layer_{index}/*/experts"])
            )
            idle += experts // layer.num_experts * (layer.num_experts - layer.experts_per_token)
    return compiled.layout.count() - idle


def _notes(usage: StepUsage) -> Iterator[str]:
    topology = usage.topology
    if usage.devices < topology.chips:
        yield f"The mesh uses only {usage.devices} of the {topology.chips} devices. Set one of its axes to -1."
    if not topology.is_tpu:
        yield f"JAX takes {gpu_memory_fraction():.0%} of a GPU's memory. XLA_PYTHON_CLIENT_MEM_FRACTION changes that."
    if usage.estimated:
        yield "For lack of memory no program was made, so what the compiler had not worked out is estimated."
