"""After an edit of the user's code, a sweep runs again just the arms that the edit can change."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
from support import snapshot

import jaxformer
from jaxformer import Experiment, UserError, grid
from jaxformer.checkpoints import saved_code
from jaxformer.core import registry

IDEAS = """
from constants import GAIN
from jaxformer import register
from jaxformer.training.schedules import Schedule

FLOOR = 0.25


@register("schedule", "steep")
class Steep(Schedule):
    def __call__(self, *arguments):
        return GAIN


@register("schedule", "low")
class Low(Schedule):
    def __call__(self, *arguments):
        return FLOOR
"""
ARMS = grid({"optim.schedule": ["constant", "steep", "low"]})


@pytest.fixture
def fields(tiny, monkeypatch):
    """Schedules run on the host, so all arms share one compiled step."""
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("ideas.py").write_text(IDEAS)
    Path("constants.py").write_text("GAIN = 2.0\n")
    return tiny | {"imports": ["ideas.py"], "train.steps": 2, "optim.warmup_steps": 0, "optim.final_lr_fraction": 0}


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def due(experiment, workdir=None):
    listed = jaxformer.sweep(experiment, workdir, dry_run=True)
    return [trial["status"] != "finished" for trial in listed["trials"]]


def weights(result):
    return [trial["params_sha256"] for trial in result["trials"]]


def test_a_comment_runs_nothing_and_a_constant_only_the_arm_that_reads_it(fields):
    experiment = Experiment(fields, ARMS, seeds=[0])
    first = jaxformer.sweep(experiment)
    before = snapshot("runs")
    edit("ideas.py", "FLOOR =", "# Why.\nUNUSED = 1\nFLOOR =")
    assert jaxformer.sweep(experiment)["trials"] == first["trials"]
    assert snapshot("runs") == before
    assert jaxformer.report(first["workdir"], output="a.csv")["warnings"] == []

    edit("constants.py", "2.0", "3.0")
    (warning,) = jaxformer.report(first["workdir"], output="a.csv")["warnings"]
    assert "since been edited, in constants.py." in warning
    assert due(experiment) == [False, True, False]
    assert snapshot("runs") == before
    second = jaxformer.sweep(experiment)
    assert (second["workdir"], second["warnings"]) == (first["workdir"], [])
    assert [path.name for path in Path("runs").glob("*/*.old*")] == [Path(first["trials"][1]["workdir"]).name + ".old1"]
    assert weights(first) != weights(second) == weights(jaxformer.sweep(experiment, "afresh"))

    joined = jaxformer.report(first["workdir"], "afresh")
    assert (len(joined["arms"]), joined["warnings"]) == (3, [])
    shown = jaxformer.report(first["workdir"], earlier=True)
    assert [arm["mean"] for arm in shown["arms"]] == [arm["mean"] for arm in (*second["arms"], first["arms"][1])]
    assert (shown["arms"][3]["label"], shown["warnings"]) == ("optim.schedule=steep (earlier version 1)", [])


def test_an_earlier_version_counts_in_the_correction_whether_it_is_shown_or_not(fields):
    experiment = Experiment(fields, ARMS[:2], seeds=[0, 1])
    jaxformer.sweep(experiment, "sweep")
    edit("constants.py", "2.0", "3.0")
    arms = jaxformer.sweep(experiment, "sweep")["arms"]
    assert arms[1]["p_holm"] == pytest.approx(2 * arms[1]["p"])
    assert jaxformer.report("sweep")["arms"] == arms == jaxformer.report("sweep", earlier=True)["arms"][:2]


@pytest.mark.slow
def test_each_earlier_version_is_one_arm_unless_it_is_the_present_one(fields):
    words = {"task": "perplexity", "data": fields["data.train"], "eval.limit": 2}
    experiment = Experiment(fields, ARMS[:2], seeds=[0, 1], metric="text/perplexity", benchmarks={"text": words})
    means = [jaxformer.sweep(experiment, "sweep", seeds=[0])["arms"][1]["mean"]]
    evaluations = set(Path("sweep").rglob("evaluation.json"))
    for old, new in (("2.0", "2.0  # Why."), ("2.0", "3.0"), ("3.0", "4.0"), ("4.0", "3.0")):
        edit("constants.py", old, new)
        result = jaxformer.sweep(experiment, "sweep", earlier=True)
        means.append(result["arms"][1]["mean"])
        assert not [warning for warning in result["warnings"] if "source" in warning]
    assert [(arm["n"], arm["mean"]) for arm in result["arms"][1:]] == [(2, means[at]) for at in (2, 1, 3)]
    for kept in (Path("sweep/untrained"), Path(result["trials"][0]["workdir"])):
        assert set(kept.rglob("evaluation.json")) <= evaluations


@pytest.mark.slow
def test_an_idea_in_the_experiments_own_file(fields):
    del fields["imports"]
    Path("ideas.py").write_text(
        f"{IDEAS}\nfrom jaxformer import Experiment, grid\ndef get_experiment():\n"
        f"    return Experiment({fields!r}, grid({{'optim.schedule': ['constant', 'steep']}}), [0])"
    )
    jaxformer.sweep("ideas.py")
    edit("ideas.py", "'steep']", "'steep', 'low']")
    assert due("ideas.py") == [False, False, True]
    assert jaxformer.sweep("ideas.py")["warnings"] == []
    edit("ideas.py", "0.25", "0.5")
    assert due("ideas.py") == [False, False, True]
    # The baseline has no option from this file, but runs in the process that the file patches.
    edit("ideas.py", "FLOOR =", "import sys\nsys.last_patch = 1\nFLOOR =")
    assert due("ideas.py") == [True, True, True]
    jaxformer.sweep("ideas.py")
    edit("ideas.py", "= 1", "= 1  # Why.")
    assert due("ideas.py") == [False, False, False]
    edit("ideas.py", "= 1", "= 2")
    assert due("ideas.py") == [True, True, True]
    del sys.last_patch


@pytest.mark.slow
def test_a_patch_counts_for_every_arm_and_keeping_results_is_reported(fields):
    experiment = Experiment(fields, ARMS[:2], seeds=[0])
    jaxformer.sweep(experiment, "sweep")
    edit("ideas.py", "FLOOR =", "Schedule.patched = 1\nFLOOR =")
    try:
        assert due(experiment, "sweep") == [True, True]
        warnings = jaxformer.sweep(experiment, "sweep", seeds=[0, 1], on_change="keep")["warnings"]
    finally:
        del jaxformer.training.schedules.Schedule.patched
    assert len([warning for warning in warnings if "source" in warning]) == 3


@pytest.mark.slow
def test_arms_that_were_the_same_run_are_compared_again(fields):
    edit("ideas.py", "0.25", "2.0")
    experiment = Experiment(fields, ARMS, seeds=[0])
    assert jaxformer.sweep(experiment, "sweep")["arms"][2]["verdict"] == "same"
    edit("ideas.py", "2.0", "0.25")
    assert jaxformer.sweep(experiment, "sweep")["arms"][2]["verdict"] != "same"


@pytest.mark.slow
def test_an_edit_of_a_stage_runs_what_starts_from_it(fields):
    last = {path: x for path, x in fields.items() if not path.startswith("model.")}
    experiment = Experiment(last, grid({"first.optim.schedule": ["low", "steep"]}), [0, 1], stages={"first": fields})
    first = jaxformer.sweep(experiment)
    edit("constants.py", "2.0", "2.0  # Why.")
    assert due(experiment) == [False] * 4
    edit("constants.py", "2.0", "3.0")
    assert due(experiment) == [False, False, True, True]
    second = jaxformer.sweep(experiment, earlier=True)
    assert weights(second) == weights(jaxformer.sweep(experiment, "afresh")) + weights(first)[2:]
    assert [arm["n"] for arm in second["arms"]] == [2, 2, 2]


GENERATOR = """
import numpy as np
from jaxformer.data.generator import DataGenerator, Row

@register("generator", "shifted")
class Shifted(DataGenerator):
    vocab_size = 16

    def __call__(self, rng, length):
        tokens = rng.integers(16, size=length)
        return Row(tokens, np.ones(length, bool), (tokens + 3) % 16)
"""


@pytest.mark.slow
def test_an_edit_of_a_generator_runs_only_its_arm(fields):
    Path("ideas.py").write_text(IDEAS + GENERATOR)
    fields = {path: x for path, x in fields.items() if path not in ("data.train", "data.text_unit")}
    experiment = Experiment(fields | {"data.eval_rows": 16}, grid({"data.generator": ["parity", "shifted"]}), [0])
    jaxformer.sweep(experiment)
    edit("ideas.py", "+ 3", "+ 4")
    assert due(experiment) == [False, True]


@pytest.mark.slow
def test_an_older_copy_that_a_benchmark_loads_does_not_stand_in_for_todays_code(fields):
    experiment = Experiment(fields, ARMS[:1], seeds=[0])
    jaxformer.sweep(experiment, "sweep")
    edit("constants.py", "2.0", "3.0")
    words = {"task": "perplexity", "data": fields["data.train"], "eval.limit": 2}
    jaxformer.sweep(Experiment(fields, ARMS[:1], seeds=[0], benchmarks={"text": words}), "sweep")
    assert registry.options("schedule")["steep"]()() == importlib.import_module("constants").GAIN == 3.0


def test_a_run_goes_on_after_a_comment_and_is_refused_after_an_edit(fields):
    fields |= {"optim.schedule": "steep"}
    unbroken = jaxformer.train(fields, "unbroken")
    folder = jaxformer.Trainer(fields).fit(1)["workdir"]
    edit("ideas.py", "0.25", "0.5  # Of another idea.")
    assert jaxformer.train(fields) == unbroken | {"workdir": folder}
    assert {file.read_text() for file in Path(folder).rglob("ideas.py")} == {IDEAS, Path("ideas.py").read_text()}
    edit("constants.py", "2.0", "3.0")
    with pytest.raises(UserError, match=r"These differ from the run's copies: constants\.py\. "):
        jaxformer.train(fields, folder)
    assert jaxformer.Trainer(fields).folder.path != Path(folder)


@pytest.mark.slow
def test_a_copy_that_was_edited_proves_nothing(fields):
    jaxformer.train(fields | {"optim.schedule": "steep"}, "run")
    edit("constants.py", "2.0", "3.0")
    shutil.copy("constants.py", "run/source")
    saved_code._versions.clear()
    with pytest.raises(UserError, match="your Python source"):
        jaxformer.train(fields | {"optim.schedule": "steep"}, "run")
