"""MiniLM's embeddings, fine-tuned so that their cosines match the scores of STS-B."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 100) -> ConfigDict:
    fields = {
        "objective.name": "similarity",
        "objective.similarity.max_score": 5.0,
        "data.train": ["public:stsb/stsb-en-train.csv"],
        "data.eval": ["public:stsb/stsb-en-dev.csv"],
        "data.columns": ["sentence1", "sentence2", "score"],
        "data.seq_len": 48,
        "model.pretrained": "sentence-transformers/all-MiniLM-L6-v2",
        "model.attention_dropout": 0.0,
        "optim.lr": 3e-5,
        "optim.schedule": "linear",
        "optim.weight_decay": 0.01,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config(fields)
