"""lm_tiny, learning to fill in the middle of Python code."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 1000) -> ConfigDict:
    fields = {
        "objective.name": "fim",
        "data.seq_len": 128,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config("lm_tiny", fields)
