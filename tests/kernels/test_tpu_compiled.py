"""Our TPU kernel and JAX's, under the real TPU compiler."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import typed

from jaxformer.data.batches import TrainingBatches
from jaxformer.kernels.call import AttentionCall, Mask
from jaxformer.kernels.choice import BACKENDS
from jaxformer.parallel.target import Target, targeting
from jaxformer.planning.topology import devices_of
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training.compiled import CompiledSteps, shapes_of
from jaxformer.training.corpus import prepare
from jaxformer.training.mesh import checked_mesh
from jaxformer.training.static_config import separate

pytestmark = pytest.mark.tpu_compiler


def compiled(backend, topology, length=250, batch=2, heads=4, dim=64, dtype="bfloat16", blocks=(128, 128)):
    """Both passes, with every kind of mask that the backend has."""
    device = devices_of(topology)[0]
    where = NamedSharding(Mesh([device], "x"), PartitionSpec())

    def shaped(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=where)

    q, k, ids = (
        shaped(dtype, batch, length, heads, dim),
        shaped(dtype, batch, length, heads // 2, dim),
        shaped("int32", batch, length),
    )
    call = AttentionCall(q, k, k, Mask(True, length - 50, ids, ids), softcap=30.0, blocks=blocks)
    if backend == "flash_tpu":
        mask = call.mask.replace(prefix=shaped(bool, batch, length))
        call = call.replace(mask=mask, slopes=shaped("float32", heads))

    def both_passes(call):
        out, pull = jax.vjp(lambda q, k, v: BACKENDS[backend].run(call.replace(q=q, k=k, v=v)), call.q, call.k, call.v)
        return out, pull(out)

    with targeting(Target.of(device)):
        return jax.jit(both_passes).lower(call).compile()


def kernels(program):
    return re.findall(r'%(\w+)\S* = .*custom_call_target="tpu_custom_call"', program.as_text())


@pytest.mark.parametrize("backend", ["flash_tpu", "splash"])
@pytest.mark.parametrize(
    ("topology", "dim", "dtype"),
    [("v4-8", 64, "bfloat16"), ("v5e-8", 64, "float32"), ("v5p-8", 128, "bfloat16"), ("v6e-8", 128, "bfloat16")],
)
def test_each_generation(backend, topology, dim, dtype):
    assert len(kernels(compiled(backend, topology, dim=dim, dtype=dtype))) == 3


def test_memory_grows_linearly():
    def bytes_per_token(length):
        used = compiled("flash_tpu", "v5p-8", length, batch=8, heads=32, dim=128).memory_analysis()
        return (used.temp_size_in_bytes + used.argument_size_in_bytes + used.output_size_in_bytes) / length

    short, long = bytes_per_token(2048), bytes_per_token(32768)
    assert long == pytest.approx(short, rel=0.1)


@pytest.mark.parametrize(
    ("fields", "backend", "kernel"),
    [
        ({"mesh.context": 2, "model.attention_backend": "flash_tpu"}, "flash_tpu", "flash_backward_kv"),
        ({"mesh.data": 2, "data.mask_documents": False}, "splash", "splash_mha_dkv"),
    ],
)
def test_inside_the_sharded_train_step(tiny, fields, backend, kernel):
    model = {"model.width": 256, "model.num_heads": 4, "model.num_kv_heads": 2, "model.dtype": "bfloat16"}
    config = typed(
        tiny | model | {"data.seq_len": 256, "data.packing": "whole", "mesh.fsdp": 2, "mesh.tensor": 2} | fields
    )
    corpus = prepare(config)
    features = config.objective.name.features(
        TrainingBatches(corpus.train, (), 0, config.train.batch_size).at(0), corpus.task
    )
    static, hyperparams = separate(corpus.task, OpenedModels())
    steps = CompiledSteps(
        static, checked_mesh(config, devices_of("v5e-8")), shapes_of(features), shapes_of(hyperparams)
    )
    assert steps.attention_backends == [backend]
    assert any(kernel in name for name in kernels(steps.step))
    assert backend != "flash_tpu" or "collective-permute" in steps.step.as_text()
