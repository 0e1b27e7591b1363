"""MiniLM learns to find the passage that answers a question. Name the run as rag.embedder."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 30) -> ConfigDict:
    fields = {
        "objective.name": "contrastive",
        "data.train": ["public:xquad/xquad.en.json"],
        "data.fields.text": "question",
        "data.fields.pair": "context",
        "data.seq_len": 256,
        "model.pretrained": "sentence-transformers/all-MiniLM-L6-v2",
        "model.attention_dropout": 0.0,
        "optim.lr": 3e-5,
        "optim.schedule": "linear",
        "optim.weight_decay": 0.01,
        "optim.warmup_steps": steps // 10,
        "train.batch_size": 8,
        "train.steps": steps,
    }
    return load_config(fields)
