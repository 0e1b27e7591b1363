"""Which positions suit a language model, and which carry to rows four times as long?

`eval/loss` is at the trained length, and chooses the rates. `eval/nats_per_token` is in windows of four times that.
"""

from jaxformer import Experiment, grid, load_config, product


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    config.eval.task = "perplexity"
    config.eval.max_tokens = config.model.max_positions = 4 * config.data.seq_len
    config.model.sinusoidal.amplitude = config.model.width**-0.5  # As large as the embeddings.
    kinds = grid({"model.position": ["rotary", "learned", "sinusoidal", "relative", "alibi", "none"]})
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (0.25, 0.5, 1, 2, 4)]})
    return Experiment(config, product(kinds, rates), tuned=["optim.lr"])
