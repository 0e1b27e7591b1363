"""Instruction tuning with LoRA. Name your own conversations with --config.data.train=FILE."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 40) -> ConfigDict:
    fields = {
        "objective.name": "sft",
        "data.train": ["public:dolly/dev.jsonl"],
        "data.seq_len": 512,
        "model.pretrained": "HuggingFaceTB/SmolLM2-135M",
        "adapt.method": "lora",
        "optim.lr": 1e-3,  # For LoRA. Full fine-tuning wants about a tenth.
        "optim.weight_decay": 0.0,
        "optim.warmup_steps": steps // 10,
        "train.batch_size": 2,
        "train.steps": steps,
        "log.every": 1,
    }
    return load_config(fields)
