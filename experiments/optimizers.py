"""Which optimizer trains a language model best, each at its own best learning rate?"""

from jaxformer import Experiment, grid, load_config, product


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (0.5, 1, 2)]})
    arms = product(grid({"optim.name": ["adamw", "muon", "normuon", "soap", "adafactor"]}), rates)
    arms += grid({"optim.name": ["sgd"], "optim.lr": [0.2, 0.4, 0.8], "optim.weight_decay": [0.0]})
    return Experiment(config, arms, seeds="auto", margin=0.02, tuned=["optim.lr"])
