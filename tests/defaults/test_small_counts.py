"""Intervals and verdicts from few examples, through the public interface."""

import json
import math
from pathlib import Path

import pytest
from scipy import stats
from support import prose, tiny_fields

import jaxformer

TASK = '''
from jaxformer import register
from jaxformer.evaluation import EvalTask


@register("task", "marks")
class Marks(EvalTask):
    """A line of digits. The model's window says which is its mark."""

    metrics = {"right": True}
    plain_text = "line"

    def predict(self, job):
        place = (job.model.config.window or 2) - 2
        return [{"record": at, "right": int(item.fields["text"][place])} for at, item in enumerate(job.items)]
'''


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small_counts") / "run"
    jaxformer.train(tiny_fields(corpus) | {"train.steps": 1}, folder)
    return folder


def write_marks(lines):
    Path("marks.py").write_text(TASK)
    Path("marks.txt").write_text("".join(f"{line} {index}\n" for index, line in enumerate(lines)))


def marked(run, lines):
    """A result for each column of the lines, in the folders 0, 1 and so on."""
    write_marks(lines)
    return [
        jaxformer.evaluate(
            run, "marks", "marks.txt", workdir=str(at), overrides={"imports": ["marks.py"], "model.window": at + 2}
        )
        for at in range(len(lines[0]))
    ]


def test_three_right_of_three_is_not_certain(run):
    assert marked(run, ["1"] * 3)[0]["ci95"]["right"] == pytest.approx(list(stats.binomtest(3, 3).proportion_ci()))


def test_four_wins_in_sixty_get_mcnemars_p_and_no_verdict(run):
    marked(run, ["01"] * 4 + ["11"] * 40 + ["00"] * 16)
    arm = jaxformer.report("0", "1")["arms"][1]
    assert (arm["verdict"], arm["p"]) == ("inconclusive", pytest.approx(0.125))
    assert arm["delta_ci95"][0] < 0 < arm["delta"] < arm["delta_ci95"][1]


def test_evaluations_are_equivalent_only_within_a_margin_that_holds_their_interval(run):
    marked(run, ["01"] * 2 + ["10"] * 2 + ["11"] * 56)
    plain = jaxformer.report("0", "1")["arms"][1]
    end = plain["delta_ci95"][1]
    assert f"at most {end:+.3g}" in plain["note"]
    verdicts = [jaxformer.report("0", "1", margin=end * factor)["arms"][1]["verdict"] for factor in (0.99, 1.01)]
    assert verdicts == ["inconclusive", "equivalent"]


def test_all_against_none_gets_its_verdict(run):
    marked(run, ["01"] * 40)
    arm = jaxformer.report("0", "1")["arms"][1]
    assert (arm["verdict"], arm["p"]) == ("better", pytest.approx(2**-39, rel=1e-6, abs=0))
    assert arm["delta_ci95"] == pytest.approx([2 * 0.025 ** (1 / 40) - 1, 1])


@pytest.mark.slow
def test_all_against_none_gets_its_verdict_under_several_seeds(tiny):
    write_marks(["01"] * 40)
    fields = tiny | {"imports": ["marks.py"], "eval.task": "marks", "eval.data": ["marks.txt"], "train.steps": 1}
    arms = jaxformer.grid({"model.window": [2, 3]})
    summary = jaxformer.sweep(jaxformer.Experiment(fields, arms, seeds=[0, 1, 2], metric="eval/right"), "sweep")
    assert summary["arms"][1]["verdict"] == "better"
    assert "0.82 to 1.00, over examples" in summary["answer"]


def test_more_of_the_same_documents_does_not_narrow_perplexitys_interval(run):
    """Five documents are five draws, however many windows each has."""

    def width(copies):
        texts = [f"{line:<32.32}" * copies for line in (*prose(3), "QXZ#" * 8, "a" * 32)]
        Path("documents.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        low, high = jaxformer.evaluate(run, "perplexity", "documents.jsonl")["ci95"]["perplexity"]
        return math.log(high / low)

    assert width(16) > 0.8 * width(1)


def as_stored_before(*folders):
    for file in (Path(folder, "evaluation.json") for folder in folders):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"jaxformer_format": 1, "ci95": {"right": [1, 1]}}))


def test_a_report_gives_an_older_evaluation_its_exact_interval(run):
    marked(run, ["11"] * 3)
    as_stored_before("0", "1")
    exact = pytest.approx([0.025 ** (1 / 3), 1])
    assert [arm["ci95"] for arm in jaxformer.report("0", "1")["arms"]] == [exact, exact]
    assert [result["ci95"]["right"] for result in marked(run, ["11"] * 3)] == [exact, exact]


def test_a_card_gives_an_older_evaluation_its_exact_interval(run):
    write_marks(["1"] * 3)
    jaxformer.evaluate(run, "marks", "marks.txt", workdir="old", overrides={"imports": ["marks.py"]})
    as_stored_before("old")
    assert "| right | 1.0000 [0.2924, 1.0000] |" in jaxformer.model_card(run, ["old"])["text"]
