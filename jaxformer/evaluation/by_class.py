"""A classifier's rows, class by class. A row's "target" and "prediction" are each a label, or a list of them."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from jaxformer.evaluation import metrics
from jaxformer.evaluation.kinds import SHARE, Described, Resampled
from jaxformer.evaluation.metrics import Row, Statistic

SCORES = ("precision", "recall", "f1")
MISTAKES, MISTAKE_CHARACTERS = 20, 300
ONE_ANSWER = "For every example the model predicts"


def has_several(rows: Sequence[Row]) -> bool:
    return isinstance(rows[0]["target"], list)


def _listed(label: str | list[str]) -> list[str]:
    return label if isinstance(label, list) else [label]


class _Counts:
    """For each row and label: whether it is expected, whether it is found, and whether both."""

    def __init__(self, rows: Sequence[Row]) -> None:
        sides = [[_listed(row[side]) for row in rows] for side in ("target", "prediction")]
        self.labels = sorted({label for side in sides for labels in side for label in labels})
        ids = {label: id_ for id_, label in enumerate(self.labels)}

        def table(side: list[list[str]]) -> Any:
            columns = np.array([ids[label] for labels in side for label in labels], np.int64)
            starts = np.cumsum([0, *map(len, side)])
            return scipy.sparse.csr_array((np.ones(len(columns)), columns, starts), (len(rows), len(ids)))

        expected, found = map(table, sides)
        self.tables, self.rows = (expected, found, expected.multiply(found)), len(rows)

    def totals(self, picks: np.ndarray | None = None) -> list[np.ndarray]:
        times = np.ones(self.rows) if picks is None else np.bincount(picks, minlength=self.rows)
        return [table.T @ times for table in self.tables]

    def averages(self, picks: np.ndarray | None, positive: str | None) -> dict[str, float]:
        """Of one label, or the mean over those that occur."""
        expected, found, both = self.totals(picks)
        among = expected + found > 0 if positive is None else np.isin(self.labels, positive)
        return {name: float(x[among].sum() / max(among.sum(), 1)) for name, x in _scores(expected, found, both).items()}


def _scores(expected: np.ndarray, found: np.ndarray, both: np.ndarray) -> dict[str, np.ndarray]:
    """A score with nothing to divide by is 0, as in scikit-learn."""
    bottoms = found, expected, (expected + found) / 2
    return {name: both / bottom.clip(0.5) for name, bottom in zip(SCORES, bottoms, strict=True)}


def multi_label_scores(rows: Sequence[Row]) -> Statistic:
    """Micro F1, macro precision, recall and F1, and the share of the rows whose labels are all right."""
    counts, positive = _Counts(rows), rows[0].get("positive")
    among = np.ones(len(counts.labels)) if positive is None else np.isin(counts.labels, positive)
    expected, found, both = (table.sum(1) for table in counts.tables)
    micro = Described(
        metrics.of_sums(np.c_[2 * both, expected + found], lambda top, bottom: {"micro_f1": top / max(bottom, 1)}),
        {"micro_f1": metrics.retrieval_kinds(both, found, expected)["f1"]},
    )

    def effective_rows(picks: np.ndarray) -> float:
        support = counts.totals(picks)[0] * among
        return min(len(picks), metrics.ratio((support > 0).sum() ** 2, (1 / support[support > 0]).sum()))

    def missing_credit(picks: np.ndarray) -> float:
        """As in `metrics.label_scores`."""
        expected, found, both = counts.totals(picks)
        occurs = (expected + found) * among > 0
        return -np.where(both > 0, 0, 2 / (expected + found + 2))[occurs].sum() / max(occurs.sum(), 1)

    def support(picks: np.ndarray) -> float:
        return effective_rows(picks) if (counts.totals(picks)[0] * among).any() else 0

    kinds = dict.fromkeys(SCORES, Resampled(SHARE, support, missing_credit))
    macro = Described(lambda picks: counts.averages(picks, positive), kinds)
    return metrics.together(micro, macro, metrics.means(rows, ["exact_match"]))


def details(rows: Sequence[Row]) -> dict[str, Any]:
    """The entries "classes", "majority", "mistakes" and, with one label a row, "confusion" of evaluation.json."""
    counts = _Counts(rows)
    expected, found, both = counts.totals()
    columns = _scores(expected, found, both) | {"support": expected.astype(int), "predicted": found.astype(int)}
    each = {label: {name: x[id_].item() for name, x in columns.items()} for id_, label in enumerate(counts.labels)}
    order = dict.fromkeys([*rows[0].get("probabilities", ()), *each])
    absent = dict.fromkeys(SCORES) | {"support": 0, "predicted": 0}
    result = {
        "classes": [{"label": label} | each.get(label, absent) for label in order],
        "majority": _majority(rows),
        "mistakes": _mistakes(rows),
    }
    if has_several(rows):
        return result
    pairs = sorted(Counter((row["target"], row["prediction"]) for row in rows).items())
    return result | {"confusion": [{"target": a, "prediction": b, "count": count} for (a, b), count in pairs]}


def _majority(rows: Sequence[Row]) -> dict[str, Any]:
    """The scores of always giving the answer that is most often right among these rows."""
    answers = Counter(tuple(_listed(row["target"])) for row in rows)
    answer = min(answers, key=lambda each: (-answers[each], each))
    counts, share = _Counts([{"target": row["target"], "prediction": list(answer)} for row in rows]), answers[answer]
    scores = counts.averages(None, rows[0].get("positive"))
    if not has_several(rows):
        return {"label": answer[0], "metrics": {"accuracy": share / len(rows)} | scores}
    micro = _scores(*(total.sum(keepdims=True) for total in counts.totals()))["f1"].item()
    return {"label": list(answer), "metrics": {"micro_f1": micro} | scores | {"exact_match": share / len(rows)}}


def _mistakes(rows: Sequence[Row]) -> list[Row]:
    """The wrong rows whose right answer got the least probability."""

    def of_target(row: Row) -> float:
        given, target = row.get("probabilities", {}), row["target"]
        if isinstance(target, list):
            return float(np.prod([p if label in target else 1 - p for label, p in given.items()]))
        return float(given.get(target, 0))

    wrong = heapq.nsmallest(MISTAKES, (row for row in rows if row["target"] != row["prediction"]), key=of_target)
    return [
        {key: row.get(key) for key in ("place", "target", "prediction")}
        | {"target_probability": of_target(row), "text": _shortened(row.get("text", ""))}
        for row in wrong
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= MISTAKE_CHARACTERS else f"{text[:MISTAKE_CHARACTERS]}..."


def named(label: str | list[str]) -> str:
    return "; ".join(_listed(label)) or "no label"


def one_answer(rows: Sequence[Row]) -> list[str]:
    """A warning, if the model says the same of rows that differ in their labels."""
    given, right = ({named(row[side]) for row in rows} for side in ("prediction", "target"))
    if len(given) == 1 < len(right):
        return [f"{ONE_ANSWER} {min(given)!r}, so its scores are those of a constant guess."]
    return []
