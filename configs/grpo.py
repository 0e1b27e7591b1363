"""Reinforcement learning with LoRA, on sums. Name your own questions and answers with --config.data.train=FILE."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 20) -> ConfigDict:
    fields = {
        "objective.name": "grpo",
        "reward.functions": ["number"],  # For answers in words, take exact.
        "data.train": ["puzzles:add-4"],
        "data.seq_len": 64,
        "decode.max_new_tokens": 24,
        "model.pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "adapt.method": "lora",
        "optim.lr": 5e-4,  # For LoRA. Full fine-tuning wants about a fiftieth.
        "optim.weight_decay": 0.0,
        "optim.warmup_steps": steps // 10,
        "train.batch_size": 4,
        "train.steps": steps,
        "eval.limit": 200,
        "eval.batch_size": 32,
        "log.every": 1,
    }
    return load_config(fields)
