"""An LSTM language model of Shakespeare, to hold Transformers against."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 600) -> ConfigDict:
    fields = {
        "model.family": "lstm",
        "data.train": ["public:tinyshakespeare/input.txt"],
        "data.seq_len": 64,
        "data.holdout": 0.05,
        "tokenizer.kind": "byte_bpe",
        "tokenizer.vocab_size": 1024,
        "model.width": 192,
        "model.num_layers": 1,
        "model.init": "fan_in",
        "optim.lr": 1e-2,
        "train.batch_size": 32,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config(fields)
