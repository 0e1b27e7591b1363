"""On an accelerator float32 is multiplied as float32, and bfloat16 at full speed. Read from the traced programs."""

from unittest import mock

import jax
import numpy as np
import pytest
from lowered import CPU, H100, PLAIN_GPU, TPU, V100, equations, matmuls, pretending, recording
from stepping import trained
from support import assert_trees_close, loaded, typed

import jaxformer
from jaxformer.layers.activations import Activation
from jaxformer.parallel import runtime
from jaxformer.parallel.target import targeting
from jaxformer.planning import blank
from jaxformer.training.mesh import checked_mesh

SMALL = {"model.num_layers": 1, "model.width": 128, "model.num_heads": 2, "model.vocab_size": 300, "mesh.data": 1}
SMALL |= {"tokenizer.kind": "byte", "data.seq_len": 256, "train.batch_size": 2}
EXPERTS = 6  # No other axis has this size.
MIXTURE = {"model.num_experts": EXPERTS}


def steps_on(device, fields):
    config = typed(SMALL | fields)
    with targeting(device):
        return blank.trace(config, checked_mesh(config))


def precisions(traced):
    return {each.precision for each in matmuls(traced)}


@pytest.mark.parametrize(("device", "dtype"), [(CPU, "float32"), (V100, "float32"), (TPU, "bfloat16")])
def test_auto_follows_the_device_that_the_step_is_traced_for(device, dtype):
    compiled = steps_on(device, {"model.attention_backend": "blockwise"})
    assert compiled.static.model.dtype == dtype
    assert {str(x.dtype) for x in jax.tree.leaves(compiled.abstract_state.params)} == {"float32"}
    assert {each.operands for each in matmuls(compiled.traced_step)} == {frozenset([dtype])}


@pytest.mark.parametrize(
    "fields",
    [
        MIXTURE | {"optim.name": "muon"},
        pytest.param(
            {"model.attention": "linear", "adapt.method": "lora", "adapt.lora.dora": True}, marks=pytest.mark.slow
        ),
        pytest.param({"model.scan_layers": True, "model.num_layers": 2, "model.remat": "full"}, marks=pytest.mark.slow),
    ],
)
def test_every_matmul_of_a_float32_step_is_exact(fields):
    assert precisions(steps_on(H100, fields | {"model.dtype": "float32"}).traced_step) == {"HIGHEST"}
    assert jax.config.jax_default_matmul_precision is None


def test_a_users_own_matmul_is_exact_too():
    @jaxformer.register("activation", "mixing")
    class Mixing(Activation):
        def __call__(self, x):
            return (x.astype(np.float32) @ np.eye(x.shape[-1], dtype=np.float32)).astype(x.dtype)

    traced = steps_on(H100, {"model.activation": "mixing"}).traced_step
    assert {each.precision for each in matmuls(traced) if each.operands == {"float32"}} == {"HIGHEST"}


@pytest.mark.parametrize(("device", "asked", "expected"), [(H100, "high", "HIGH"), (CPU, "auto", "DEFAULT")])
def test_tf32_can_be_asked_for_and_a_cpu_needs_no_setting(device, asked, expected):
    fields = {"model.dtype": "float32", "model.matmul_precision": asked}
    assert precisions(steps_on(device, fields).traced_step) == {expected}


@pytest.mark.parametrize("backend", ["blockwise", "reference"])
def test_in_bfloat16_only_the_router_pays_for_float32(backend):
    fields = MIXTURE | {"optim.name": "muon", "model.attention_backend": backend, "model.remat": "full"}
    found = matmuls(steps_on(H100, fields).traced_step)
    exact = [each for each in found if each.precision != "DEFAULT"]
    of_router = [each for each in found if any(len(shape) == 2 and EXPERTS in shape for shape in each.shapes)]
    assert len(of_router) == 4  # Forward twice, and two gradients.
    assert exact == of_router


@pytest.mark.parametrize("backend", ["flash_tpu", "splash"])
def test_a_tpu_kernel_is_never_asked_for_exact_products_of_bfloat16(backend):
    """Mosaic lowers that, and only the TPU compiler refuses it."""
    traced = steps_on(TPU, {"model.attention_backend": backend, "model.remat": "full"}).traced_step
    kernels = [each for each in equations(traced.jaxpr.jaxpr) if each.primitive.name == "pallas_call"]
    inside = [each for kernel in kernels for each in equations(kernel.params["jaxpr"])]
    asked = [each.params["precision"] for each in inside if each.primitive.name == "dot_general"]
    assert len(kernels) >= 3
    assert set(asked) == {(jax.lax.Precision.DEFAULT,) * 2}


def test_a_loaded_model_multiplies_float32_exactly(monkeypatch):
    model = loaded({"model.num_layers": 1})
    with recording(monkeypatch, PLAIN_GPU) as seen:
        jaxformer.generate(model, "abc", max_new_tokens=2)
    assert {"begin", "advance"} <= {name for name, *_ in seen}
    assert set().union(*(precisions(trace) for _, trace, _ in seen)) == {"HIGHEST"}


@pytest.mark.parametrize(
    ("platforms", "plugins", "files", "is_set"),
    [
        ("cpu", [1], [1], True),
        ("cuda,cpu", [], [], False),
        (None, [1], [1], False),
        (None, [1], [], True),
        (None, [], [1], True),
    ],
)
def test_the_allocator_is_set_only_for_a_cpu(monkeypatch, platforms, plugins, files, is_set):
    monkeypatch.delenv("JAXFORMER_MALLOPT", raising=False)
    with (
        mock.patch.object(runtime, "ctypes") as ctypes,
        mock.patch.object(runtime, "jax", config=mock.Mock(jax_platforms=platforms)),
        mock.patch.object(runtime, "metadata", entry_points=lambda group: plugins),
        mock.patch.object(runtime, "glob", glob=lambda pattern: files),
        mock.patch.object(runtime, "find_spec", return_value=None),
        mock.patch.object(runtime.platform, "libc_ver", return_value=("glibc", "")),
    ):
        runtime.keep_freed_memory.__wrapped__()
    assert ctypes.CDLL().mallopt.called == is_set


@pytest.mark.slow
def test_exempting_attention_and_muon_changes_no_gradient(tiny, monkeypatch):
    """A CPU multiplies alike at every precision."""
    fields = tiny | {"model.dtype": "bfloat16", "optim.name": "muon", "model.position": "relative", "mesh.data": 2}
    fields |= {"model.attention_dropout": 0.1, "model.remat": "full", "model.attention_backend": "blockwise"}
    with pretending(PLAIN_GPU):
        exempt, exempt_losses = trained(fields, steps=2)
    for module in ("kernels.dispatch", "training.optimizers"):
        monkeypatch.setattr(f"jaxformer.{module}.computing_in", lambda dtype, function: function)
    with pretending(PLAIN_GPU):
        plain, losses = trained(fields, steps=2)
    np.testing.assert_allclose(exempt_losses, losses, rtol=1e-5)
    assert_trees_close(exempt.params, plain.params)
