"""A small encoder fills in masked words of Shakespeare."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 1000) -> ConfigDict:
    fields = {
        "objective.name": "masked_lm",
        "objective.masked_lm.whole_words": True,
        "model.family": "encoder",
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config("span_corruption", fields)
