"""Does any one change to `shakespeare_record` reach a lower loss in as many FLOPs?"""

from jaxformer import Experiment, load_config, one_at_a_time


def get_experiment() -> Experiment:
    changes: dict[str, list[object]] = {
        "optim.lr": [0.015, 0.06],
        "optim.weight_decay": [0.0],
        "optim.schedule": ["wsd"],
        "optim.muon.iterations": [5],
        "optim.muon.momentum": [0.7],
        "model.qk_norm": [False],
        "model.activation": ["squared_relu"],
        "model.num_layers": [2],
        "model.num_heads": [2],
        "model.width": [64],
        "model.mlp_dim": [96],
    }
    return Experiment(load_config("shakespeare_record"), one_at_a_time(changes), match=["flops"])
