"""What classifiers' run folders say of each class, and of the majority class."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxformer.checkpoints.manifest import Manifest
from jaxformer.evaluation.by_class import ONE_ANSWER
from jaxformer.evaluation.folder import EvalFolder
from jaxformer.evaluation.sets import predictions_of, split_metric
from jaxformer.sweeps.outcomes import Results

BY_CLASS = ("classes", "majority", "confusion", "mistakes")
NO_BETTER = "The model is no more accurate than the majority class. eval.task=classify shows what it predicts."


def by_class(result: dict[str, Any]) -> dict[str, Any]:
    """Of an evaluation. It is empty for other tasks, and for results that were stored without these."""
    keys = ("metrics", "warnings", *BY_CLASS) if all(key in result for key in BY_CLASS[:2]) else ()
    return {key: result[key] for key in keys if key in result}


def of_run(workdir: Path, manifest: Manifest, metrics: dict[str, Any], part: str) -> dict[str, Any]:
    """A finished run's saved evaluation. Without eval.task, the counts of its labels still give the majority class."""
    if manifest.model["head"] != "sequence":
        return {}
    if f"{part}/examples" in metrics:
        return by_class(EvalFolder(workdir / predictions_of(part)).result() or {})
    counts, accuracy = manifest.data.get("label_counts", {}).get(part), metrics.get(f"{part}/accuracy")
    if not counts or accuracy is None:
        return {}
    label = min(counts, key=lambda each: (-counts[each], each))
    share = counts[label] / sum(counts.values())
    return {
        "metrics": {"accuracy": accuracy},
        "warnings": [NO_BETTER] if accuracy <= share + 1e-9 else [],
        "majority": {"label": label, "metrics": {"accuracy": share}},
    }


def constant_guess(scored: dict[str, Any]) -> list[str]:
    """Its warnings that the model gives one answer, or does no better than that."""
    return [warning for warning in scored["warnings"] if warning.startswith((ONE_ANSWER, NO_BETTER))]


def of_arms(results: Results, called: Sequence[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """For each arm, its first finished seed. The warnings name each arm of which any seed predicts one class."""
    part, entries, warnings = split_metric(results.metric)[0], [], []
    for label, arm in zip(called, results.arms, strict=True):
        done = [each for each in arm.started if each.status == "done"]
        found = [(x.seed, of_run(x.workdir, x.manifest, x.result.metrics, part)) for x in done]
        found = [(seed, each) for seed, each in found if each]
        entries += [{"label": label, "seed": seed} | each for seed, each in found[:1]]
        if constant := sum(bool(constant_guess(each)) for _, each in found if "classes" in each):
            warnings.append(f"{label}: {constant} of {len(found)} seeds predict the same for every example.")
    return entries, warnings
