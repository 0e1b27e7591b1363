"""MiniLM, fine-tuned to tag the named entities of WNUT 17."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 250) -> ConfigDict:
    fields = {
        "objective.name": "tag",
        "data.train": ["public:wnut17/wnut17train.conll"],
        "data.eval": ["public:wnut17/emerging.dev.conll"],
        "data.seq_len": 64,
        "model.pretrained": "sentence-transformers/all-MiniLM-L6-v2",
        "model.attention_dropout": 0.0,
        "optim.lr": 3e-4,
        "optim.schedule": "linear",
        "optim.weight_decay": 0.01,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config(fields)
