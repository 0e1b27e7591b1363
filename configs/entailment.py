"""MiniLM, fine-tuned on SICK to tell whether one sentence follows from another."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 200) -> ConfigDict:
    fields = {
        "objective.name": "classify",
        "data.train": ["public:sick/SICK_train.txt"],
        "data.eval": ["public:sick/SICK_trial.txt"],
        "data.seq_len": 64,
        "model.pretrained": "sentence-transformers/all-MiniLM-L6-v2",
        "model.attention_dropout": 0.0,
        "optim.lr": 1e-4,
        "optim.schedule": "linear",
        "optim.weight_decay": 0.01,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config(fields)
