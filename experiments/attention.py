"""What does a smaller KV cache cost in quality?

An arm that saves attention parameters gets a wider MLP, so that all arms are the same size.
"""

from jaxformer import Experiment, grid, load_config, named, product


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    kinds = {
        "multi-head": {},
        "grouped-query": {"model.num_kv_heads": config.model.num_heads // 2},
        "multi-query": {"model.num_kv_heads": 1},
        "window": {"model.window": config.data.seq_len // 4},
        "latent": {"model.attention": "latent"},
        "linear": {"model.attention": "linear"},
    }
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (0.5, 1, 2)]})
    return Experiment(
        config, product(named(kinds), rates), seeds="auto", margin=0.02, tuned=["optim.lr"], match=["parameters"]
    )
