"""Scoring a model on held-out data: the objective's loss, and tasks with their metrics and intervals."""

from jaxformer.evaluation.metrics import Statistic, means
from jaxformer.evaluation.task import EvalTask, Job, Row
from jaxformer.evaluation.tasks import (  # noqa: F401 (they register themselves)
    behaviour,
    choices,
    classification,
    embeddings,
    extraction,
    images,
    judge,
    language,
    privacy,
    rag,
    speech,
    writing,
)

__all__ = ["EvalTask", "Job", "Row", "Statistic", "means"]
