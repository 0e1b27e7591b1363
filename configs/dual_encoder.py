"""An image encoder and a text encoder, aligned from scratch on CIFAR-10 with a caption made of each class."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 400) -> ConfigDict:
    fields = {
        "objective.name": "align",
        "data.train": ["public:cifar10/train"],
        "data.eval": ["public:cifar10/test"],
        "data.augment.crop": 0.6,
        "data.augment.flip": True,
        "data.seq_len": 8,
        "tokenizer.kind": "word",
        "model.family": "dual_encoder",
        "model.num_layers": 1,
        "model.width": 32,
        "model.dual_encoder.patch_size": 8,
        "model.dual_encoder.embedding_dim": 32,
        "model.dual_encoder.encoder.num_layers": 3,
        "model.dual_encoder.encoder.width": 96,
        "optim.warmup_steps": steps // 10,
        "train.batch_size": 64,
        "train.steps": steps,
        "eval.task": "classify",
        "eval.data": ["public:cifar10/test"],
    }
    return load_config(fields)
