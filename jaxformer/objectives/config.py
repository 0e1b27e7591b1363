"""The fields under `objective`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxformer.core.settings import choice, setting

if TYPE_CHECKING:
    from jaxformer.objectives.objective import Objective


@dataclass(frozen=True)
class ObjectiveConfig:
    name: "Objective" = choice("objective", "causal_lm", "What the model is trained to do.")
    teacher: str | None = setting(None, "A model to distil, named as in model.pretrained. It has the same tokenizer.")
    teacher_weight: float = setting(0.5, "The teacher's share of the loss.", minimum=0, maximum=1)
    teacher_temperature: float = setting(2.0, "Softens both models' distributions before they are compared.", above=0)
