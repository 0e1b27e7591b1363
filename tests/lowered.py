"""Reading traced programs, and tracing them as if for an accelerator."""

import contextlib
from typing import NamedTuple
from unittest import mock

import jax
from jax.extend import core

from jaxformer.inference.model import LoadedModel
from jaxformer.parallel.target import Target, targeting
from jaxformer.training.compiled import compiled_steps_for

H100, TPU = Target("gpu", "NVIDIA H100 80GB HBM3", 9.0), Target("tpu", "TPU v5 lite")
V100, CPU = Target("gpu", "NVIDIA Tesla V100-SXM2-16GB", 7.0), Target("cpu", "cpu")
# It has bfloat16 and is offered none of the GPU kernels, so what is traced for it runs on a CPU too.
PLAIN_GPU = Target("gpu", "a GPU")


class Matmul(NamedTuple):
    operands: frozenset[str]
    precision: str  # "DEFAULT" also where none is set.
    shapes: tuple[tuple[int, ...], ...]


def equations(jaxpr):
    """With those of every loop, call and kernel inside."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def matmuls(traced):
    found = []
    for each in equations(traced.jaxpr.jaxpr):
        if each.primitive.name in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
            precision = each.params["precision"] or (jax.lax.Precision.DEFAULT,)
            name = precision[0].name if isinstance(precision, tuple) else str(precision)
            operands = [x.aval for x in each.invars[:2]]
            found.append(Matmul(frozenset(str(x.dtype) for x in operands), name, tuple(x.shape for x in operands)))
    return found


@contextlib.contextmanager
def recording(monkeypatch, device=None):
    """Collects the name and the trace of each program that a loaded model compiles."""
    seen, call = [], LoadedModel.call

    def traced_too(model, function, static, *arrays, **options):
        with model.tracing():
            trace = jax.jit(lambda *own: function(model.config, *static, *own)).trace(*arrays)
        seen.append((function.__name__, trace, arrays))
        return call(model, function, static, *arrays, **options)

    with monkeypatch.context() as patch, targeting(device) if device else contextlib.nullcontext():
        patch.setattr(LoadedModel, "call", traced_too)
        yield seen


@contextlib.contextmanager
def pretending(device):
    """Every thread takes this machine's CPU for that device, and the programs traced meanwhile are then forgotten."""
    compiled_steps_for.cache_clear()
    with mock.patch.object(Target, "of", return_value=device):
        yield
    compiled_steps_for.cache_clear()
