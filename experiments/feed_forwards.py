"""Which MLP activation is best at an equal number of parameters?"""

from jaxformer import Experiment, grid, load_config, product


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    kinds = grid({"model.activation": ["gelu", "relu", "squared_relu", "swiglu", "geglu"]})
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (0.5, 1, 2)]})
    return Experiment(
        config, product(kinds, rates), seeds="auto", margin=0.02, tuned=["optim.lr"], match=["parameters"]
    )
