"""Does any one change to `shakespeare_record` reach a lower loss in as many FLOPs?"""

from jaxformer import Experiment, load_config, one_at_a_time


def get_experiment() -> Experiment:
    changes: dict[str, list[object]] = {
        "optim.lr": [0.03],
        "optim.lr_scales": [[], ["embedding=4", "readout=0.3"]],
        "optim.weight_decay": [0.0],
        "optim.muon.momentum": [0.95],
        "optim.schedule": ["wsd"],
        "model.rotary.base": [100.0],
        "model.activation": ["squared_relu"],
        "model.num_layers": [2],
        "model.num_heads": [6],
        "model.hidden_dim": [128],
        "model.width": [96],
        "data.seq_len": [64],
    }
    return Experiment(load_config("shakespeare_record"), one_at_a_time(changes), match=["flops"])
