"""Is pre-norm or post-norm better, and does depth change that?"""

from jaxformer import Experiment, grid, load_config, product


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    config.model.scan_layers = True
    depths = [config.model.num_layers, 4 * config.model.num_layers]
    shapes = grid({"model.num_layers": depths, "model.norm_placement": ["pre", "post"]})
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)]})
    return Experiment(config, product(shapes, rates), seeds="auto", margin=0.02, tuned=["optim.lr"])
