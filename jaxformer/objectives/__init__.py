"""Objectives: from rows or records to features, and from a model's output to named loss terms."""

from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports

if TYPE_CHECKING:
    from jaxformer.objectives.categorical import Categorical, Prediction
    from jaxformer.objectives.model import Model
    from jaxformer.objectives.objective import Objective

__all__ = ["Categorical", "Model", "Objective", "Prediction"]
__getattr__ = exports(__name__, {"categorical": "Categorical Prediction", "model": "Model", "objective": "Objective"})
