"""A linear probe on a pretrained Vision Transformer. With --config.adapt.method=lora the blocks learn too."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 94) -> ConfigDict:
    fields = {
        "objective.name": "classify_image",
        "data.train": ["public:cifar10/train"],
        "data.eval": ["public:cifar10/test"],
        "model.pretrained": "google/vit-base-patch16-224",
        "model.family": "vit",
        "model.pooling": "mean",  # A point better than "first", which is the one that can be exported.
        "model.init": "zero_outputs",  # One pass over the images is too short to undo a random head.
        "adapt.method": "head",
        "optim.lr": 3e-3,
        "optim.final_lr_fraction": 0.0,
        "optim.weight_decay": 0.0,
        "train.batch_size": 16,
        "train.steps": steps,
    }
    return load_config(fields)
