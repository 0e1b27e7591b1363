"""A small encoder learns SST-2 from scratch, taught by a fine-tuned DistilBERT."""

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 300) -> ConfigDict:
    fields = {
        "objective.name": "classify",
        "objective.teacher": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "data.train": ["public:sst2/train.tsv"],
        "data.eval": ["public:sst2/dev.tsv"],
        "data.quoting": False,
        "data.seq_len": 32,
        "model.family": "encoder",
        "model.labels": ["NEGATIVE", "POSITIVE"],  # The teacher's names for the data's 0 and 1.
        "model.width": 64,
        "model.num_layers": 1,
        "model.pooling": "mean",
        "optim.lr": 3e-3,
        "train.batch_size": 32,
        "optim.warmup_steps": steps // 10,
        "train.steps": steps,
    }
    return load_config(fields)
