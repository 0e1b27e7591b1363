"""The quickest config that we know to nanoGPT's CPU loss of 1.88, on the data and the split of `nanogpt_cpu`."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(data: str = "public:tinyshakespeare/input.txt", steps: int = 60) -> ConfigDict:
    fields = {
        "data.train": [data],
        "data.holdout": 0.1,
        "data.seq_len": 32,
        "tokenizer.kind": "char",
        "model.ngram_length": 4,
        "model.ngram_buckets": 8192,
        "model.num_layers": 1,
        "model.width": 48,
        "model.num_heads": 3,
        "model.position": "none",
        "model.activation": "swiglu",
        "model.init": "zero_outputs",
        "model.tie_embeddings": False,
        "optim.name": "muon",
        "optim.lr": 0.04,
        "optim.warmup_steps": 1,
        "optim.muon.iterations": 3,
        "optim.muon.momentum": 0.85,
        "optim.muon.rms": 0.3,
        "optim.muon.b1": 0.4,
        "optim.schedule": "linear",
        "optim.final_lr_fraction": 0.0,
        "train.steps": steps,
        "train.batch_size": 48,
        "eval.every": 0,
        "checkpoint.every": 0,
        "log.every": 100,
        "log.tensorboard": False,
    }
    return load_config(fields)
