"""A small decoder that sees a passage's beginning all at once, and writes the rest."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 600) -> ConfigDict:
    fields = {
        "objective.name": "prefix_lm",
        "model.family": "prefix_decoder",
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config("span_corruption", fields)
