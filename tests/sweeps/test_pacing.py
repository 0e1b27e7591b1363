"""Stacks that cannot start, and sweeps on a machine with several devices."""

import logging
import signal
from pathlib import Path

import jax
import pytest
from spying import hashes
from support import assert_trees_close, saved

import jaxformer
from jaxformer import Experiment, Trainer, grid
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.parallel import lanes
from jaxformer.sweeps import pacing, stacking
from jaxformer.sweeps.pacing import Pace
from jaxformer.training import trainer

NO_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 80.00GiB."


def rates(fields, count):
    return Experiment(fields, grid({"optim.lr": [0.01 * (1 + index) for index in range(count)]}), [0])


def manifests(result):
    return [RunFolder(Path(trial["workdir"])).manifest().to_json() for trial in result["trials"]]


def break_stacks(monkeypatch, when):
    def fail(*_):
        raise TypeError("cannot reshape") if when == "tracing" else RuntimeError(NO_MEMORY)

    def initial_state(setup, real=Trainer.init):
        return fail() if lanes.shares_device() else real(setup)

    if when == "filling":
        monkeypatch.setattr(Trainer, "init", initial_state)
    monkeypatch.setattr(stacking, "_stacked_steps", lambda *_: [fail] if when == "running" else [])
    monkeypatch.setattr(stacking, "_compile", fail)


def stop_at_step_3(monkeypatch):
    def rate(optim, steps, step, real=trainer.learning_rate):
        if step == 3:
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        return real(optim, steps, step)

    monkeypatch.setattr(trainer, "learning_rate", rate)


@pytest.mark.parametrize("when", ["tracing", "filling", "running"])
def test_the_trials_of_a_stack_that_cannot_start_run_as_they_would_alone(tiny, monkeypatch, caplog, when):
    break_stacks(monkeypatch, when)
    experiment = rates(tiny, 4 if when == "tracing" else 2)
    result = jaxformer.sweep(experiment, "sweep", stack=2)
    assert {(trial["status"], trial["step"]) for trial in result["trials"]} == {("done", 6)}
    assert {(manifest["stack"], *manifest["history"]) for manifest in manifests(result)} == {(None,)}
    assert hashes(result)[0] == jaxformer.train(tiny, "alone")["params_sha256"]
    (line,) = (record.message for record in caplog.records if "unstacked" in record.message)
    assert ("cannot reshape" if when == "tracing" else "Out of memory") in line
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.slow
@pytest.mark.results
def test_they_then_get_a_device_each(tiny, monkeypatch):
    break_stacks(monkeypatch, "tracing")
    devices = set()

    def rate(optim, steps, step, real=trainer.learning_rate):
        devices.update([lanes.devices()[0].id] if step > 1 else [])
        return real(optim, steps, step)

    monkeypatch.setattr(trainer, "learning_rate", rate)
    monkeypatch.setattr(pacing, "_on_accelerator", lambda: True)
    result = jaxformer.sweep(rates(tiny | {"mesh.data": -1}, 2), "sweep", stack=2)
    assert ([trial["status"] for trial in result["trials"]], devices) == (["done"] * 2, {0, 1})


@pytest.mark.slow
def test_a_stack_that_can_no_longer_start_goes_on_unstacked_and_says_from_where(tiny, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at_step_3(patch)
        stopped = jaxformer.sweep(rates(tiny, 3), "sweep", stack=3)["trials"]
    break_stacks(monkeypatch, "running")
    assert jaxformer.train(tiny, stopped[0]["workdir"])["status"] == "done"
    result = jaxformer.sweep(rates(tiny, 3), "sweep")
    assert {trial["status"] for trial in result["trials"]} == {"done"}
    for slot, manifest in enumerate(manifests(result)):
        assert manifest["stack"] is None
        (entry,) = manifest["history"]
        assert (entry["step"], entry["changes"]) == (stopped[slot]["step"], {"devices.stack": [[3, slot], None]})


@pytest.mark.slow
def test_a_stack_of_packed_rows_gives_each_trial_what_it_gets_alone_on_all_devices(tiny):
    fields = tiny | {
        "data.seq_len": 160,
        "data.packing": "whole",
        "optim.name": "sgd",
        "optim.lr": 0.3,
        "mesh.data": -1,
    }
    result = jaxformer.sweep(Experiment(fields, [{}], [0, 1]), "sweep", stack=2)
    for slot, manifest in enumerate(manifests(result)):
        assert (manifest["stack"], manifest["devices"]["mesh"]["data"]) == ([2, slot], 1)
        assert all("packed" in kind for kind in manifest["attention_choices"])
    jaxformer.train(fields | {"seed": 1}, "alone")
    assert_trees_close(saved(result["trials"][1]["workdir"], 6), saved("alone", 6))


@pytest.mark.slow
def test_trials_at_once_share_out_the_devices_and_keep_their_share_when_resumed(tiny, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "jaxformer")
    experiment = rates(tiny | {"mesh.data": -1}, 2)
    with monkeypatch.context() as patch:
        stop_at_step_3(patch)
        jaxformer.sweep(experiment, "sweep", parallel=2)
    assert "Each trial takes mesh.data=4" in caplog.text
    result = jaxformer.sweep(experiment, "sweep")
    resumed = manifests(result)[0]
    assert (resumed["devices"]["mesh"]["data"], resumed["history"]) == (4, [])
    assert hashes(result)[0] == jaxformer.train(tiny | {"mesh.data": 4}, "alone")["params_sha256"]


SPREAD, STACKED = Pace(8, 1), Pace(8, stacked=True)


@pytest.mark.parametrize(
    ("fields", "failing", "chosen"),
    [
        ({}, [], STACKED),
        ({}, [STACKED], SPREAD),
        ({}, [SPREAD], STACKED),
        ({}, [SPREAD, STACKED], Pace()),
        ({}, [Pace()], SPREAD),
        ({"mesh.data": -1}, [], STACKED._replace(copies=1)),
        ({"mesh.data": -1}, [STACKED], SPREAD._replace(copies=1)),
        ({"mesh.data": -1, "train.deterministic": True}, [], Pace()),
        ({"mesh.data": -1, "mesh.tensor": 2}, [], Pace(4, 2, copies=1)),
        ({"mesh.fsdp": -1}, [], Pace()),
    ],
    ids=str,
)
def test_on_eight_accelerators_the_fastest_way_that_works_is_taken(tiny, monkeypatch, fields, failing, chosen):
    def seconds(config, pace, steps, set_up):
        if pace._replace(copies=None) in failing:
            raise RuntimeError(NO_MEMORY)
        return 0.001 if pace.stacked else 0.002 if pace.lanes > 1 else 0.01

    monkeypatch.setattr(pacing, "_seconds", seconds)
    monkeypatch.setattr(pacing, "_on_accelerator", lambda: True)
    config = jaxformer.api.resolve(tiny | fields, {})[0]
    assert jax.device_count() == 8
    assert pacing.fastest(config, 12, True, lambda own: Trainer(own), "trial") == chosen


@pytest.mark.slow
def test_every_way_is_really_measured(tiny, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "jaxformer")
    monkeypatch.setattr(pacing, "_on_accelerator", lambda: True)
    monkeypatch.setattr(pacing, "FEWEST_STEPS", 1)
    monkeypatch.setattr(pacing, "FILLS_DEVICE", 100)
    monkeypatch.setattr(pacing, "GAIN", 0)
    break_stacks(monkeypatch, "tracing")
    result = jaxformer.sweep(rates(tiny | {"mesh.data": -1}, 2), "sweep")
    assert "Measuring trials 2 stacked (mesh.data=1) failed" in caplog.text
    assert [manifest["devices"]["mesh"]["data"] for manifest in manifests(result)] == [4, 4]
    assert {trial["status"] for trial in result["trials"]} == {"done"}
