"""A small encoder-decoder repairs Shakespeare whose words were deleted and shuffled."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 500) -> ConfigDict:
    fields = {
        "objective.name": "denoise",
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config("span_corruption", fields)
