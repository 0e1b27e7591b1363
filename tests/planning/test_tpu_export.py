"""llama_1b's sharded step, exported for the TPU platform. That lowers its kernels, and needs no TPU compiler."""

import re

import jax
import pytest

from jaxformer.parallel.target import Target, targeting
from jaxformer.planning import blank
from jaxformer.training.mesh import checked_mesh
from jaxformer.training.resolve import resolve


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "fields", "kernel"),
    [
        ("splash", {"mesh.data": 2, "train.microbatches": 2, "data.mask_documents": False}, "splash_mha_dkv"),
        ("flash_tpu", {"mesh.context": 2, "mesh.tensor": 2}, "flash_backward_kv"),
    ],
)
def test_the_sharded_step_exports_with_each_kernel(backend, fields, kernel):
    config = resolve("llama_1b", fields | {"model.attention_backend": backend})[0]
    with targeting(Target("tpu", "TPU v5 lite")):
        compiled = blank.trace(config, checked_mesh(config))
        arguments = compiled.abstract_state, *compiled.abstract_inputs, jax.ShapeDtypeStruct((), "float32")
        with compiled.tracing():
            exported = jax.export.export(jax.jit(compiled.packed_step), platforms=["tpu"])(*arguments)
    kernels = re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', exported.mlir_module())
    assert (exported.platforms, exported.nr_devices) == (("tpu",), 8)
    assert len(set(kernels)) == 3  # Forward, and the gradients of queries and of keys with values.
    assert any(kernel in name for name in kernels)
