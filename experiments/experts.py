"""Does a mixture of experts beat a dense model at equal FLOPs?"""

from jaxformer import Experiment, grid, load_config, named, product


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    kinds = {
        "dense": {},
        "1 of 4 experts": {"model.num_experts": 4, "model.experts_per_token": 1},
        "2 of 8 half-size experts": {"model.num_experts": 8, "model.mlp_dim": 2 * config.model.width},
    }
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (0.5, 1, 2)]})
    return Experiment(
        config, product(named(kinds), rates), seeds="auto", margin=0.02, tuned=["optim.lr"], match=["flops"]
    )
