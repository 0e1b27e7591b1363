"""MiniLM, fine-tuned on SICK to rate how related two sentences are."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 200) -> ConfigDict:
    fields = {
        "objective.name": "regress",
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config("entailment", fields)
