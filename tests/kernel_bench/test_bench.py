import json
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxformer import UserError, bench_attention
from jaxformer.cli import bench as command
from jaxformer.kernel_bench import bench, measure
from jaxformer.kernel_bench.cases import Case
from jaxformer.kernel_bench.reference import visible
from jaxformer.kernels import attention, blockwise, choice, results
from jaxformer.kernels.backend import Backend
from jaxformer.kernels.choice import BACKENDS, Choice, ranking
from jaxformer.kernels.dispatch import recording_choices
from jaxformer.kernels.results import RaceResult
from jaxformer.parallel.target import Target
from jaxformer.parallel.worker import Lost, Worker

TINY = {"masks": ["causal"], "head_sizes": [8], "lengths": [32], "heads": 2, "kv_heads": 1}
KIND = "bfloat16 dim=64 causal"
CALL = Case("causal", 64, "bfloat16", 32, 1, 1, 1, 4).call()
TPU, GPU, CPU = Target("tpu", "TPU v5 lite"), Target("gpu", "NVIDIA H100", 9.0), Target("cpu", "cpu")


@pytest.fixture(autouse=True)
def _own_results(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXFORMER_CACHE", str(tmp_path / "cache"))


def order(device):
    return [choice.backend for choice in ranking(CALL, device)]


def test_auto_takes_our_kernels_only_where_they_have_passed():
    assert [order(device) for device in (GPU, TPU, CPU)] == [
        ["cudnn", "blockwise"],
        ["splash", "blockwise"],
        ["blockwise"],
    ]
    results.save(TPU.kind, {KIND: RaceResult((Choice("flash_tpu", (1024, 512)),))})
    results.save(TPU.kind, {"another kind": RaceResult()})
    assert ranking(CALL, TPU)[0] == ("flash_tpu", (1024, 512))
    assert order(TPU._replace(kind="TPU v4"))[0] == "splash"
    assert ranking(CALL.replace(softcap=1.0), TPU)[0].backend == "splash"


def test_a_default_that_was_found_wrong_is_not_taken():
    results.save(GPU.kind, {KIND: RaceResult(wrong=("cudnn",))})
    assert order(GPU) == ["blockwise"]
    results.save(GPU.kind, {KIND: RaceResult((Choice("cudnn"),), ("blockwise",))})
    with pytest.raises(UserError, match="blockwise attention backend gave a wrong answer"):
        choice.choose(CALL, "auto", GPU, ring=False)


@pytest.mark.parametrize("change", ["library", "source"])
def test_results_end_with_what_they_were_measured_on(monkeypatch, tmp_path, change):
    monkeypatch.setattr(results, "fingerprint", results.fingerprint.__wrapped__)
    monkeypatch.setattr(results, "__file__", str(tmp_path / "results.py"))
    (tmp_path / "tpu").mkdir()
    results.save(TPU.kind, {KIND: RaceResult((Choice("flash_tpu"),))})
    assert order(TPU)[0] == "flash_tpu"
    if change == "library":
        monkeypatch.setattr(results.metadata, "version", lambda name: "99")
    else:
        (tmp_path / "tpu" / "grid.py").write_text("edited")
    assert order(TPU)[0] == "splash"


@pytest.mark.parametrize(
    "kinds",
    [None, {KIND: 3}, {KIND: [[["gone", None], ["cudnn", None], ["flash_tpu", [7, 7]]], [], []]}],
)
def test_a_damaged_store_leaves_the_defaults(kinds):
    results.save(TPU.kind, {}).write_text(json.dumps({"kinds": kinds}) if kinds else "{")
    assert order(TPU) == ["splash", "blockwise"]


def test_one_of_several_hosts_follows_only_what_the_first_has_shared(monkeypatch):
    results.save(TPU.kind, {KIND: RaceResult((Choice("flash_tpu", (256, 256)),), ("splash",))})
    monkeypatch.setattr(results.jax, "process_count", lambda: 2)
    monkeypatch.setattr(results, "_shared", {})
    assert order(TPU) == ["splash", "blockwise"]
    results.share(TPU.kind)
    assert order(TPU) == ["flash_tpu", "blockwise"]


@pytest.mark.parametrize(
    "mask", ["full", "causal", "window", "causal+window+prefix", "packed+cross", "causal+packed+window+prefix+cross"]
)
def test_only_visible_pairs_count_as_work(mask):
    case = Case(mask, 8, "float32", 200, 3, 2, 1, 30)
    pairs = sum(visible(case.call(), row, np.arange(case.queries)).sum() for row in range(3))
    assert case.flops() == 7 * 2 * 8 * 2 * pairs


def test_a_race(monkeypatch, capsys):
    def tunable(call):
        if call.blocks == (3, 3):
            raise MemoryError
        return blockwise.reference_attention(call)

    def wrong_gradient(call):
        return tunable(call.replace(k=1.01 * call.k - jax.lax.stop_gradient(0.01 * call.k)))

    for name in ("reference", "flash_tpu"):
        monkeypatch.delitem(BACKENDS, name)
    runners = {
        "crashing": Backend(lambda call: 1 / 0),
        "wrong": Backend(wrong_gradient),
        "unable": Backend(tunable, lambda call, device: "no"),
        "tunable": Backend(tunable, block_sizes=((1, 1), (2, 2), (3, 3))),
    }
    for name, backend in runners.items():
        monkeypatch.setitem(BACKENDS, name, backend)
    seconds = iter([2.0, 3.0, 1.0])  # Of blockwise, and of the two block sizes that run.
    monkeypatch.setattr(measure, "_seconds", lambda *_: next(seconds))
    result = bench_attention(**TINY)
    statuses = {record["backend"]: record["status"] for record in result["results"]}
    assert statuses == {"blockwise": "ok", "crashing": "crashed", "wrong": "wrong", "unable": "unable", "tunable": "ok"}
    best = Choice("tunable", (2, 2))
    assert results.load("cpu") == {
        "float32 dim=8 causal": RaceResult((best, Choice("blockwise")), ("wrong",), ("crashing",))
    }
    with recording_choices() as chosen:
        jax.eval_shape(lambda x: attention(x, x, x, causal=True), jnp.zeros((1, 5, 1, 8)))
    assert list(chosen.values()) == [best]
    command.show(result)
    assert "its dk is off by 0.01" in capsys.readouterr().out
    assert not command.succeeded(result)


@pytest.mark.slow
def test_a_fault_in_only_long_rows_is_found(monkeypatch):
    def forgetful(call):
        return blockwise.reference_attention(call.replace(mask=call.mask.replace(window=200)))

    monkeypatch.setitem(BACKENDS, "forgetful", Backend(forgetful))
    result = bench_attention(**TINY | {"lengths": [32, 256]}, backends=["forgetful"])
    assert "at 256 tokens" in result["results"][0]["reason"]
    assert result["stored"] is None


def test_what_cannot_fit_is_not_run(monkeypatch):
    monkeypatch.setattr(measure, "memory_of", lambda device: 100)
    assert bench_attention(**TINY, backends=["reference"])["results"][0]["status"] == "out of memory"


def test_nothing_wins_without_racing_the_default():
    assert bench_attention(**TINY, budget=1e-9)["stored"] is None
    statuses = {"cudnn": "unable", "flash_gpu": "ok", "blockwise": "skipped"}
    records = [{"kind": KIND, "backend": b, "status": s, "blocks": None, "timings": []} for b, s in statuses.items()]
    assert bench._rank(records) == {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": ["casual"]}, "Did you mean causal"),
        ({"masks": ["prefix"]}, r"causal\+prefix"),
        ({"backends": ["triton"]}, "no attention backend"),
        ({"backends": ["cudnn"]}, "cannot be checked: it needs an NVIDIA GPU"),
        ({"dtype": "int8"}, "no dtype"),
        ({"lengths": [0]}, "at least 32"),
        ({"kv_heads": 3}, "not a multiple"),
        ({"budget": 0}, "above 0"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(UserError, match=message):
        bench_attention(**TINY | change)


@pytest.mark.slow
def test_a_worker_that_dies_or_hangs_is_replaced():
    worker = Worker()
    with pytest.raises(Lost, match="status 7"):
        worker.call(60, os._exit, 7)
    with pytest.raises(Lost, match="no answer"):
        worker.call(0.1, time.sleep, 600)
    assert worker.call(60, abs, -2) == 2
    worker.close()
