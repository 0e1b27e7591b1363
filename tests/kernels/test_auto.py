"""What holds for every backend that `auto` can take: memory linear in the length, and stacked trials of packed rows."""

from functools import partial

import jax
import numpy as np
import pytest
from attention_support import (
    A100,
    B200,
    CPU,
    H100,
    TPU,
    abstract_call,
    assert_right_when_stacked,
    both_passes,
    largest_array,
    packed_trials,
    stacked,
)
from support import model_with_weights

from jaxformer.kernels import blockwise, choice, dispatch, results, tiled, tokamax
from jaxformer.kernels.choice import BACKENDS, Choice, choose, expecting_checks, kind_of
from jaxformer.kernels.cudnn import cudnn_attention
from jaxformer.kernels.results import RaceResult
from jaxformer.parallel.target import targeting

LENGTH = 4096
KINDS = ["causal", "causal packed", "window packed softcap", "cross packed", "causal prefix alibi"]
KINDS += ["causal window packed global shared relative dropout"]
slow, gpu_compiler = pytest.mark.slow, pytest.mark.gpu_compiler


@pytest.fixture(autouse=True)
def _own_results(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXFORMER_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("blockwise", CPU),
        ("blockwise", H100),
        pytest.param("blockwise", TPU, marks=slow),
        pytest.param("splash", TPU, marks=slow),
        pytest.param("flash_tpu", TPU, marks=slow),
        pytest.param("flash_gpu", H100, marks=slow),
        pytest.param("cudnn", H100, marks=[slow, gpu_compiler]),
    ],
    ids=lambda value: getattr(value, "platform", value),
)
def test_no_array_is_length_by_length(backend, device):
    """Neither among the residuals nor as a temporary. test_gpu_compiled.py reads the same of tokamax."""
    served = 0
    for features, dtype in ((features, dtype) for features in KINDS for dtype in ("float32", "bfloat16")):
        call = abstract_call(features, dtype, LENGTH)
        results.save(device.kind, {kind_of(call): RaceResult((Choice(backend),))})
        with targeting(device):
            if choose(call, "auto", device, ring=False).backend == backend:
                served += 1
                assert largest_array(both_passes(partial(dispatch.run, backend="auto")), call) < LENGTH**2 / 4, features
    assert served


def test_the_reference_does_hold_such_an_array():
    assert largest_array(both_passes(BACKENDS["reference"].run), abstract_call("causal")) >= LENGTH**2


def test_watching_the_largest_logit_is_linear_too():
    assert largest_array(blockwise.largest_logit, abstract_call(KINDS[-1])) < LENGTH**2 / 4


@pytest.mark.parametrize("attention", ["softmax", "transformer_xl"])
def test_a_model_with_relative_positions_is_linear(attention):
    module, variables = model_with_weights({"model.position": "relative", "model.attention": attention})
    tokens = np.zeros((1, LENGTH), np.int32)
    gradient = jax.grad(lambda variables: module.apply(variables, {"inputs": tokens}).hidden.sum())
    assert largest_array(gradient, variables) < LENGTH**2 / 4


def taken(features, device, dtype="bfloat16", earlier=None):
    return choose(abstract_call(features, dtype), "auto", device, False, earlier).backend


@pytest.mark.parametrize(("installed", "otherwise"), [(False, "blockwise"), (True, "tokamax")])
def test_the_defaults(monkeypatch, installed, otherwise):
    monkeypatch.setattr(tokamax, "is_installed", lambda: installed)
    for gpu in (A100, H100, B200):
        assert [taken(kind, gpu) for kind in KINDS[:2]] == ["cudnn", "blockwise"]
        assert taken("causal", gpu, "float32") == "blockwise"
    assert [taken(kind, TPU) for kind in KINDS[:2]] == ["splash", "blockwise"]
    assert taken("causal", CPU) == "blockwise"
    with expecting_checks():
        assert [taken("causal packed", gpu) for gpu in (A100, H100, B200)] == [otherwise, "flash_gpu", otherwise]
        assert taken("causal", H100) == "cudnn"


@pytest.mark.parametrize(("backend", "device"), [("cudnn", H100), ("splash", TPU)])
def test_a_backend_that_skips_no_documents_gets_them_only_from_a_run_that_recorded_it(backend, device):
    results.save(
        device.kind, {kind_of(abstract_call("causal packed")): RaceResult((Choice(backend), Choice("blockwise")))}
    )
    assert taken("causal packed", device) == choice.FALLBACK
    assert taken("causal packed", device, earlier=Choice(backend)) == backend


@pytest.mark.parametrize(
    "run",
    [
        BACKENDS["blockwise"].run,
        partial(cudnn_attention, implementation="xla"),
        pytest.param(BACKENDS["flash_tpu"].run, marks=slow),
        pytest.param(BACKENDS["splash"].run, marks=slow),
    ],
    ids=["blockwise", "cudnn", "flash_tpu", "splash"],
)
def test_stacked_trials_each_keep_their_own_documents(monkeypatch, run):
    monkeypatch.setattr(blockwise, "SHORT_ROW", 0)
    monkeypatch.setattr(tiled, "CPU_TILE", (64, 0))
    ids = np.array([[np.repeat([1, 2, 0], [a, 250 - a, 6]) for a in cuts] for cuts in ((128, 10), (250, 130))])
    calls, d_out = packed_trials(ids, "float32", 8, causal=True)
    assert_right_when_stacked(run, calls.replace(blocks=(128, 128)), d_out)


@slow
@pytest.mark.parametrize("backend", ["flash_tpu", "splash", "blockwise"])
def test_stacked_trials_lower_for_a_tpu(backend):
    with targeting(TPU):
        traced = jax.jit(jax.vmap(both_passes(BACKENDS[backend].run))).trace(stacked(abstract_call("causal packed")))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert ("tpu_custom_call" in text) == (backend != "blockwise")
    assert f"{LENGTH}x{LENGTH}" not in text
