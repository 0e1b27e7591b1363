"""MiniLM, fine-tuned to find answers in passages, or to say that there is none."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 250) -> ConfigDict:
    fields = {
        "objective.name": "span_qa",
        "data.train": ["public:xquad/xquad.en.json", "public:squad-v2/dev-v2.0-part.json"],
        "data.seq_len": 192,
        "model.pretrained": "sentence-transformers/all-MiniLM-L6-v2",
        "model.attention_dropout": 0.0,
        "optim.lr": 1e-4,
        "optim.schedule": "linear",
        "optim.weight_decay": 0.01,
        "train.batch_size": 8,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config(fields)
