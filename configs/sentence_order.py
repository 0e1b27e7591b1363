"""A small encoder learns whether the two halves of a paper's abstract have been swapped."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 500) -> ConfigDict:
    fields = {
        "objective.name": "sentence_order",
        "data.train": ["public:scitldr/dev.jsonl", "public:scitldr/test.jsonl"],
        "data.fields.text": "source",
        "data.holdout": 0.2,
        "data.packing": "none",
        "data.seq_len": 256,
        "tokenizer.kind": "word",
        "tokenizer.word.lowercase": True,
        "tokenizer.vocab_size": 500,
        "model.family": "encoder",
        "model.width": 32,
        "model.num_heads": 2,
        "model.num_layers": 1,
        "model.token_types": 2,
        "model.pooling": "mean",
        "optim.lr": 3e-3,
        "train.batch_size": 32,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config(fields)
