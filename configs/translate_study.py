"""The translator that the studies vary: Multi30k on a CPU, or `translate_study:size=accelerator`."""

from ml_collections import ConfigDict

from jaxformer import UserError, load_config

SIZES: dict[str, dict[str, object]] = {
    "cpu": {
        "data.seq_len": 32,
        "objective.seq2seq.target_len": 32,
        "tokenizer.vocab_size": 2048,
        "model.width": 64,
        "optim.lr": 1e-2,
        "optim.warmup_steps": 50,
        "train.steps": 500,
        "eval.limit": 300,
    },
    # For one GPU: 35 passes over the 29,000 pairs.
    "accelerator": {
        "tokenizer.vocab_size": 8192,
        "model.width": 512,
        "model.num_heads": 8,
        "model.num_layers": 6,
        "model.dropout": 0.3,
        "model.dtype": "bfloat16",
        "optim.lr": 1e-3,
        "optim.warmup_steps": 400,
        "train.batch_size": 256,
        "train.steps": 4000,
    },
}


def get_config(size: str = "cpu") -> ConfigDict:
    if size not in SIZES:
        raise UserError(f"size is {' or '.join(SIZES)}, not {size!r}.")
    return load_config("translate", SIZES[size] | {"eval.task": "translate", "eval.every": 0})
