"""A small Transformer, tuned to reach nanoGPT's CPU loss of 1.88 soon, on the data and the split of `nanogpt_cpu`."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(data: str = "public:tinyshakespeare/input.txt", steps: int = 600) -> ConfigDict:
    fields = {
        "data.train": [data],
        "data.holdout": 0.1,
        "data.seq_len": 64,
        "tokenizer.kind": "char",
        "model.num_layers": 1,
        "model.width": 48,
        "model.num_heads": 3,
        "model.qk_norm": True,
        "model.activation": "swiglu",
        "model.init": "zero_outputs",
        "model.tie_embeddings": False,
        "optim.name": "muon",
        "optim.lr": 0.03,
        "optim.warmup_steps": 5,
        "optim.muon.iterations": 3,
        "optim.muon.momentum": 0.85,
        "optim.muon.rms": 0.3,
        "optim.muon.b1": 0.8,
        "optim.schedule": "linear",
        "optim.final_lr_fraction": 0.0,
        "train.steps": steps,
        "train.batch_size": 16,
        "eval.every": 0,
        "checkpoint.every": 0,
        "log.every": 100,
        "log.tensorboard": False,
    }
    return load_config(fields)
