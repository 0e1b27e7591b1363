"""A step's usage according to a compiler: the TPU's, or the CPU's in place of a GPU's."""

import dataclasses
import re

import jax

from jaxformer.config.schema import MeshConfig
from jaxformer.parallel.mesh import make_mesh
from jaxformer.planning import blank
from jaxformer.planning.hlo import Program
from jaxformer.planning.topology import devices_of
from jaxformer.planning.usage import Outcome

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def compile_step(guess: Outcome) -> Outcome:
    """Replaces what was estimated with what the compiler says. The bytes of state and batch are exact already."""
    config, topology, memory = guess.config, guess.topology, guess.memory
    given = memory.weights + memory.optimizer + memory.batch
    if given > topology.bytes_available:
        return guess
    programs = blank.trace(config, make_mesh(config, devices_of(topology.name)))
    guess = guess._replace(programs=programs, backends=programs.attention_backends)
    try:
        step = programs.step
    except jax.errors.JaxRuntimeError as error:
        return _after_running_out(guess, error)
    used = step.memory_analysis()  # type: ignore[attr-defined]
    memory = memory._replace(temporaries=programs.step_bytes - given, code=used.generated_code_size_in_bytes)
    program = Program(step.as_text(), guess.devices)  # type: ignore[attr-defined]
    fits = sum(memory) <= topology.bytes_available
    return guess._replace(
        memory=memory, fits=fits, collectives=program.collectives(), flops=program.flops(), estimated=()
    )


def compile_share(guess: Outcome) -> Outcome:
    """For GPUs that only share out the rows, under a model that no formula covers: one device's step, on the CPU."""
    config, rows = guess.config, guess.config.train.batch_size // guess.devices
    alone = dataclasses.replace(
        config,
        mesh=MeshConfig(data=1),
        train=dataclasses.replace(config.train, batch_size=rows),
        model=dataclasses.replace(config.model, attention_backend="auto"),
    )
    programs = blank.trace(alone, make_mesh(alone, jax.devices("cpu")[:1]))
    memory = guess.memory._replace(temporaries=programs.step.memory_analysis().temp_size_in_bytes)  # type: ignore[attr-defined]
    model = programs.structure.model
    flops = rows * model.family.flops(model, config.objective.name.lengths(config)) * programs.layout.share_of_flops()
    return guess._replace(memory=memory, fits=sum(memory) <= guess.topology.bytes_available, flops=flops)


def _after_running_out(guess: Outcome, error: Exception) -> Outcome:
    """The compiler gives no program then, but its message has the temporaries, the total, or one array's size."""
    text, memory = str(error), guess.memory
    if found := re.search(r"(temporaries \(|Used )([\d.]+)([KMGT])(?:\) exceeds available HBM| of \S+ hbm)", text):
        needed = int(float(found[2]) * _UNITS[found[3]])
        needed -= (sum(memory) - memory.temporaries) * (found[1] == "Used ")
        return guess._replace(memory=memory._replace(temporaries=needed), fits=False, estimated=("work",))
    if (found := re.search(r"Allocation \(size=(\d+)\) would exceed memory", text)) and "hbm" in text.lower():
        return guess._replace(memory=memory._replace(temporaries=max(int(found[1]), memory.temporaries)), fits=False)
    raise error
