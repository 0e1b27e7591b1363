"""A small Vision Transformer on CIFAR-10, from scratch."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 600) -> ConfigDict:
    fields = {
        "objective.name": "classify_image",
        "data.train": ["public:cifar10/train"],
        "data.eval": ["public:cifar10/test"],
        "data.augment.crop": 0.6,
        "data.augment.flip": True,
        "model.family": "vit",
        "model.vit.patch_size": 8,
        "model.position": "learned",
        "model.num_layers": 3,
        "model.width": 96,
        "model.bias": True,
        "optim.warmup_steps": steps // 10,
        "train.batch_size": 64,
        "train.steps": steps,
    }
    return load_config(fields)
