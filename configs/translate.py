"""A small encoder-decoder translates Multi30k from English into German."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 600) -> ConfigDict:
    fields = {
        "objective.name": "seq2seq",
        "objective.seq2seq.label_smoothing": 0.1,
        "objective.seq2seq.target_len": 48,
        "model.family": "encoder_decoder",
        "data.train": ["parallel:public:multi30k/train.en+public:multi30k/train.de"],
        "data.eval": ["parallel:public:multi30k/val.en+public:multi30k/val.de"],
        "data.seq_len": 48,
        "tokenizer.kind": "byte_bpe",
        "model.width": 128,
        "model.num_layers": 2,
        "model.qk_norm": True,
        "model.init": "fan_in",
        "optim.name": "muon",
        "optim.lr": 5e-3,
        "train.batch_size": 32,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config(fields)
