"""A small vision-language model from scratch, on CIFAR-10 with a caption made of each class."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 400) -> ConfigDict:
    fields = {
        "objective.name": "caption",
        "data.train": ["public:cifar10/train"],
        "data.eval": ["public:cifar10/test"],
        "data.augment.crop": 0.6,
        "data.augment.flip": True,
        "data.seq_len": 8,
        "tokenizer.kind": "word",
        "model.family": "vision_language",
        "model.num_layers": 1,
        "model.width": 64,
        "model.vision_language.patch_size": 8,
        "model.vision_language.class_token": False,
        "model.vision_language.merge": 2,
        "model.vision_language.encoder.num_layers": 3,
        "model.vision_language.encoder.width": 96,
        "optim.warmup_steps": steps // 10,
        "train.batch_size": 64,
        "train.steps": steps,
    }
    return load_config(fields)
