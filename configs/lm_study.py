"""The language model that the studies vary: Shakespeare on a CPU, or `lm_study:size=accelerator,data=PATH`."""

from ml_collections import ConfigDict

from jaxformer import UserError, load_config

SIZES: dict[str, dict[str, object]] = {
    "cpu": {
        "data.seq_len": 64,
        "data.holdout": 0.05,
        "model.width": 64,
        "model.num_layers": 2,
        "model.num_heads": 4,
        "optim.lr": 1e-2,
        "optim.warmup_steps": 30,
        "train.batch_size": 16,
        "train.steps": 300,
    },
    # 110 million parameters and 2.6 billion tokens, for eight GPUs. It wants 12 GB of text or more.
    "accelerator": {
        "data.seq_len": 1024,
        "tokenizer.kind": "byte_bpe",
        "tokenizer.vocab_size": 32_768,
        "tokenizer.sample_bytes": 100_000_000,
        "model.width": 768,
        "model.num_layers": 12,
        "model.num_heads": 12,
        "model.dtype": "bfloat16",
        "model.scan_layers": True,
        "optim.lr": 1e-3,
        "optim.warmup_steps": 500,
        "train.batch_size": 256,
        "train.microbatches": 4,
        "train.steps": 10_000,
    },
}


def get_config(size: str = "cpu", data: str = "") -> ConfigDict:
    if size not in SIZES:
        raise UserError(f"size is {' or '.join(SIZES)}, not {size!r}.")
    if size != "cpu" and not data:
        raise UserError("Shakespeare is far too short for this size. Name your text with data=PATH.")
    fields = {"data.train": [data or "public:tinyshakespeare/input.txt"], "model.init": "fan_in", "eval.every": 0}
    return load_config(SIZES[size] | fields)
