"""A small encoder learns to give a sentence and its translation the same embedding."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 400) -> ConfigDict:
    fields = {
        "objective.name": "contrastive",
        "objective.contrastive.symmetric": True,
        "model.family": "encoder",
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config("translate", fields)
