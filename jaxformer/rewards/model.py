"""A reward model's score as a reward."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from jaxformer import storage
from jaxformer.core.errors import UserError, warn_once
from jaxformer.core.registry import register
from jaxformer.core.settings import setting
from jaxformer.data.records import Record
from jaxformer.inference.loading import load, same_on_any_device
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.request import identity_of
from jaxformer.inference.texts import pooled_outputs
from jaxformer.objectives.preferences import prompt_text
from jaxformer.parallel import threads
from jaxformer.rewards.reward import Completion, Reward

logger = logging.getLogger(__name__)


@register("reward", "model")
@dataclass(frozen=True)
class ModelReward(Reward):
    """The score that a reward model, such as one from objective.name=reward, gives the prompt and completion."""

    bounds = (-math.inf, math.inf)
    name: str | None = setting(None, "The reward model, named as in model.pretrained.")
    truncation_penalty: float = setting(1.0, "A truncated completion gets min(score, 0) minus this.", minimum=0)
    batch_size: int = setting(16, "Batch size for the reward model.", minimum=1, execution=True)

    def check(self) -> None:
        if not self.name:
            raise UserError("The reward model needs reward.model.name.")

    def models(self) -> tuple[str, ...]:
        return (self.name or "",)

    def if_truncated(self, value: float) -> float:
        """Its scores have no natural zero, so a cap alone may take nothing away."""
        return min(value, 0.0) - self.truncation_penalty

    def many(self, records: Sequence[Record], completions: Sequence[Completion]) -> list[float]:
        (name,) = self.models()
        model = _loaded(name, json.dumps(identity_of(name, storage.cache_folder())), threads.count())
        pairs = [(prompt_text(record), str(text)) for record, text in zip(records, completions, strict=True)]
        scores, cut = pooled_outputs(model, model.framing(), pairs, self.batch_size)
        if cut:
            warn_once(logger, f"Some prompts and completions are cut to the {model.usual_tokens} tokens of {name}.")
        return scores[:, 0].tolist()


@lru_cache(2)
def _loaded(name: str, identity: str, _threads: int) -> LoadedModel:
    """The `identity` keeps a model that was trained again from being served as it was. Its devices have the threads."""
    model = load(name, same_on_any_device(name))
    if model.config.head != "sequence" or len(model.labels) > 1:
        raise UserError(f"{name} does not give one score to a text. Train a model with objective.name=reward.")
    return model
