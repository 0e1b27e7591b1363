"""What "auto" precision meant stays with a run and a sweep, and results of different dtypes are kept apart."""

import json
import shutil
from pathlib import Path

import pytest
from lowered import PLAIN_GPU, V100, pretending
from made_up import MANIFEST, outcome
from support import prose, tiny_fields, typed
from tasks import GPT2

import jaxformer
from jaxformer import Experiment, UserError, grid
from jaxformer.inference.loading import same_on_any_device
from jaxformer.sweeps.local import Local
from jaxformer.sweeps.outcomes import Arm
from jaxformer.sweeps.plan import make_plan
from jaxformer.sweeps.runner import Launch
from jaxformer.sweeps.scales import obstacle_between

AUTO = ["dtype", "matmul_precision"]


def recorded(folder):
    return json.loads(Path(folder, "manifest.json").read_text())["precision"]


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """The fields of a run, and its folder, paused half-way on a GPU."""
    home = tmp_path_factory.mktemp("precision")
    (home / "corpus.txt").write_text("\n".join(prose(60)))
    fields = tiny_fields(home / "corpus.txt") | GPT2 | {"train.steps": 2}
    with pretending(PLAIN_GPU):
        jaxformer.Trainer(typed(fields), home / "run").fit(until=1)
    return fields, home / "run"


def test_a_run_and_its_branch_keep_their_dtype_on_another_device(on_gpu):
    fields, paused = on_gpu
    had = {"dtype": "bfloat16", "matmul_precision": "highest", "auto": AUTO}
    assert recorded(shutil.copytree(paused, "run")) == had
    with pytest.raises(UserError, match=r"model\.dtype: 'bfloat16' -> 'float32'"):
        jaxformer.train(fields | {"model.dtype": "float32"}, "run")
    resumed, branch = jaxformer.train(fields, "run"), jaxformer.train(fields, "branch", start_from=f"{paused}@1")
    assert (resumed["status"], recorded("run"), recorded("branch")) == ("done", had, had)
    assert resumed["params_sha256"] == branch["params_sha256"]
    assert json.loads(Path("run/manifest.json").read_text())["history"] == []


def test_a_model_is_loaded_in_bfloat16_only_if_it_was_made_in_it_and_the_device_has_it(on_gpu):
    def dtypes():
        return [jaxformer.load(name).config.dtype for name in (on_gpu[1], "bfloat16", "float16", "float32")]

    jaxformer.export(on_gpu[1], "float32")
    for name, key in (("bfloat16", "torch_dtype"), ("float16", "dtype")):
        settings = Path(shutil.copytree("float32", name), "config.json")
        others = {k: x for k, x in json.loads(settings.read_text()).items() if "dtype" not in k}
        settings.write_text(json.dumps(others | {key: name}))
    assert dtypes() == ["float32"] * 4
    with pretending(V100):
        assert dtypes() == ["float32"] * 4
    with pretending(PLAIN_GPU):
        assert dtypes() == ["bfloat16", "bfloat16", "float32", "float32"]
        assert jaxformer.load("float32", {"model.dtype": "auto"}).config.dtype == "bfloat16"
        assert jaxformer.load("bfloat16", same_on_any_device("bfloat16")).config.dtype == "float32"


def test_fine_tuning_inherits_only_a_dtype_that_was_chosen(on_gpu):
    def inherited(base):
        return typed({"model.pretrained": str(base)}).model.dtype

    manifest = Path(shutil.copytree(on_gpu[1], "chosen"), "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"precision": recorded("chosen") | {"auto": []}}))
    assert (inherited(on_gpu[1]), inherited("chosen")) == ("auto", "bfloat16")
    assert jaxformer.load("chosen").config.dtype == "bfloat16"


def test_evaluations_in_two_dtypes_are_kept_apart_and_labelled(on_gpu):
    def evaluated():
        return jaxformer.evaluate(on_gpu[1], "perplexity", "text.txt", overrides={"mesh.data": 1})

    Path("text.txt").write_text("\n".join(prose(4)))
    with pretending(PLAIN_GPU):
        first = evaluated()
    second = evaluated()
    assert [each["precision"]["dtype"] for each in (first, second)] == ["bfloat16", "float32"]
    compared = jaxformer.report(first["workdir"], second["workdir"])
    assert [arm["overrides"]["model.dtype"] for arm in compared["arms"]] == ["bfloat16", "float32"]
    assert any("different types" in warning for warning in compared["warnings"])


@pytest.mark.slow
def test_asking_for_float32_finds_a_default_folder_of_its_own(tiny):
    fields = tiny | {"train.steps": 0}
    with pretending(PLAIN_GPU):
        folders = [jaxformer.train(fields | more)["workdir"] for more in ({}, {"model.dtype": "float32"}) * 2]
    assert [recorded(folder)["dtype"] for folder in folders[:2]] == ["bfloat16", "float32"]
    assert folders[:2] == folders[2:]


@pytest.mark.slow
def test_a_sweep_goes_on_in_its_dtype_on_another_device(on_gpu):
    Path("text.txt").write_text("\n".join(prose(4)))
    benchmarks = {"text": {"task": "perplexity", "data": "text.txt"}}
    experiment = Experiment(on_gpu[0], grid({"optim.lr": [0.01, 0.02]}), seeds=[0], benchmarks=benchmarks)
    with pretending(PLAIN_GPU):
        jaxformer.sweep(experiment, "sweep", trial=1)
    trials = jaxformer.sweep(experiment, "sweep")["trials"]
    assert [recorded(trial["workdir"])["dtype"] for trial in trials] == ["bfloat16"] * 2
    scored = [json.loads(file.read_text())["precision"]["dtype"] for file in Path("sweep").rglob("evaluation.json")]
    assert scored == ["bfloat16"] * 3  # With the untrained model's.


def test_the_first_process_to_train_decides_for_a_sweep_and_not_its_launcher(tiny):
    plan = make_plan(Experiment(tiny, [{}, {"model.dtype": "float32", "optim.lr": 0.1}], seeds=[0]), {})
    launcher = Launch(plan, Path("sweep"), None, Local()).sweep
    with pretending(PLAIN_GPU):
        Launch(plan, Path("sweep"), None, Local()).sweep.settle_precision()
    launcher.settle_precision()
    assert [trial.config.model.dtype for trial in launcher.plan.trials] == ["bfloat16", "float32"]
    assert list(launcher.plan.by_name) == list(plan.by_name)


def test_arms_of_auto_and_float32_are_refused(tiny):
    with pytest.raises(UserError, match="Name the precision of both"):
        make_plan(Experiment(tiny, [{}, {"model.dtype": "float32"}]), {})


@pytest.mark.parametrize(("auto", "is_compared"), [(AUTO, False), ([], True)])
def test_a_report_compares_dtypes_only_if_one_was_chosen(auto, is_compared):
    def arm(dtype, auto):
        return Arm({}, [outcome(1.0, manifest=MANIFEST | {"precision": {"dtype": dtype, "auto": auto}})])

    assert (not obstacle_between(arm("float32", AUTO), arm("bfloat16", auto), "eval/loss")) == is_compared
