"""Reinforcement learning from scratch, in a few minutes and with no download: write four digits backwards."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 600) -> ConfigDict:
    fields = {
        "objective.name": "grpo",
        "reward.functions": ["overlap"],
        "data.train": ["puzzles:reverse-4"],
        "data.seq_len": 8,
        "decode.max_new_tokens": 6,
        "tokenizer.kind": "char",
        "model.width": 64,
        "model.num_layers": 2,
        "model.position": "learned",
        "optim.lr": 1e-3,
        "optim.warmup_steps": steps // 20,
        "optim.weight_decay": 0.0,
        "train.batch_size": 32,
        "train.steps": steps,
        "eval.every": 100,
        "eval.reward.samples": 4,
        "eval.batch_size": 128,
    }
    return load_config(fields)
