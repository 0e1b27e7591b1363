"""The threshold at which an assistant gives a stated share of wrong answers, fitted to labelled questions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from jaxformer.core.errors import UserError
from jaxformer.evaluation.metrics import Row

FOLDS = 10
NEVER = 2.0  # No score reaches it.


def threshold(scores: np.ndarray, is_wrong: np.ndarray, wrong_share: float) -> float:
    """The lowest that keeps to the share even if the next answer is wrong. It lies midway between two scores."""
    order = np.argsort(-scores, kind="stable")
    ranked, wrong = np.append(scores[order], 0), np.cumsum(is_wrong[order])
    keeps_to_it = ((wrong + 1) / (np.arange(len(wrong)) + 2) <= wrong_share) & (ranked[:-1] > ranked[1:])
    last = np.flatnonzero(keeps_to_it)[-1:]
    return float((ranked[last] + ranked[last + 1]).item() / 2) if len(last) else NEVER


def calibrated(rows: Sequence[Row], score: str, wrong_share: float) -> dict[str, Any]:
    """`rows` are the task's with no threshold, and `score` names their key that it applies to.

    The rates are cross-validated: each question is decided by a threshold that was fitted without it.
    """
    answerable = sum(row["answerable"] for row in rows)
    if answerable in (0, len(rows)):
        raise UserError("A threshold needs both questions that the documents answer and questions that they do not.")
    given = [row for row in rows if not row["abstained"]]
    scores, is_wrong = (np.array([row[key] for row in given], float) for key in (score, "wrong_answers"))
    if (fitted := threshold(scores, is_wrong, wrong_share)) == NEVER:
        raise UserError(
            f"No threshold shows a share of at most {wrong_share:g} wrong answers on these {len(rows):,} questions."
            f" That takes at least {int(np.ceil(1 / wrong_share)) - 1:,} right answers that score above every wrong"
            " one. Add questions, or allow a larger share."
        )
    folds = np.random.default_rng(0).permutation(len(given)) % FOLDS
    without = np.array(
        [threshold(scores[folds != each], is_wrong[folds != each], wrong_share) for each in range(FOLDS)]
    )
    passes = scores >= without[folds]
    answers, wrong = int(passes.sum()), int(is_wrong[passes].sum())
    counts = {"wrong_answers": (wrong, answers), "correct": (answers - wrong, answerable)}
    return {
        "threshold": fitted,
        "count": len(rows),
        "answers": answers,
        "metrics": {name: part / whole if whole else None for name, (part, whole) in counts.items()},
        "ci95": {name: _interval(*each) for name, each in counts.items()},
    }


def _interval(part: int, whole: int) -> list[float]:
    """Clopper and Pearson's."""
    return list(map(float, scipy.stats.binomtest(part, whole).proportion_ci())) if whole else [0.0, 1.0]
