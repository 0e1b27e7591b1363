"""MiniLM, fine-tuned to tell good film reviews from bad."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 400) -> ConfigDict:
    fields = {
        "objective.name": "classify",
        "data.train": ["public:sst2/train.tsv"],
        "data.eval": ["public:sst2/dev.tsv"],
        "data.quoting": False,
        "data.seq_len": 64,
        "model.pretrained": "sentence-transformers/all-MiniLM-L6-v2",
        "model.attention_dropout": 0.0,
        "optim.lr": 1e-4,
        "optim.schedule": "linear",
        "optim.weight_decay": 0.01,
        "train.batch_size": 32,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config(fields)
