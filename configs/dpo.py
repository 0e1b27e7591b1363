"""Direct preference optimisation with LoRA, towards politer replies."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 20) -> ConfigDict:
    fields = {
        "objective.name": "dpo",
        "data.train": ["public:preferences-politeness/instruction-data-with-preference.json"],
        "data.seq_len": 80,
        "model.pretrained": "HuggingFaceTB/SmolLM2-135M",
        "adapt.method": "lora",
        "optim.lr": 2e-4,
        "optim.weight_decay": 0.0,
        "optim.warmup_steps": steps // 10,
        "train.batch_size": 4,
        "train.steps": steps,
        "log.every": 1,
    }
    return load_config(fields)
