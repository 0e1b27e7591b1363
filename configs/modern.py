"""The baseline for a new idea to beat: `lm_study` with today's recipe. Also `modern:size=accelerator,data=PATH`."""

from ml_collections import ConfigDict

from jaxformer import load_config

# `jaxformer sweep modern` measures what each part is worth.
RECIPE = {"optim.name": "normuon", "model.qk_norm": True, "model.embedding_norm": True, "model.activation": "swiglu"}
SIZES = {
    "cpu": {"optim.lr": 8e-2, "optim.normuon.momentum": 0.85},  # The usual 0.95 is too slow for 300 steps.
    "accelerator": {"optim.lr": 2e-3},
}


def get_config(size: str = "cpu", data: str = "") -> ConfigDict:
    return load_config(load_config(f"lm_study:size={size},data={data}"), RECIPE | SIZES[size])
