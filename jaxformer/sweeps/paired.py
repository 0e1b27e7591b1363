"""Saved evaluations against the first, example by example."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints.saved_code import SavedCode
from jaxformer.checkpoints.trust import Untrusted
from jaxformer.core import user_code
from jaxformer.core.errors import UserError
from jaxformer.core.registry import is_builtin
from jaxformer.core.settings import needs_user_code
from jaxformer.core.validate import build
from jaxformer.evaluation.config import EvalConfig
from jaxformer.evaluation.direction import is_share
from jaxformer.evaluation.folder import EvalFolder
from jaxformer.evaluation.intervals import Inference, difference, grouped
from jaxformer.evaluation.scale import obstacle
from jaxformer.evaluation.sets import predictions_of, split_metric
from jaxformer.evaluation.stored_intervals import agrees, with_current_intervals
from jaxformer.evaluation.summary import Sample
from jaxformer.sweeps.answer import answer
from jaxformer.sweeps.arms import describe_arm
from jaxformer.sweeps.classes import by_class
from jaxformer.sweeps.design import Design
from jaxformer.sweeps.outcomes import Arm, Outcome
from jaxformer.sweeps.statistics import LEVEL, NOT_AFTER_HOLM, NOT_WITHIN_MARGIN, as_bounds, holm

logger = logging.getLogger(__name__)

DIFFERENT = ("better", "worse")
SHOWN = ("workdir", "metrics", "cost", "reliability", "slices", "also_in_train")  # Of a result, in its arm.


def compare_evaluations(
    folders: Sequence[Path], metric: str | None = None, margin: float | None = None
) -> dict[str, Any]:
    """In the form of a sweep's comparison."""
    design = Design(margin)
    results = [EvalFolder(folder).result() or {} for folder in folders]
    if not all(results):
        raise UserError(f"{folders[results.index({})]} holds no evaluation, so it cannot be compared with one.")
    first = results[0]
    if needs_user_code(lambda: [build(EvalConfig, first["settings"], "eval.")]):  # The task defines the metric.
        user_code.run_imports(SavedCode(folders[0], folders[0] / "source", first["imports"]).imports())
    config = build(EvalConfig, first["settings"], "eval.")
    task, names = config.task, list(first["metrics"])
    if (metric := (metric or names[0]).removeprefix("eval/")) not in names:
        raise UserError(f"These evaluations have no metric {metric}. They have: {', '.join(names)}.")
    if is_share(metric) and is_builtin(type(task)):
        design.check_for_share(metric)
    rows = [EvalFolder(folder).rows() for folder in folders]
    for folder, result, predictions in zip(folders, results, rows, strict=True):
        if len(predictions) != result["rows"]:
            raise UserError(
                f"{folder} has {len(predictions):,} of its {result['rows']:,} predictions. Evaluate into a new folder."
            )
        differing = obstacle(metric, [first["scale"], result["scale"]])
        if (
            differing
            or metric not in result["metrics"]
            or list(grouped(task.unit_keys(predictions))) != list(grouped(task.unit_keys(rows[0])))
        ):
            raise UserError(
                f"{folder} cannot be paired with {folders[0]}: they differ in {differing or 'what they scored'}."
            )
    # Holm's correction needs p-values finer than the level over the number of comparisons.
    resamples = max(config.resamples, round(10 * len(folders) / LEVEL))
    samples = [Sample.of(task, of_model) for of_model in rows]
    outdated = [
        result["metrics"][metric] is not None and not agrees(result["metrics"][metric], sample.values().get(metric))
        for result, sample in zip(results, samples, strict=True)
    ]
    baseline, *others = ((sample.statistic, sample.units) for sample in samples)
    tests = [
        Inference() if outdated[0] or is_outdated else difference(metric, baseline, other, resamples)
        for other, is_outdated in zip(others, outdated[1:], strict=True)
    ]

    def is_equivalent(place: int) -> bool:
        """By an interval that is corrected for all the comparisons."""
        if not (margin and place and tests[place - 1].interval):
            return False
        interval = difference(metric, baseline, others[place - 1], resamples, LEVEL / len(others)).interval
        return bool(interval and max(map(abs, interval)) < margin)

    results, arms = list(map(with_current_intervals, results)), []
    adjusted = [None, *holm([test.p for test in tests])]
    for place, (result, test, p_holm) in enumerate(zip(results, [Inference(), *tests], adjusted, strict=True)):
        value, base = (each["metrics"][metric] for each in (result, first))
        delta = None if not place or None in (value, base) else value - base
        verdict, note = _verdict(delta, test.p, p_holm, task.metrics[metric]) if place else ("baseline", "")
        if is_equivalent(place):
            verdict, note = (
                "equivalent",
                f"it is {verdict}, but by less than the margin" if verdict in DIFFERENT else "",
            )
        elif verdict == "inconclusive" and test.interval:
            note = note or (NOT_WITHIN_MARGIN if max(map(abs, test.interval)) < (margin or 0) else "")
            note = "; ".join(filter(None, [note, as_bounds(test.interval, "examples")]))
        if outdated[0] or outdated[place]:
            note = f"{metric} was computed otherwise when these were scored. Evaluate into new folders"
        arms.append(
            {"label": describe_arm(_label(result, results)), "overrides": _label(result, results)}
            | {"n": result["count"], "mean": value, "ci95": result["ci95"][metric]}
            | {"delta": delta, "delta_ci95": test.interval, "delta_unit": "example"}
            | {"p": test.p, "p_holm": p_holm, "verdict": verdict, "note": note, "parameters": None}
            | {key: result[key] for key in SHOWN if key in result}
        )
    warnings = list(dict.fromkeys(warning for result in results for warning in result["warnings"]))
    if len({result["code"]["sha256"] for result in results}) > 1:
        warnings.append("These evaluations ran on different versions of jaxformer.")
    if len(_dtypes(results)) > 1:
        warnings.append(
            "These evaluations computed in different types. Give each the same model.dtype to compare models."
        )
    part = "the validation split of " if first.get("held_out") else ""
    summary = {
        "question": f"{first['task']} on {part}{', '.join(first['data'])}",
        "metric": metric,
        "higher_is_better": task.metrics[metric],
        "quantity": metric,
        "design": design.described(task.metrics[metric]),
        "unit": "example",
        "arms": arms,
        "trials": [],
        "compilations": 0,
        "warnings": warnings,
    }
    if classes := [{"label": arm["label"]} | x for arm, x in zip(arms, map(by_class, results), strict=True) if x]:
        summary["by_class"] = classes
    return {"answer": answer(summary)} | summary


def over_examples(
    arms: Sequence[Arm], metric: str, obstacles: Sequence[str], margin: float | None
) -> dict[int, dict[str, Any]]:
    """Compares arms that no seed changes, and so ran once, by their saved predictions. Keyed by the arm's index."""
    folders = {}
    for place, (arm, why) in enumerate(zip(arms, obstacles, strict=True)):
        if not why and (folder := saved_evaluation(arm.outcomes[0], metric)):
            folders[place] = folder
    if 0 not in folders:
        return {}
    kept = ("n", "ci95", "delta", "delta_ci95", "delta_unit", "p", "p_holm", "verdict", "note")
    try:
        compared = compare_evaluations(list(folders.values()), split_metric(metric)[1], margin)["arms"]
    except Untrusted as error:
        logger.warning("The arms get no intervals and no verdicts. %s", error)
        return {}
    return {place: {key: entry[key] for key in kept} for place, entry in zip(folders, compared, strict=True)}


def saved_evaluation(outcome: Outcome, metric: str) -> Path | None:
    """The folder with the predictions behind a finished trial's metric, if it has one."""
    part, name = split_metric(metric)
    scored = outcome.benchmarks.get(part)
    folder = storage.path(scored["workdir"]) if scored else outcome.workdir / predictions_of(part)
    has_metric = outcome.status == "done" and name in (EvalFolder(folder).result() or {}).get("metrics", ())
    return folder if has_metric else None


def _verdict(
    delta: float | None, p: float | None, p_holm: float | None, higher_is_better: bool | None
) -> tuple[str, str]:
    if delta is None or p is None or p_holm is None:
        return "inconclusive", "the examples are too few to test the difference, or it does not vary with them"
    if p_holm >= LEVEL:
        return "inconclusive", NOT_AFTER_HOLM if p < LEVEL else ""
    if higher_is_better is None:
        return "inconclusive", "it differs, but neither way is better in itself"
    return "better" if (delta > 0) == higher_is_better else "worse", ""


def _label(result: dict[str, Any], results: list[dict[str, Any]]) -> dict[str, Any]:
    paths = dict.fromkeys(path for each in results for path in each["settings"])
    differing = [path for path in paths if len({repr(each["settings"].get(path)) for each in results}) > 1]
    label = {path: result["settings"][path] for path in differing if path in result["settings"]}
    if len(_dtypes(results)) > 1 and "precision" in result:
        label["model.dtype"] = result["precision"]["dtype"]
    return {"model": result["model"]} | label


def _dtypes(results: list[dict[str, Any]]) -> set[str]:
    """Early evaluations do not record theirs."""
    return {result["precision"]["dtype"] for result in results if "precision" in result}
