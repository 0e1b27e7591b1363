"""A step's usage according to the compiler for its devices."""

import re
from typing import Any

import jax

from jaxformer.parallel.runtime import compiler_options
from jaxformer.planning import blank
from jaxformer.planning.absent_gpus import compile_without_gpu
from jaxformer.planning.estimate import Estimator
from jaxformer.planning.hlo import Program
from jaxformer.planning.topology import Topology, devices_of
from jaxformer.planning.usage import StepUsage, given_memory
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training.compiled import CompiledSteps, bytes_of
from jaxformer.training.config import Config
from jaxformer.training.mesh import checked_mesh

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def traced_for(config: Config, topology: Topology, opened: OpenedModels | None = None) -> CompiledSteps:
    return blank.trace(config, checked_mesh(config, devices_of(topology.name)), opened)


def compiled_step(compiled: CompiledSteps, topology: Topology) -> Any:
    """The train step, compiled for absent devices. It can be analysed, but not run."""
    if topology.is_tpu:
        return compiled.step
    options = compiler_options("gpu", compiled.static.deterministic)
    return compile_without_gpu(compiled.traced_step, options, compiled.mesh.devices.flat[0])


def measure(config: Config, topology: Topology, opened: OpenedModels | None = None) -> StepUsage:
    """Where there is too little memory to make a program, the estimate stands in for what that would have shown."""
    compiled = traced_for(config, topology, opened)
    sizes, given = dict(compiled.mesh.shape), given_memory(compiled, compiled.mesh)

    def too_large() -> StepUsage:
        return Estimator(config, topology, opened)(config, sizes)._replace(
            backends=compiled.attention_backends, fits=False
        )

    if sum(given) > topology.bytes_available:
        return too_large()
    try:
        step = compiled_step(compiled, topology)
    except jax.errors.JaxRuntimeError as error:
        return _after_running_out(too_large(), error)
    code = step.memory_analysis().generated_code_size_in_bytes if topology.is_tpu else 0  # A GPU has it elsewhere.
    memory = given._replace(temporaries=bytes_of(step) - sum(given), code=code)
    program, fits = Program(step.as_text(), compiled.mesh.size), sum(memory) <= topology.bytes_available
    return StepUsage(
        config,
        topology,
        sizes,
        compiled,
        compiled.attention_backends,
        memory,
        fits,
        program.collectives(),
        program.flops(),
    )


def _after_running_out(guess: StepUsage, error: Exception) -> StepUsage:
    """The TPU compiler gives no program then, but its message has the temporaries, the total, or one array's size."""
    text, memory = str(error), guess.memory
    if found := re.search(r"(temporaries \(|Used )([\d.]+)([KMGT])(?:\) exceeds available HBM| of \S+ hbm)", text):
        needed = int(float(found[2]) * _UNITS[found[3]])
        needed -= (sum(memory) - memory.temporaries) * (found[1] == "Used ")
        return guess._replace(memory=memory._replace(temporaries=needed), estimated=("work",))
    if (found := re.search(r"Allocation \(size=(\d+)\) would exceed memory", text)) and "hbm" in text.lower():
        return guess._replace(memory=memory._replace(temporaries=max(int(found[1]), memory.temporaries)))
    raise error
