"""cuDNN, tokamax and the loop over tiles, compiled for absent GPUs."""

from functools import partial

import jax
import pytest
from attention_support import abstract_call, both_passes, stacked
from support import typed

from jaxformer.kernels import dispatch
from jaxformer.parallel.mesh import sharding
from jaxformer.parallel.target import tracing_on
from jaxformer.planning.absent_gpus import compile_without_gpu
from jaxformer.planning.topology import devices_of
from jaxformer.training.mesh import checked_mesh

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.slow]


def compiled(backend, topology, call, transform=lambda function: function):
    mesh = checked_mesh(typed({}), devices_of(topology))
    function = transform(both_passes(partial(dispatch.run, backend=backend)))
    with tracing_on(mesh):
        return compile_without_gpu(
            jax.jit(function, in_shardings=sharding(mesh)).trace(call), device=mesh.devices.flat[0]
        )


def temporary_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def test_the_loop_over_tiles_grows_linearly():
    calls = (abstract_call("causal packed relative dropout", "float32", length) for length in (8192, 32768))
    short, long = (temporary_bytes(compiled("blockwise", "h100-1", call)) for call in calls)
    assert long <= 4 * short < 32768**2 / 4


@pytest.mark.parametrize("features", ["causal", "causal window packed"])
def test_cudnn_takes_stacked_trials(features):
    text = compiled("cudnn", "h100-1", stacked(abstract_call(features, length=512, batch=2)), jax.vmap).as_text()
    assert "fmha" in text
    assert "Backward" in text


@pytest.mark.parametrize(
    ("features", "dim", "dtype", "length", "topology"),
    [
        ("causal packed", 64, "bfloat16", 16384, "a100-1"),
        ("causal packed", 128, "bfloat16", 16384, "b200-1"),
        *(
            (*case, topology)
            for topology in ("a100-1", "h100-1", "b200-1")
            for case in (
                ("causal window packed softcap", 128, "bfloat16", 16384),
                ("cross packed", 64, "float16", 16384 + 197),
                ("", 64, "bfloat16", 16384 + 197),
                ("causal cross", 128, "bfloat16", 16384),
            )
        ),
    ],
)
@pytest.mark.sampled(7)
def test_tokamax_takes_stacked_trials_with_nothing_length_by_length(features, dim, dtype, length, topology):
    program = compiled("tokamax", topology, stacked(abstract_call(features, dtype, length, dim), 2), jax.vmap)
    assert program.as_text().count('custom_call_target="mosaic_gpu') >= 3
    assert temporary_bytes(program) < length**2
