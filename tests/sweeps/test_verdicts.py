"""Margins, rounds, later looks, and outcomes that are solved, failed or never reached."""

import dataclasses
import json
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import MANIFEST, arm
from scipy import stats

import jaxformer
from jaxformer import Experiment, UserError, grid
from jaxformer.checkpoints.result import RunResult
from jaxformer.reporting import formats, table
from jaxformer.sweeps.allocation import seeds_wanted
from jaxformer.sweeps.comparison import compare
from jaxformer.sweeps.design import Design
from jaxformer.sweeps.differences import OfShares, OfSteps
from jaxformer.sweeps.outcomes import Results
from jaxformer.sweeps.results import read_results
from jaxformer.sweeps.rounds import as_needed

AUTO = Design(max_seeds=16)
NEVER = math.inf


def losses(shifts, seeds=16, seed=0, own=0.02):
    """Each seed moves all arms alike, and each arm by `own`."""
    rng = np.random.default_rng(seed)
    return (2.5 + np.c_[shifts] + rng.normal(0, 0.02, seeds) + rng.normal(0, own, (len(shifts), seeds))).tolist()


def results(rows, design=AUTO, **options):
    return Results([arm(row, overrides={"a": place}) for place, row in enumerate(rows)], design=design, **options)


def judged(rows, design=AUTO, **options):
    return compare(as_needed(results(rows, design, **options)))["arms"][1:]


def set_status(of, place, seeds, status):
    outcomes = of.arms[place].outcomes
    for seed in seeds:
        outcomes[seed] = dataclasses.replace(outcomes[seed], result=RunResult(status))
    return of


def accuracies(rows, design=None):
    """With a little noise about each value."""
    rng, made = np.random.default_rng(0), results(rows, design or Design(), metric="eval/accuracy")
    for each in (outcome for of in made.arms for outcome in of.outcomes if outcome.status == "done"):
        each.result.metrics["eval/accuracy"] = each.result.metrics["eval/loss"] - 0.01 * rng.random()
    return compare(as_needed(dataclasses.replace(made, higher_is_better=True)))


def test_the_shares_of_all_looks_stay_within_the_error_rate():
    long = Design(max_seeds=5000)
    assert long.rounds[:6] == (5, 7, 9, 12, 16, 21)
    assert 0.99 < sum(map(long.share, long.rounds)) < 1
    assert sum(Design(looks=(3,) * count).share(4) for count in range(1, 300)) == pytest.approx(0.25, abs=0.001)
    after_eight = Design(max_seeds=5000, looks=(8,))
    assert after_eight.rounds[:3] == (8, 9, 12)
    assert 0.24 < sum(map(after_eight.share, after_eight.rounds)) < 0.25
    assert Design(looks=(1, 1)).share(3) == Design().share(3) == 1


def test_a_sequential_interval_is_the_t_interval_at_its_share_of_the_level():
    rows = losses([0, 0.5, 0.6], seeds=5)
    entry, paired = judged(rows)[0], stats.ttest_rel(rows[1], rows[0])
    assert entry["delta_ci95"] == pytest.approx(list(paired.confidence_interval(1 - 0.05 * 0.36 / 2)))
    assert entry["ci95"] == pytest.approx(list(stats.ttest_1samp(rows[1], 0).confidence_interval(1 - 0.05 * 0.36)))
    assert (entry["p"], entry["p_holm"]) == pytest.approx((paired.pvalue, paired.pvalue * 2 / 0.36), rel=1e-6, abs=0)


@given(seed=st.integers(0, 1000), design=st.sampled_from([AUTO, Design(looks=(3,))]), margin=st.floats(0.01, 0.1))
def test_a_sequential_verdict_can_be_read_off_its_interval(seed, design, margin):
    for entry in judged(losses([0, 0, 0.04, -0.06], seed=seed), dataclasses.replace(design, margin=margin)):
        low, high = entry["delta_ci95"]
        expected = "worse" if low > 0 else "better" if high < 0 else "inconclusive"
        assert entry["verdict"] == ("equivalent" if -margin < low and high < margin else expected)


def test_a_steady_difference_inside_the_margin_is_equivalent():
    rows = losses([0, 0.002, 0.5], own=1e-4)
    near, far = judged(rows, Design(0.02, max_seeds=16))
    assert (near["verdict"], near["n"], far["verdict"], far["n"]) == ("equivalent", 5, "worse", 5)
    assert near["note"] == "it is worse, but by less than the margin"
    assert judged(rows)[0]["verdict"] == "worse"
    answer = compare(results(rows[:2], Design(0.02)))["answer"]
    assert answer.startswith("a=1 is equivalent")
    assert answer.endswith("It is worse, but by less than the margin.")


def test_an_inconclusive_arm_says_what_its_seeds_rule_out():
    rows = losses([0, 0], seeds=4)
    low, high = stats.ttest_rel(rows[1], rows[0]).confidence_interval()
    assert (
        judged(rows, Design())[0]["note"]
        == f"its seeds show only that the difference is at least {low:+.3g} and at most {high:+.3g}"
    )


def test_an_earlier_look_raises_the_bar():
    rows = [[2.0, 3.0, 4.0, 5.0], [1.9, 2.8, 3.95, 4.9]]
    assert [judged(rows, Design(looks=looks))[0]["verdict"] for looks in ((), (3,))] == ["better", "inconclusive"]


def test_only_open_arms_and_the_baseline_get_more_seeds():
    rows = losses([0, 0.5, 0])
    assert seeds_wanted(results(rows)) == [16, 5, 16]
    assert seeds_wanted(results(rows[:2])) == [5, 5]
    assert seeds_wanted(results(rows[:1])) == [5]
    assert seeds_wanted(results(rows[:2], Design(max_seeds=16, looks=(8,)))) == [8, 8]


def test_a_round_waits_for_its_trials_and_a_crash_holds_only_its_arm():
    rows = losses([0, 0, 0])
    assert seeds_wanted(set_status(results(rows), 1, [6], "pending")) == [7, 7, 7]
    assert seeds_wanted(set_status(results(rows), 1, [6], "failed")) == [16, 7, 16]
    assert seeds_wanted(set_status(results(rows), 0, [6], "failed")) == [7, 7, 7]


def test_a_report_in_mid_round_keeps_the_verdicts_of_arms_that_have_stopped():
    live = as_needed(set_status(results(losses([0, 0.5, 0])), 0, range(6, 16), "pending"))
    assert [entry["verdict"] for entry in compare(live)["arms"]] == ["baseline", "worse", "inconclusive"]


def test_an_arm_that_cannot_be_decided_gets_no_more_seeds():
    base, ahead, level = losses([0, -0.5, 0.015])
    hopeless = results([base, [None, *ahead[1:]], [None] * 16, base, level], Design(max_seeds=16))
    hopeless.arms[4] = arm(level, eval_data="other")
    assert seeds_wanted(hopeless) == [5] * 5
    assert {entry["verdict"] for entry in compare(as_needed(hopeless))["arms"][1:]} == {"inconclusive"}
    assert judged([base, [None, *np.add(level[1:], 0.06)]])[0]["verdict"] == "worse"


def test_an_arm_that_lost_a_seed_is_not_equivalent():
    base, near = losses([0, 0], own=1e-4)
    assert judged([base, near], Design(0.1))[0]["verdict"] == "equivalent"
    for rows in ([base, [None, *near[1:]]], [[None, *base[1:]], near]):
        assert "not every seed finished" in judged(rows, Design(0.1))[0]["note"]


def test_effects_use_the_seeds_that_every_arm_has():
    rows = losses([0, 0.5, 0, 0.5])
    arms = [arm(row, overrides=each) for row, each in zip(rows, grid({"a": [0, 1], "b": [0, 1]}), strict=True)]
    summary = compare(as_needed(Results(arms, design=AUTO)))
    first, of_b = np.array(rows)[:, :5], summary["effects"][1]
    paired = stats.ttest_rel(first[[1, 3]].mean(0), first[[0, 2]].mean(0))
    assert [entry["n"] for entry in summary["arms"]] == [16, 5, 16, 5]
    assert of_b["delta_ci95"] == pytest.approx(list(paired.confidence_interval(1 - 0.05 * 0.36 / 3)))
    assert [effect["clear"] for effect in summary["effects"]] == [False, True, False]


def test_seeds_needed_in_rounds_is_a_maximum_that_has_the_power():
    entry = judged(losses([0, 0.01]))[0]
    longer, effect = Design(max_seeds=entry["seeds_needed"]), np.diff(losses([0, 0.01]), axis=0)[0]

    def power(seeds):
        critical = stats.t.isf(0.025 * longer.share(seeds), seeds - 1)
        return stats.nct.sf(critical, seeds - 1, abs(effect.mean()) / effect.std(ddof=1) * seeds**0.5)

    assert power(longer.rounds[-2]) < 0.8 <= power(longer.rounds[-1])


@pytest.mark.parametrize("seeds", [4, 9])
def test_shares_get_fishers_p_and_an_interval_that_agrees_and_covers(seeds):
    counts, ends = range(seeds + 1), np.empty((seeds + 1, seeds + 1, 2))
    for first, second in np.ndindex(ends.shape[:2]):
        test, counted = OfShares(first, second, seeds), [[first, seeds - first], [second, seeds - second]]
        ends[first, second] = low, high = test.interval(0.05)
        assert test.tails(0)[0] == pytest.approx(stats.fisher_exact(counted, alternative="greater").pvalue)
        assert (min(test.tails(0)) < 0.025) == (low > 0 or high < 0)
    for a, b in np.ndindex(11, 11):
        chances, truth = np.outer(*(stats.binom.pmf(counts, seeds, x / 10) for x in (a, b))), (a - b) / 10
        assert chances[(ends[..., 0] <= truth) & (truth <= ends[..., 1])].sum() >= 0.95


def test_solved_counts_a_seed_that_diverged_as_a_failure():
    summary = accuracies([[0.5] * 5 + [None], [1, 1, 1, 1, 1, None]], Design(solved=0.9))
    entry = summary["arms"][1]
    assert (entry["solved"], entry["n"], entry["verdict"], entry["note"]) == (5, 6, "better", "1 diverged")
    assert entry["p"] == pytest.approx(stats.fisher_exact([[5, 1], [0, 6]]).pvalue)
    assert entry["ci95"] == pytest.approx(list(stats.binomtest(5, 6).proportion_ci()))
    assert table.arm_rows(summary)[2][2] == "5 of 6 [0.36, 1.00]"
    assert "with 5 of 6 seeds, and the baseline with 0 of 6" in summary["answer"]
    assert "share with eval/accuracy >= 0.9,6,5," in formats.as_csv(summary)


def test_a_loss_is_solved_from_below():
    assert judged([[2.0] * 5, [0.1] * 5], Design(solved=0.5))[0]["verdict"] == "better"


def test_an_arm_with_seeds_in_both_modes_shows_that_three_seeds_may_agree_by_luck():
    low, high, mixed = [0.5] * 3, [1] * 3, [0.5, 1, 1]
    assert accuracies([low, high, [0.75] * 3])["arms"][1]["verdict"] == "better"
    entry = accuracies([low, high, mixed])["arms"][1]
    assert entry["verdict"] == "inconclusive"
    assert "3 of 3, against the baseline's 0" in entry["note"]
    assert accuracies([low * 3, high * 3, mixed * 3])["arms"][1]["verdict"] == "better"


@pytest.mark.parametrize("margin", [None, 0.05, 0.3])
@pytest.mark.parametrize(
    ("rows", "note"),
    [
        ([[0.23, 0.242, 0.23, 0.22, 0.23], [0.457, 0.363, 0.289, 0.54, 0.291]], "unless a rare seed solves or fails"),
        ([[0.5, 0.51, 0.5, 0.52, 0.5], [0.5, 0.99, 1, 0.98, 1]], "4 of 5, against the baseline's 0"),
    ],
)
def test_seeds_that_may_land_far_away_change_the_note_and_not_the_interval(rows, note, margin):
    made = results(rows, Design(margin, max_seeds=5), metric="eval/accuracy", higher_is_better=True)
    for each in (outcome for of in made.arms for outcome in of.outcomes):
        each.result.metrics["eval/accuracy"] = each.result.metrics["eval/loss"]
    entry, paired = compare(made)["arms"][1], stats.ttest_rel(rows[1], rows[0])
    assert entry["delta_ci95"] == pytest.approx(list(paired.confidence_interval(1 - 0.05 * 0.36)))
    assert (entry["verdict"], entry["p"]) == ("inconclusive", pytest.approx(paired.pvalue))
    assert note in entry["note"]
    assert ("counts do not bear it out" in entry["note"]) == (entry["delta_ci95"][0] > 0)


def test_scatter_about_chance_and_neighbouring_evaluations_are_not_two_groups():
    assert "land near" not in accuracies([[0.32, 0.32, 0.38], [0.38, 0.38, 0.32]])["arms"][1]["note"]
    assert "land near" in accuracies([[0.32, 0.32, 0.48], [0.48, 0.48, 0.32]])["arms"][1]["note"]
    assert "land near" not in compare(reaching([[10, 10, 20], [20, 20, 10]]))["arms"][1]["note"]


@pytest.mark.parametrize("name", ["solved", "reach", "margin"])
def test_a_percentage_is_refused_for_a_share(tiny, name):
    config, refusal = tiny | {"eval.every": 2}, rf"{name} is 90, but eval/accuracy is a share .* give 0\.9"
    with pytest.raises(UserError, match=refusal):
        jaxformer.sweep(Experiment(config, [{}], [0], "eval/accuracy", **{name: 90}), "sweep")
    Path("run").mkdir()
    files = {"manifest": MANIFEST | {"jaxformer_format": 1}, "config": {"seed": 0}}
    for file, content in (files | {"result": {"status": "done", "metrics": {"eval/accuracy": 0.5}}}).items():
        Path(f"run/{file}.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=refusal):
        read_results([Path("run")], "eval/accuracy", **{name: 90})
    Path("run/result.json").write_text(json.dumps({"status": "done", "metrics": {"eval/accuracy": 50}}))
    assert getattr(read_results([Path("run")], "eval/accuracy", **{name: 90}).design, name) == 90


def test_an_unstable_arm_costs_the_others_no_difference():
    base, ahead, unstable = losses([0, -0.1, 0], seeds=5, own=0.005)
    assert judged([base, ahead, [*unstable[:4], 4.0]], Design())[0]["verdict"] == "better"


@pytest.mark.parametrize(
    ("value", "seeds", "verdict"),
    [(1, 16, "inconclusive"), (0.5, 16, "inconclusive"), (0.8, 8, "inconclusive"), (0.8, 9, "equivalent")],
)
def test_seeds_that_happen_to_agree_are_not_equivalent(value, seeds, verdict):
    entry = accuracies([[value] * seeds] * 2, Design(0.05))["arms"][1]
    assert entry["verdict"] == verdict
    assert verdict == "equivalent" or entry["seeds_needed"] > seeds


@given(st.lists(st.sampled_from([10, 20, 30, 40, NEVER]), min_size=8, max_size=8))
def test_steps_get_the_permutation_test_of_their_ranks(steps):
    ranks = stats.rankdata(steps)
    exact = stats.permutation_test((ranks[:4], ranks[4:]), lambda a, b, axis: a.sum(axis), alternative="greater")
    assert OfSteps(steps[:4], steps[4:], (40, 40)).tails(0)[0] == pytest.approx(exact.pvalue)


def test_the_interval_of_steps_is_that_of_the_ranked_differences():
    later, sooner = np.random.default_rng(0).permutation(900)[:12].reshape(2, 6).tolist()
    ordered = np.sort(np.subtract.outer(later, sooner), axis=None)
    test = OfSteps(later, sooner, (5000, 5000))
    assert test.interval(0.05) == pytest.approx([ordered[5], ordered[-6]], abs=1)  # U's critical value is 5.
    many = np.random.default_rng(0).integers(50, size=(2, 40)).tolist()
    assert OfSteps(*many, (50, 50)).tails(0)[0] == pytest.approx(stats.mannwhitneyu(*many, True, "greater").pvalue)


def reaching(rows, every=(10, 10), last=(100, 100), margin=None):
    """Each seed's loss falls from 2 to 0.1 at its step."""
    made = results([[1.0] * len(row) for row in rows], Design(margin, reach=0.5))
    for place, (of, row) in enumerate(zip(made.arms, rows, strict=True)):
        for seed, at in enumerate(row):
            (folder := Path(f"{place}-{seed}")).mkdir(exist_ok=True)
            steps = [*range(every[place], last[place], every[place]), last[place]]
            lines = (json.dumps({"step": step, "eval/loss": 0.1 if step >= at else 2}) for step in steps)
            (folder / "metrics.jsonl").write_text("\n".join(lines))
            of.outcomes[seed] = dataclasses.replace(of.outcomes[seed], workdir=folder)
    return made


def test_seeds_that_never_reach_the_level_count_against_their_arm():
    summary = compare(reaching([[40, 50, 50, 60, 40, 50, 60, 50, 40], [10] + [NEVER] * 8]))
    entry = summary["arms"][1]
    assert (entry["verdict"], entry["n"], entry["reached"], entry["mean"]) == ("worse", 9, 1, None)
    assert "it takes at least" in entry["note"]
    assert table.arm_rows(summary)[2][2] == "1 of 9 reach it"
    assert "it takes more steps to eval/loss <= 0.5" in summary["answer"]
    json.dumps(summary, allow_nan=False)


def test_steps_that_every_seed_has_are_paired_and_allow_for_the_spacing():
    base, sooner = rows = [[60, 80, 100], [10, 30, 40]]
    entry, (low, high) = compare(reaching(rows))["arms"][1], stats.ttest_rel(sooner, base).confidence_interval()
    assert (entry["verdict"], entry["p"]) == ("better", pytest.approx(stats.ttest_rel(base, np.add(sooner, 10)).pvalue))
    assert entry["delta_ci95"] == pytest.approx([low - 10, high + 10])


@pytest.mark.parametrize("design", [Design(reach=0.5), Design(reach=0.5, max_seeds=7)])
def test_a_last_evaluation_off_the_grid_makes_equal_training_no_faster(design):
    made = reaching([[25] * 7] * 2, every=(40, 40), last=(30, 60))
    entry = compare(dataclasses.replace(made, design=design))["arms"][1]
    assert (entry["verdict"], entry["delta"], entry["seeds_needed"]) == ("inconclusive", 10, None)
    assert entry["delta_ci95"][0] == -30
    assert entry["delta_ci95"][1] >= 50
    assert "evaluations up to 40 steps apart could explain it" in entry["note"]


def test_rounding_up_to_an_evaluation_makes_no_difference_of_equal_means():
    entry = compare(reaching([[39] * 16, [37, 41] * 8], every=(40, 40), last=(200, 200)))["arms"][1]
    assert (entry["verdict"], entry["delta"], entry["seeds_needed"]) == ("inconclusive", 20, None)


@given(base=st.integers(1, 90), later=st.integers(1, 90), every=st.integers(1, 50), last=st.integers(90, 140))
def test_the_interval_of_steady_steps_holds_the_truth_and_agrees_with_the_verdict(base, later, every, last):
    entry = compare(reaching([[base] * 5, [later] * 5], (every, every), (last, 1000)))["arms"][1]
    if entry["delta_ci95"]:
        low, high = entry["delta_ci95"]
        assert low < later - base < high
        assert entry["verdict"] == ("worse" if low > 0 else "better" if high < 0 else "inconclusive")
    assert entry["verdict"] in ("inconclusive", "worse" if later > base else "better")
    assert entry["verdict"] != "inconclusive" or abs(later - base) <= 2 * every


def test_the_coarsest_seed_sets_the_spacing():
    made = reaching([[10] * 5, [50] * 5])
    assert compare(made)["arms"][1]["verdict"] == "worse"
    Path("1-0/metrics.jsonl").write_text("\n".join(json.dumps({"step": x, "eval/loss": 0.1}) for x in (50, 100)))
    assert compare(made)["arms"][1]["delta_ci95"] == [-10, 90]


def test_an_unbounded_difference_says_why():
    note = compare(reaching([[NEVER] * 5] * 2))["arms"][1]["note"]
    assert note == "it takes more seeds that reach the level to bound the difference"


def test_an_arm_gains_nothing_by_running_longer_or_being_evaluated_more_often():
    rows = [[NEVER] * 5, [110, 120, 130, 140, 150]]
    assert compare(reaching(rows, last=(200, 200)))["arms"][1]["verdict"] == "better"
    assert compare(reaching(rows, last=(100, 200)))["arms"][1]["p"] == 1
    assert "one eval.every" in compare(reaching([[10] * 5] * 2, every=(50, 10)))["arms"][1]["note"]


def test_steps_are_known_only_to_within_an_evaluation():
    alike = [[50] * 9] * 2
    coarse, wide = (compare(reaching(alike, every=(50, 50), margin=margin))["arms"][1] for margin in (20, 60))
    assert (coarse["verdict"], coarse["delta_ci95"], wide["verdict"]) == ("inconclusive", [-50, 50], "equivalent")


def test_steps_need_a_metric_that_was_logged():
    with pytest.raises(UserError, match="did not log eval/bits_per_byte"):
        compare(dataclasses.replace(reaching([[10], [10]]), metric="eval/bits_per_byte"))
    with pytest.raises(UserError, match="only at the end"):
        Experiment("lm_tiny", [{}], metric="test/loss", reach=1)


@pytest.fixture(scope="module")
def simulate():
    """A small version of the table in docs/benchmarks.md."""
    module = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/verdicts.py"))
    return lambda truth, plan: module["simulate"](module["cases"](4)[truth][0], module["PLANS"][plan], 400)


@pytest.mark.parametrize(
    ("truth", "plan", "most"),
    [
        ("No difference", "auto", 0.05),
        ("No difference", "3, 4, ... 12 by hand", 0.075),
        ("Half solve, undeclared", "3 seeds", 0.05),
        ("At the margin, an accuracy, 100% and 80% solve", "auto", 0.05),
    ],
)
def test_few_simulated_sweeps_have_a_false_verdict(simulate, truth, plan, most):
    assert simulate(truth, plan).false <= most


def test_two_deviations_are_found_with_few_seeds(simulate):
    rates = simulate("2 SD", "auto")
    assert rates.found >= 0.95
    assert rates.seeds <= 8
