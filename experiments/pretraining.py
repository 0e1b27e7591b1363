"""Which pretraining on the reviews' own text helps a classifier most?

Each arm pretrains a model of the same size on as many sequences, and then fine-tunes it on SST-2 with mean pooling.
The accelerator size pretrains on `data`.
"""

from jaxformer import Experiment, load_config, named

REVIEWS = {"data.train": ["public:sst2/train.tsv"], "data.eval": ["public:sst2/dev.tsv"], "data.quoting": False}


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    small = REVIEWS | {
        "tokenizer.kind": "wordpiece",
        "tokenizer.vocab_size": 2048,
        "optim.lr": 5e-3,
        "train.steps": 600,
    }
    pretrain = load_config(f"lm_study:size={size},data={data}", small if size == "cpu" and not data else {})
    pretrain.model.family, pretrain.objective.name = "encoder", "masked_lm"
    classifier = {
        "objective.name": "classify",
        "data.seq_len": 32 if size == "cpu" else 128,
        "model.pooling": "mean",
        "optim.lr": 2e-3 if size == "cpu" else 5e-5,
        "optim.warmup_steps": 30,
        "train.batch_size": 32,
        "train.steps": 300 if size == "cpu" else 6000,
        "eval.every": 0,
    }
    arms: dict[str, dict[str, object]] = {
        "none": {"pretrain": False},
        "masked tokens": {},
        "next token": {"pretrain.objective.name": "causal_lm", "pretrain.model.family": "decoder"},
        "span corruption": {"pretrain.objective.name": "span_corruption", "pretrain.model.family": "encoder_decoder"},
    }
    return Experiment(
        load_config(REVIEWS | classifier),
        named(arms),
        seeds="auto",
        metric="eval/accuracy",
        margin=0.03,
        stages={"pretrain": pretrain},
    )
