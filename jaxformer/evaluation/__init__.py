"""Scoring a model on held-out data: the objective's loss, and tasks with their metrics and intervals."""

from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports

if TYPE_CHECKING:
    from jaxformer.evaluation.metrics import Statistic, means
    from jaxformer.evaluation.task import EvalJob, EvalTask, Row

__all__ = ["EvalJob", "EvalTask", "Row", "Statistic", "means"]
__getattr__ = exports(__name__, {"metrics": "Statistic means", "task": "EvalTask EvalJob Row"})
