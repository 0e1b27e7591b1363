"""A LoRA that teaches SmolLM2 to answer from passages, cite them, or decline. Name the run as rag.answerer."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 40) -> ConfigDict:
    fields = {
        "data.train": ["cited:public:xquad/xquad.en.json"],
        "data.holdout": 0.02,
        "data.seq_len": 384,
        "model.pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct",
    }
    return load_config(f"sft:steps={steps}", fields)
