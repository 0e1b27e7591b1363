"""Does a Transformer beat an LSTM of about its size, on the same tokens?"""

from jaxformer import Experiment, grid, load_config, named, product


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    # Shallow and wide, since a deep LSTM has no residual path and is slow to start learning.
    layers, width = (1, 104) if size == "cpu" else (2, 1800)
    kinds = {"Transformer": {}, "LSTM": {"model.family": "lstm", "model.num_layers": layers, "model.width": width}}
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (0.5, 1, 2, 4)]})
    return Experiment(config, product(named(kinds), rates), seeds="auto", margin=0.02, tuned=["optim.lr"])
