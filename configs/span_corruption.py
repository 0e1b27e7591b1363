"""A small encoder-decoder restores spans of Shakespeare, as T5 was trained to."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 1000) -> ConfigDict:
    fields = {
        "objective.name": "span_corruption",
        "model.family": "encoder_decoder",
        "data.train": ["public:tinyshakespeare/input.txt"],
        "data.seq_len": 64,
        "data.holdout": 0.05,
        "tokenizer.kind": "byte_bpe",
        "tokenizer.vocab_size": 1024,
        "model.width": 128,
        "model.num_layers": 2,
        "model.qk_norm": True,
        "model.init": "fan_in",
        "optim.name": "muon",
        "optim.lr": 5e-3,
        "train.batch_size": 32,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config(fields)
