"""MiniLM reads both sentences of an STS-B pair at once, and scores them."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 150) -> ConfigDict:
    fields = {
        "objective.name": "cross_encoder",
        "objective.cross_encoder.max_score": 5.0,
        "data.seq_len": 96,
        "optim.lr": 1e-4,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config("similarity", fields)
