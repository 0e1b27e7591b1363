"""Does any one change to `shakespeare_record` reach a lower loss in as many FLOPs?"""

from jaxformer import Experiment, load_config, one_at_a_time


def get_experiment() -> Experiment:
    changes: dict[str, list[object]] = {
        "model.ngram_length": [1, 3, 5],
        "model.ngram_buckets": [2048],
        "optim.lr": [0.02, 0.08],
        "optim.lr_scales": [["ngrams=2"]],
        "optim.weight_decay": [0.0],
        "optim.schedule": ["wsd"],
        "model.position": ["rotary"],
        "model.num_layers": [2],
        "model.width": [72],
        "data.seq_len": [64],
    }
    return Experiment(load_config("shakespeare_record"), one_at_a_time(changes), match=["flops"])
