"""Does any positional encoding extrapolate to longer sequences as well as ALiBi?

The loss is measured on sequences four times as long as those in training.
"""

from jaxformer import Experiment, grid, load_config, product


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    config.eval.task = "perplexity"
    config.eval.max_tokens = config.model.max_positions = 4 * config.data.seq_len
    kinds = grid({"model.position": ["alibi", "rotary", "relative", "none"]})
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (0.5, 1, 2)]})
    arms = product(kinds, rates)
    return Experiment(config, arms, metric="eval/nats_per_token", seeds="auto", margin=0.02, tuned=["optim.lr"])
